/* Dense products and expert blocks, on both sides of every change of kernel. Outputs start as noise
 * and are reported with their margins, so a value that is not written, or one written where it
 * should not be, is a difference too. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "tests/unit/compute/rig.h"

enum storage { STORED_BF16, STORED_AS_ACTIVATIONS, STORED_F8_ROWS, STORED_F8_SQUARES };

/* Which kernels a device picks: by size, or as a deterministic one does for prompts or decoding. */
enum mode { MODE_ANY, MODE_PROMPT, MODE_DECODING };

static void set_mode(struct device *d, enum mode mode) {
    d->deterministic = mode != MODE_ANY;
    d->decoding = mode == MODE_DECODING;
}

static struct tensor matrix(struct rig *rig, struct device *d, enum storage storage, uint32_t rows,
                            uint32_t cols) {
    float std = 1 / sqrtf((float)cols);
    if (storage >= STORED_F8_ROWS)
        return rig_f8_tensor(rig, rows, cols, std, storage == STORED_F8_SQUARES);
    return rig_tensor(rig, storage == STORED_BF16 ? DTYPE_BF16 : d->act, rows, cols, std);
}

static struct tensor inputs(struct rig *rig, struct device *d, enum storage storage, uint32_t rows,
                            uint32_t cols) {
    return tensor_cols(storage >= STORED_F8_ROWS ? rig_coarse_tensor(rig, d->act, rows, cols + 8)
                                                 : rig_tensor(rig, d->act, rows, cols + 8, 1),
                       0, cols);
}

struct linear_case {
    uint32_t m, n, k;
    enum activation act;
    enum storage storage;
    enum mode mode;
    bool bias, accumulate, wide_out;
    float scale;
};

static const struct linear_case linear_kinds[] = {
    {.n = 8, .k = 8},
    {.n = 131, .k = 1064, .wide_out = true},
    {.n = 5, .k = 72, .wide_out = true, .storage = STORED_AS_ACTIVATIONS},
    {.n = 72, .k = 592, .bias = true, .accumulate = true},
    {.n = 40, .k = 4200, .wide_out = true, .accumulate = true, .scale = 0.5F},
    {.n = 136, .k = 144, .act = ACT_GELU_TANH, .bias = true},
    {.n = 48, .k = 64, .act = ACT_GELU, .bias = true},
    {.n = 88, .k = 576, .act = ACT_SWIGLU},
    {.n = 24,
     .k = 1096,
     .act = ACT_SWIGLU_GATE_LAST,
     .bias = true,
     .storage = STORED_AS_ACTIVATIONS},
    {.n = 72, .k = 1168, .storage = STORED_F8_ROWS, .bias = true},
    {.n = 40, .k = 208, .storage = STORED_F8_ROWS, .act = ACT_SWIGLU},
    {.n = 136, .k = 400, .storage = STORED_F8_SQUARES, .wide_out = true, .accumulate = true},
    {.n = 128, .k = 256, .storage = STORED_F8_SQUARES, .act = ACT_SWIGLU},
};

/* Enough for tiles of every width and several rounds of them, and too slow for plain loops. */
static const struct linear_case large_kinds[] = {
    {.n = 16904, .k = 584, .wide_out = true, .accumulate = true},
    {.n = 8200, .k = 136, .act = ACT_SWIGLU},
    {.n = 5504, .k = 648, .act = ACT_GELU_TANH, .bias = true},
    {.n = 10504, .k = 200, .bias = true, .accumulate = true},
    {.n = 12664, .k = 200, .bias = true, .accumulate = true},
    {.n = 16888, .k = 200, .bias = true, .accumulate = true},
    {.n = 5256, .k = 136, .act = ACT_SWIGLU, .bias = true},
    {.n = 6328, .k = 136, .act = ACT_SWIGLU_GATE_LAST, .bias = true},
    {.n = 16896, .k = 1152, .storage = STORED_F8_SQUARES},
    {.n = 8192, .k = 384, .storage = STORED_F8_SQUARES, .act = ACT_SWIGLU},
    {.n = 5496, .k = 272, .storage = STORED_F8_ROWS, .wide_out = true, .accumulate = true},
};

