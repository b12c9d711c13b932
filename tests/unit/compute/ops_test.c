/* Every op on awkward shapes. Outputs start as noise and are reported with their margins, so a
 * value that is not written, or one written where it should not be, is a difference too. */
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

static struct tensor corner(struct tensor t, uint32_t rows, uint32_t cols) {
    return tensor_cols(tensor_rows(t, 0, rows), 0, cols);
}

/* n numbers from low up to, not including, high. */
static int32_t *indices(struct rig *rig, struct device *d, uint32_t n, int32_t low, int32_t high) {
    int32_t *host = xcalloc(n, sizeof *host);
    for (uint32_t i = 0; i < n; i++)
        host[i] = low + (int32_t)rng_below(rig_rng(rig), (uint32_t)(high - low));
    int32_t *copy = device_constant(d, host, n * sizeof *host);
    free(host);
    return copy;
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
    struct linear_op op = {
        .y = corner(y, c->m, c->n), .act = c->act, .scale = c->scale, .accumulate = c->accumulate};
    op.x = corner(rig_tensor(rig, d->act, c->m, c->k + 8, 1), c->m, c->k);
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
    struct norm_op op = {.y = corner(y, c->rows, c->cols), .norm = {c->kind, 0.1F}};
    op.x = rig_tensor(rig, c->wide_in ? DTYPE_F32 : d->act, c->rows, c->cols, 3);
    op.norm.gain = rig_tensor(rig, DTYPE_F32, 1, c->cols, 1);
    if (c->bias)
        op.norm.bias = rig_tensor(rig, DTYPE_F32, 1, c->cols, 1);
    op.index = c->gather ? indices(rig, d, c->rows, 0, (int32_t)c->rows) : NULL;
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
    op.y = corner(y, c->rows, c->hidden);
    op.x = rig_tensor(rig, d->act, c->rows, c->hidden, 1);
    e->router = matrix(rig, e->count, c->hidden);
    e->gate_up = matrix(rig, e->count * 2 * e->width, c->hidden);
    e->down = matrix(rig, e->count * c->hidden, e->width);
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
        {90, 90, 8, {.count = MAX_EXPERTS, .active = MAX_ACTIVE_EXPERTS, .width = 8}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(run_experts, &cases[i], false, "experts case %zu", i);
}

/* The CPU's remaining ops are their own definitions, and transformers checks them. */

static void run_rope_store(struct rig *rig, struct device *d, const void *params) {
    enum { ROWS = 5 };
    struct rope_store_op op = *(const struct rope_store_op *)params;
    float frequencies[128];
    for (uint32_t i = 0; i < op.heads.dim / 2; i++)
        frequencies[i] = powf(5e4F, -2.0F * (float)i / (float)op.heads.dim);
    op.qkv = rig_tensor(rig, d->act, ROWS, (op.heads.q + 2 * op.heads.kv) * op.heads.dim, 1);
    op.k_cache = rig_tensor(rig, d->act, 40, op.heads.kv * op.heads.dim, 1);
    op.v_cache = rig_tensor(rig, d->act, 40, op.heads.kv * op.heads.dim, 1);
    op.frequencies = device_constant(d, frequencies, op.heads.dim / 2 * sizeof(float));
    op.positions = device_constant(d, (int32_t[]){0, 1, 9, 4097, 199999}, ROWS * sizeof(int32_t));
    op.cache_rows = device_constant(d, (int32_t[]){39, 0, -1, 16, 15}, ROWS * sizeof(int32_t));
    d->op->rope_store(d, &op);
    rig_report(rig, op.k_cache);
    rig_report(rig, op.v_cache);
    struct tensor queries = device_tensor(d, d->act, ROWS, op.heads.q * op.heads.dim);
    struct tensor host = op.qkv;
    host.data = xmalloc(tensor_bytes(host));
    rig_read(d, host.data, op.qkv.data, tensor_bytes(host));
    for (uint32_t r = 0; r < ROWS; r++)
        d->op->upload(d, tensor_row(queries, r), tensor_row(host, r), tensor_bytes(queries) / ROWS);
    free(host.data);
    rig_report(rig, queries);
}

static void test_rope_store(void **state) {
    (void)state;
    static const struct heads heads[] = {{9, 3, 64}, {2, 2, 72}, {128, 8, 128}, {31, 1, 256}};
    for (size_t i = 0; i < 3 * COUNT_OF(heads); i++)
        rig_compare(
            run_rope_store,
            &(struct rope_store_op){.heads = heads[i / 3], .style = (enum rope_style)(i % 3)},
            false, "rope case %zu", i);
}

static void run_embed(struct rig *rig, struct device *d, const void *params) {
    bool mixed = *(const bool *)params;
    struct tensor y = rig_tensor(rig, mixed ? DTYPE_F32 : d->act, 20, 2064, 1);
    struct embed_op op = {.y = corner(y, 19, 2056), .table = matrix(rig, 11, 2056)};
    op.rows = rig_tensor(rig, d->act, 3, 2056, 1);
    op.ids = indices(rig, d, 19, 0, 11);
    op.row_of = mixed ? indices(rig, d, 19, -1, 3) : NULL;
    d->op->embed(d, &op);
    rig_report(rig, y);
}

static void test_embed(void **state) {
    (void)state;
    rig_compare(run_embed, &(bool){true}, true, "embed with rows");
    rig_compare(run_embed, &(bool){false}, true, "embed");
}

static void run_patchify(struct rig *rig, struct device *d, const void *params) {
    struct patchify_op op = *(const struct patchify_op *)params;
    op.y = rig_tensor(rig, d->act, op.n * (op.width / op.patch) * (op.height / op.patch),
                      ROUND_UP(3 * op.patch * op.patch, 8), 1);
    op.pixels = (const uint8_t *)indices(rig, d, CEIL_DIV(op.n * op.width * op.height * 3, 4),
                                         -(1 << 30), (1 << 30) - 1);
    d->op->patchify(d, &op);
    rig_report(rig, op.y);
}

static void test_patchify(void **state) {
    (void)state;
    static const uint32_t patches[] = {3, 14, 16, 32};
    for (size_t i = 0; i < COUNT_OF(patches); i++)
        rig_compare(run_patchify,
                    &(struct patchify_op){.n = 3,
                                          .width = 70,
                                          .height = 48,
                                          .patch = patches[i],
                                          .mean = {120, 110, 100},
                                          .std = {60, 70, 80}},
                    false, "patches of %u", patches[i]);
}

static void run_fill_random(struct rig *rig, struct device *d, const void *params) {
    struct tensor t = device_tensor(d, *(const enum dtype *)params, 1100, 264);
    d->op->fill_random(d, t, 5, 0.5F, 2);
    rig_report(rig, t);
}

static void test_fill_random(void **state) {
    (void)state;
    rig_compare(run_fill_random, &(enum dtype){DTYPE_F32}, true, "random float32");
    rig_compare(run_fill_random, &(enum dtype){DTYPE_BF16}, false, "random bfloat16");
}

int main(void) {
    const struct CMUnitTest anywhere[] = {
        cmocka_unit_test(test_linear),
        cmocka_unit_test(test_norm),
        cmocka_unit_test(test_attention_in_towers),
        cmocka_unit_test(test_attention_in_prefill),
        cmocka_unit_test(test_attention_in_decode),
        cmocka_unit_test(test_experts),
    };
    const struct CMUnitTest gpu_only[] = {
        cmocka_unit_test(test_rope_store),
        cmocka_unit_test(test_embed),
        cmocka_unit_test(test_patchify),
        cmocka_unit_test(test_fill_random),
    };
    int failed = cmocka_run_group_tests(anywhere, NULL, NULL);
    return failed + (rig_on_gpu() ? cmocka_run_group_tests(gpu_only, NULL, NULL) : 0);
}
