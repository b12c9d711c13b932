/* The blocked and vectorised ops on awkward shapes. Outputs start as noise and are reported with
 * their margins, so a value that is not written, or one written where it should not be, is a
 * difference too. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "tests/unit/compute/rig.h"

static struct tensor matrix(struct rig *rig, uint32_t rows, uint32_t cols) {
    return rig_tensor(rig, DTYPE_BF16, rows, cols, 1 / sqrtf((float)cols));
}

struct linear_case {
    uint32_t m, n, k;
    enum activation act;
    bool bias, accumulate, wide_out, wide_weights;
    float scale;
};

static void run_linear(struct rig *rig, struct device *d, const void *params) {
    const struct linear_case *c = params;
    uint32_t w_rows = activation_is_gated(c->act) ? 2 * c->n : c->n;
    struct tensor y = rig_tensor(rig, c->wide_out ? DTYPE_F32 : d->act, c->m + 1, c->n + 8, 1);
    struct linear_op op = {.y = rig_corner(y, c->m, c->n),
                           .act = c->act,
                           .scale = c->scale,
                           .accumulate = c->accumulate};
    op.x = rig_corner(rig_tensor(rig, d->act, c->m, c->k + 8, 1), c->m, c->k);
    op.w = rig_tensor(rig, c->wide_weights ? d->act : DTYPE_BF16, w_rows, c->k,
                      1 / sqrtf((float)c->k));
    if (c->bias)
        op.bias = rig_tensor(rig, d->act, 1, w_rows, 1);
    op.scratch = device_alloc(d, dtype_size(d->act) * c->m * w_rows);
    d->op->linear(d, &op);
    rig_report(rig, y);
}

static void test_linear(void **state) {
    (void)state;
    static const uint32_t rows[] = {1, 2, 8, 9, 16, 17, 199};
    static const struct linear_case kinds[] = {
        {.n = 8, .k = 8},
        {.n = 131, .k = 1064, .wide_out = true},
        {.n = 5, .k = 72, .wide_out = true, .wide_weights = true},
        {.n = 72, .k = 592, .bias = true, .accumulate = true},
        {.n = 40, .k = 2152, .wide_out = true, .accumulate = true, .scale = 0.5F},
        {.n = 136, .k = 144, .act = ACT_GELU_TANH, .bias = true},
        {.n = 48, .k = 64, .act = ACT_GELU, .bias = true},
        {.n = 88, .k = 576, .act = ACT_SWIGLU},
        {.n = 24, .k = 1096, .act = ACT_SWIGLU_GATE_LAST, .bias = true, .wide_weights = true},
    };
    for (size_t i = 0; i < COUNT_OF(kinds) * COUNT_OF(rows); i++) {
        struct linear_case c = kinds[i / COUNT_OF(rows)];
        c.m = rows[i % COUNT_OF(rows)];
        rig_compare(run_linear, &c, false, "linear %ux%ux%u", c.m, c.n, c.k);
    }
}

struct norm_case {
    uint32_t rows, cols;
    enum norm_kind kind;
    bool bias, wide_in, gather;
};

static void run_norm(struct rig *rig, struct device *d, const void *params) {
    const struct norm_case *c = params;
    struct tensor y = rig_tensor(rig, d->act, c->rows + 1, c->cols + 8, 1);
    struct norm_op op = {.y = rig_corner(y, c->rows, c->cols), .norm = {c->kind, 0.1F}};
    op.x = rig_tensor(rig, c->wide_in ? DTYPE_F32 : d->act, c->rows, c->cols, 3);
    op.norm.gain = rig_tensor(rig, DTYPE_F32, 1, c->cols, 1);
    if (c->bias)
        op.norm.bias = rig_tensor(rig, DTYPE_F32, 1, c->cols, 1);
    op.index = c->gather ? rig_indices(rig, c->rows, 0, (int32_t)c->rows) : NULL;
    d->op->norm(d, &op);
    rig_report(rig, y);
}

static void test_norm(void **state) {
    (void)state;
    static const uint32_t widths[] = {8, 72, 1152, 1280, 1288, 4096, NORM_MAX_COLS};
    for (uint32_t i = 0; i < 4 * COUNT_OF(widths); i++) {
        struct norm_case c = {i % 3 ? 7 : 1, widths[i / 4], i % 2 ? NORM_LAYER : NORM_RMS,
                              i % 4 == 1,    i % 4 > 1,     i % 3 == 1};
        rig_compare(run_norm, &c, false, "norm case %u, %u wide", i, c.cols);
    }
}

enum { MAX_SEQS = 160 };

struct attention_case {
    struct heads heads;
    bool paged, causal;
    uint32_t window, n_seqs;
    uint32_t q_len[MAX_SEQS], kv_len[MAX_SEQS];
};

/* Scatters pages over the pool, and gives those behind the window a number far outside it. */
static uint32_t *page_table(const struct attention_case *c, const struct attention_seq *seqs,
                            struct device *d, uint32_t pages) {
    uint32_t *table = xcalloc(pages, sizeof *table);
    for (uint32_t p = 0; p < pages; p++)
        table[p] = (uint32_t)((p * UINT64_C(7919) + 3) % pages);
    for (uint32_t s = 0; c->window && s < c->n_seqs; s++)
        for (uint32_t p = 0; (p + 1) * KV_PAGE_TOKENS + c->window <= c->kv_len[s] - c->q_len[s] + 1;
             p++)
            table[(uint32_t)seqs[s].pages + p] = 1U << 26;
    uint32_t *copy = device_constant(d, table, pages * sizeof *table);
    free(table);
    return copy;
}