/* y is a corner of *whole. */
static struct linear_op make_linear(struct rig *rig, struct device *d, const struct linear_case *c,
                                    struct tensor *whole) {
    uint32_t w_rows = activation_is_gated(c->act) ? 2 * c->n : c->n;
    *whole = rig_tensor(rig, c->wide_out ? DTYPE_F32 : d->act, c->m + 1, c->n + 8, 1);
    struct linear_op op = {.y = rig_corner(*whole, c->m, c->n),
                           .act = c->act,
                           .scale = c->scale,
                           .accumulate = c->accumulate};
    op.x = inputs(rig, d, c->storage, c->m, c->k);
    op.w = matrix(rig, d, c->storage, w_rows, c->k);
    if (c->bias)
        op.bias = rig_tensor(rig, d->act, 1, w_rows, 1);
    op.scratch = device_alloc(d, dtype_size(d->act) * c->m * w_rows);
    set_mode(d, c->mode);
    return op;
}

static void run_linear(struct rig *rig, struct device *d, const void *params) {
    struct tensor whole;
    struct linear_op op = make_linear(rig, d, params, &whole);
    d->op->linear(d, &op);
    rig_report(rig, whole);
}

static void test_linear(void **state) {
    (void)state;
    static const uint32_t rows[] = {1, 2, 8, 9, 16, 17, 64, 65, 199};
    for (size_t i = 0; i < COUNT_OF(linear_kinds) * COUNT_OF(rows); i++) {
        struct linear_case c = linear_kinds[i / COUNT_OF(rows)];
        c.m = rows[i % COUNT_OF(rows)];
        rig_compare(run_linear, &c, false, "linear %ux%ux%u", c.m, c.n, c.k);
    }
}

/* The first of two rows, alone and with its norm done on the way, must get the bits of both. */
static void run_norm_linear(struct rig *rig, struct device *d, const void *params) {
    const struct linear_case *c = params;
    struct tensor whole;
    struct linear_op op = make_linear(rig, d, c, &whole);
    struct norm_op norm = {op.x, rig_tensor(rig, DTYPE_F32, 2, c->k, 3),
                           .norm = {c->bias ? NORM_LAYER : NORM_RMS, 0.1F}};
    norm.norm.gain = rig_tensor(rig, DTYPE_F32, 1, c->k, 0.5F);
    d->op->norm(d, &norm);
    d->op->linear(d, &op);
    if (d->op->norm_linear) {
        char *both = xmalloc(tensor_bytes(whole)), *alone = xmalloc(tensor_bytes(whole));
        rig_read(d, both, whole.data, tensor_bytes(whole));
        op.y.rows = op.x.rows = norm.y.rows = 1;
        d->op->upload(d, op.y.data, memset(alone, 0, tensor_bytes(whole)),
                      c->n * dtype_size(op.y.type));
        d->op->clear(d, norm.y);
        d->op->norm_linear(d, &norm, &op);
        rig_read(d, alone, whole.data, tensor_bytes(whole));
        assert_memory_equal(both, alone, tensor_bytes(whole));
        free(both);
        free(alone);
    }
    rig_report(rig, whole);
    rig_report(rig, (struct tensor){op.x.data, d->act, 1, c->k, .stride = c->k});
}

static void test_norm_linear(void **state) {
    (void)state;
    static const struct linear_case cases[] = {
        {.n = 2600, .k = 1024},
        {.n = 40, .k = 72, .bias = true},
        {.n = 88, .k = 6144, .act = ACT_SWIGLU},
        {.n = 24, .k = 6152},
        {.n = 136, .k = 2576, .storage = STORED_F8_SQUARES},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct linear_case c = cases[i];
        c.m = 2;
        c.mode = MODE_DECODING;
        rig_compare(run_norm_linear, &c, false, "norm and linear %ux%u", c.n, c.k);
    }
}

struct experts_case {
    uint32_t rows, live, hidden;
    struct experts sizes;
    enum storage storage;
    enum mode mode;
};

static struct experts_op make_experts(struct rig *rig, struct device *d,
                                      const struct experts_case *c, struct tensor *whole) {
    struct experts_op op = {.experts = c->sizes, .scale = 0.5F};
    struct experts *e = &op.experts;
    *whole = rig_tensor(rig, DTYPE_F32, c->rows + 1, c->hidden + 8, 0.05F);
    op.y = rig_corner(*whole, c->rows, c->hidden);
    op.x = inputs(rig, d, c->storage, c->rows, c->hidden);
    uint32_t all = e->count + e->shared;
    e->router = matrix(rig, d, STORED_BF16, all, c->hidden);
    e->gate_up = matrix(rig, d, c->storage, all * 2 * e->width, c->hidden);
    e->down = matrix(rig, d, c->storage, all * c->hidden, e->width);
    op.live_rows = device_constant(d, &c->live, sizeof c->live);
    op.touched = device_constant(d, &(uint32_t){5}, sizeof(uint32_t));
    op.scratch = device_alloc(d, d->op->experts_scratch(e, c->rows));
    set_mode(d, c->mode);
    return op;
}

static void run_experts(struct rig *rig, struct device *d, const void *params) {
    struct tensor whole;
    struct experts_op op = make_experts(rig, d, params, &whole);
    d->op->experts(d, &op);
    (op.experts.down.scales && op.y.rows > 16 ? rig_report_rough_norms : rig_report)(rig, whole);
    uint32_t touched;
    rig_read(d, &touched, op.touched, sizeof touched);
    rig_report_value(rig, (float)touched);
}