static void run_attention(struct rig *rig, struct device *d, const void *params) {
    const struct attention_case *c = params;
    struct attention_op op = {
        .heads = c->heads, .n_seqs = c->n_seqs, .causal = c->causal, .window = c->window};
    struct attention_seq seqs[MAX_SEQS];
    uint32_t rows = 0, pages = 0;
    for (uint32_t s = 0; s < c->n_seqs; s++) {
        seqs[s] = (struct attention_seq){rows, c->q_len[s], c->kv_len[s], (int32_t)pages};
        rows += c->q_len[s];
        pages += CEIL_DIV(c->kv_len[s], KV_PAGE_TOKENS);
        op.max_q_len = MAX(op.max_q_len, c->q_len[s]);
    }
    uint32_t q_width = c->heads.q * c->heads.dim, kv_width = c->heads.kv * c->heads.dim;
    uint32_t kv_rows = c->paged ? pages * KV_PAGE_TOKENS : rows;
    op.y = rig_tensor(rig, d->act, rows + 1, q_width + 8, 0.1F);
    op.q = rig_tensor(rig, d->act, rows, q_width + 16, 2);
    op.k = rig_tensor(rig, d->act, kv_rows, kv_width, 1);
    op.v = rig_tensor(rig, d->act, kv_rows, kv_width + 8, 1);
    if (c->heads.dim == 256 || c->heads.dim == 72)
        op.gate = rig_tensor(rig, d->act, rows, q_width + 24, 1);
    op.seqs = device_constant(d, seqs, c->n_seqs * sizeof *seqs);
    op.page_table = c->paged ? page_table(c, seqs, d, pages) : NULL;
    d->op->attention(d, &op);
    rig_report(rig, op.y);
}

static void compare_attention(const struct attention_case *cases, size_t n) {
    static const uint32_t dims[] = {64, 72, 128, 256};
    for (size_t i = 0; i < n * COUNT_OF(dims); i++) {
        struct attention_case c = cases[i / COUNT_OF(dims)];
        c.heads.dim = dims[i % COUNT_OF(dims)];
        rig_compare(run_attention, &c, false, "attention case %zu, head size %u",
                    i / COUNT_OF(dims), c.heads.dim);
    }
}

static void test_attention_in_towers(void **state) {
    (void)state;
    static const struct attention_case cases[] = {
        {{2, 2, 0}, false, false, 0, 4, {129, 4, 64, 81}, {129, 4, 64, 81}},
        {{1, 1, 0}, false, false, 0, 1, {256}, {256}},
        {{2, 2, 0}, false, false, 4, 2, {272, 18}, {272, 18}},
    };
    compare_attention(cases, COUNT_OF(cases));
}