static void test_experts(void **state) {
    (void)state;
    static const struct experts_case cases[] = {
        {1, 1, 72,
         .sizes = {.count = 128, .active = 8, .width = 24, .routing = ROUTE_SIGMOID_NORMALISED}},
        {8, 5, 136, .sizes = {.count = 6, .active = 2, .width = 72, .routing = ROUTE_SOFTMAX}},
        {16, 16, 64, .sizes = {.count = 3, .active = 3, .width = 8, .routing = ROUTE_SIGMOID}},
        {4, 0, 64, .sizes = {.count = 4, .active = 2, .width = 16}},
        {24, 17, 200,
         .sizes = {.count = 33, .active = 4, .width = 72, .routing = ROUTE_SIGMOID_NORMALISED}},
        {300, 300, 264, .sizes = {.count = 3, .active = 2, .width = 136, .routing = ROUTE_SOFTMAX}},
        {90, 90, 8,
         .sizes = {.count = MAX_EXPERTS, .active = MAX_ACTIVE_EXPERTS, .width = 8, .shared = true}},
        {3, 2, 72, .sizes = {.count = 32, .active = 8, .width = 40, .shared = true}},
        {140, 140, 72, .sizes = {.count = 8, .active = 1, .width = 16, .shared = true}},
        {1, 1, 144, {.count = 9, .active = 2, .width = 48}, .storage = STORED_F8_ROWS},
        {150, 141, 144, {.count = 3, .active = 2, .width = 208}, .storage = STORED_F8_ROWS},
        {11,
         11,
         256,
         {.count = 4, .active = 2, .width = 128, .shared = true},
         .storage = STORED_F8_SQUARES},
        {135,
         135,
         256,
         {.count = 4, .active = 2, .width = 256, .shared = true},
         .storage = STORED_F8_SQUARES},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(run_experts, &cases[i], false, "experts case %zu", i);
}

/* Adds to y, or writes it, for rows [first, first + n). */
typedef void run_rows(struct device *d, const void *op, uint32_t first, uint32_t n);

static void linear_rows(struct device *d, const void *op, uint32_t first, uint32_t n) {
    struct linear_op part = *(const struct linear_op *)op;
    part.y = tensor_rows(part.y, first, n);
    part.x = tensor_rows(part.x, first, n);
    d->op->linear(d, &part);
}

static void experts_rows(struct device *d, const void *op, uint32_t first, uint32_t n) {
    struct experts_op part = *(const struct experts_op *)op;
    part.y = tensor_rows(part.y, first, n);
    part.x = tensor_rows(part.x, first, n);
    d->op->experts(d, &part);
}

enum { CUT_ROWS = 1 + 2 + 8 + 13 + 33 + 64 + 130 };

/* Runs all rows at once, and then from the same y in pieces. Leaves the result in y. */
static void assert_any_cut_agrees(struct device *d, run_rows *run, const void *op,
                                  struct tensor y) {
    static const uint32_t pieces[] = {1, 2, 8, 13, 33, 64, 130};
    size_t bytes = tensor_bytes(y);
    char *before = xmalloc(bytes), *at_once = xmalloc(bytes), *cut = xmalloc(bytes);
    rig_read(d, before, y.data, bytes);
    run(d, op, 0, CUT_ROWS);
    rig_read(d, at_once, y.data, bytes);
    d->op->upload(d, y.data, before, bytes);
    for (uint32_t i = 0, first = 0; first < CUT_ROWS; first += pieces[i++])
        run(d, op, first, pieces[i]);
    rig_read(d, cut, y.data, bytes);
    size_t same = 0;
    while (same < bytes && cut[same] == at_once[same])
        same++;
    free(before);
    free(at_once);
    free(cut);
    if (same < bytes)
        fail_msg("%u outputs, decoding %d: row %zu differs", y.cols, d->decoding,
                 same / (bytes / y.rows));
}

static void run_cut_linear(struct rig *rig, struct device *d, const void *params) {
    struct tensor whole;
    struct linear_op op = make_linear(rig, d, params, &whole);
    if (rig_is_oracle(rig))
        d->op->linear(d, &op);
    else
        assert_any_cut_agrees(d, linear_rows, &op, whole);
    rig_report(rig, whole);
}

static void compare_cut_linears(const struct linear_case *kinds, size_t n) {
    for (size_t i = 0; i < 2 * n; i++) {
        struct linear_case c = kinds[i / 2];
        c.m = CUT_ROWS;
        c.mode = i % 2 ? MODE_DECODING : MODE_PROMPT;
        rig_compare(run_cut_linear, &c, false, "linear %ux%u, mode %d", c.n, c.k, c.mode);
    }
}

static void test_deterministic_linear_ignores_other_rows(void **state) {
    (void)state;
    compare_cut_linears(linear_kinds, COUNT_OF(linear_kinds));
}

/* More steps than any ring has stages. */
static void test_deep_f8(void **state) {
    (void)state;
    struct linear_case c = {130, 72, 2576, .storage = STORED_F8_SQUARES};
    rig_compare(run_linear, &c, false, "deep FP8, with many rows");
    c.m = 40;
    c.n = 8192;
    c.k = 1152;
    rig_compare(run_linear, &c, false, "deep FP8, with few rows");
}

static void test_large_linear(void **state) {
    (void)state;
    compare_cut_linears(large_kinds, COUNT_OF(large_kinds));
}

static void run_cut_experts(struct rig *rig, struct device *d, const void *params) {
    struct tensor whole;
    struct experts_op op = make_experts(rig, d, params, &whole);
    if (rig_is_oracle(rig))
        d->op->experts(d, &op);
    else
        assert_any_cut_agrees(d, experts_rows, &op, whole);
    (op.experts.down.scales && !d->decoding ? rig_report_rough_norms : rig_report)(rig, whole);
}

static void test_deterministic_experts_ignore_other_rows(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 4; i++) {
        struct experts_case c = {CUT_ROWS,
                                 CUT_ROWS,
                                 128,
                                 {.count = 5, .active = 2, .width = 128, .shared = true},
                                 i / 2 ? STORED_F8_SQUARES : STORED_BF16,
                                 i % 2 ? MODE_DECODING : MODE_PROMPT};
        rig_compare(run_cut_experts, &c, false, "experts case %u", i);
    }
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_linear),
        cmocka_unit_test(test_norm_linear),
        cmocka_unit_test(test_experts),
        cmocka_unit_test(test_deterministic_linear_ignores_other_rows),
        cmocka_unit_test(test_deterministic_experts_ignore_other_rows),
    };
    const struct CMUnitTest gpu_only[] = {cmocka_unit_test(test_deep_f8),
                                          cmocka_unit_test(test_large_linear)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    return failed + (rig_on_gpu() ? cmocka_run_group_tests(gpu_only, NULL, NULL) : 0);
}