static void test_attention_in_prefill(void **state) {
    (void)state;
    static const struct attention_case cases[] = {
        {{6, 2, 0}, true, true, 0, 5, {50, 1, 0, 17, 2}, {50, 40, 0, 161, 17}},
        {{1, 1, 0}, true, true, 24, 3, {150, 16, 3}, {150, 99, 200}},
        {{16, 1, 0}, true, true, 130, 2, {9, 20}, {300, 131}},
        {{2, 1, 0}, true, true, 1, 1, {33}, {65}},
    };
    compare_attention(cases, COUNT_OF(cases));
}

static void test_attention_in_decode(void **state) {
    (void)state;
    struct attention_case cases[] = {
        {{6, 2, 0}, true, true, 0, 7, {1, 1, 1, 0, 1, 1, 1}, {1, 16, 17, 0, 32, 33, 500}},
        {{16, 1, 0}, true, true, 0, 1, {1}, {2300}},
        {{20, 1, 0}, true, true, 100, 4, {1, 1, 1, 1}, {99, 100, 101, 777}},
        {{2, 2, 0}, true, true, 0, MAX_SEQS, {0}, {0}}, /* enough for the coarse split */
    };
    for (uint32_t s = 0; s < MAX_SEQS; s++) {
        cases[3].q_len[s] = 1;
        cases[3].kv_len[s] = s % 80 ? 1 + s % 13 : 600;
    }
    compare_attention(cases, COUNT_OF(cases));
}

struct experts_case {
    uint32_t rows, live, hidden;
    struct experts sizes;
};

static void run_experts(struct rig *rig, struct device *d, const void *params) {
    const struct experts_case *c = params;
    struct experts_op op = {.experts = c->sizes, .scale = 0.5F};
    struct experts *e = &op.experts;
    struct tensor y = rig_tensor(rig, DTYPE_F32, c->rows + 1, c->hidden + 8, 0.05F);
    op.y = rig_corner(y, c->rows, c->hidden);
    op.x = rig_tensor(rig, d->act, c->rows, c->hidden, 1);
    uint32_t all = e->count + e->shared;
    e->router = matrix(rig, all, c->hidden);
    e->gate_up = matrix(rig, all * 2 * e->width, c->hidden);
    e->down = matrix(rig, all * c->hidden, e->width);
    op.live_rows = device_constant(d, &c->live, sizeof c->live);
    op.touched = device_constant(d, &(uint32_t){5}, sizeof(uint32_t));
    op.scratch = device_alloc(d, d->op->experts_scratch(e, c->rows));
    d->op->experts(d, &op);
    rig_report(rig, y);
    uint32_t touched;
    rig_read(d, &touched, op.touched, sizeof touched);
    rig_report_value(rig, (float)touched);
}

static void test_experts(void **state) {
    (void)state;
    static const struct experts_case cases[] = {
        {1, 1, 72, {.count = 128, .active = 8, .width = 24, .routing = ROUTE_SIGMOID_NORMALISED}},
        {8, 5, 136, {.count = 6, .active = 2, .width = 72, .routing = ROUTE_SOFTMAX}},
        {16, 16, 64, {.count = 3, .active = 3, .width = 8, .routing = ROUTE_SIGMOID}},
        {4, 0, 64, {.count = 4, .active = 2, .width = 16}},
        {24, 17, 200, {.count = 33, .active = 4, .width = 72, .routing = ROUTE_SIGMOID_NORMALISED}},
        {300, 300, 264, {.count = 3, .active = 2, .width = 136, .routing = ROUTE_SOFTMAX}},
        {90,
         90,
         8,
         {.count = MAX_EXPERTS, .active = MAX_ACTIVE_EXPERTS, .width = 8, .shared = true}},
        {3, 2, 72, {.count = 32, .active = 8, .width = 40, .shared = true}},
        {140, 140, 72, {.count = 8, .active = 1, .width = 16, .shared = true}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(run_experts, &cases[i], false, "experts case %zu", i);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_linear),
        cmocka_unit_test(test_norm),
        cmocka_unit_test(test_attention_in_towers),
        cmocka_unit_test(test_attention_in_prefill),
        cmocka_unit_test(test_attention_in_decode),
        cmocka_unit_test(test_experts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
