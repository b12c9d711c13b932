/* The ops that treat each row on its own, on awkward shapes and with their margins. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>

#include "tests/unit/compute/rig.h"

struct rope_case {
    struct heads heads;
    struct rope rope;
    bool normalised, cached;
};

/* With a cache, only the queries of qkv are specified afterwards. */
static void report_queries(struct rig *rig, struct device *d, struct tensor qkv, uint32_t width) {
    for (uint32_t r = 0; r < qkv.rows; r++)
        rig_report(rig, (struct tensor){tensor_row(qkv, r), d->act, 1, width, .stride = width});
}

static void run_rope_store(struct rig *rig, struct device *d, const void *params) {
    enum { ROWS = 5 };
    static const struct position positions[ROWS] = {
        {{0, 0, 0}}, {{1, 7, 2}}, {{9, 9, 9}}, {{4097, 4100, 4111}}, {{199999, 3, 200001}}};
    const struct rope_case *c = params;
    struct rope_store_op op = {.heads = c->heads, .rope = c->rope};
    struct rotation rotations[128] = {{0}};
    for (uint32_t i = 0; i < op.rope.pairs; i++)
        rotations[i] = (struct rotation){powf(5e4F, -(float)i / (float)op.rope.pairs), i % 3};
    op.rope.rotations = device_constant(d, rotations, sizeof rotations);
    op.positions = device_constant(d, positions, sizeof positions);
    op.qkv = rig_tensor(rig, d->act, ROWS, (op.heads.q + 2 * op.heads.kv) * op.heads.dim + 8, 2);
    if (c->normalised) {
        op.q_norm =
            (struct norm){NORM_RMS, 0.5F, .gain = rig_tensor(rig, DTYPE_F32, 1, op.heads.dim, 1)};
        op.k_norm =
            (struct norm){NORM_RMS, 0.1F, .gain = rig_tensor(rig, DTYPE_F32, 1, op.heads.dim, 1)};
    }
    if (c->cached) {
        op.k_cache = rig_tensor(rig, d->act, 40, op.heads.kv * op.heads.dim, 1);
        op.v_cache = rig_tensor(rig, d->act, 40, op.heads.kv * op.heads.dim, 1);
        op.cache_rows = device_constant(d, (int32_t[]){39, 0, -1, 16, 15}, ROWS * sizeof(int32_t));
    }
    d->op->rope_store(d, &op);
    report_queries(rig, d, op.qkv, c->cached ? op.heads.q * op.heads.dim : op.qkv.cols);
    if (c->cached) {
        rig_report(rig, op.k_cache);
        rig_report(rig, op.v_cache);
    }
}

static void test_rope_store(void **state) {
    (void)state;
    static const struct rope_case cases[] = {
        {{9, 3, 64}, {ROPE_HALVES, 32, NULL}, false, true},
        {{16, 16, 72}, {ROPE_HALVES, 36, NULL}, false, false},
        {{29, 2, 72}, {ROPE_PAIRS, 10, NULL}, true, true},
        {{128, 8, 128}, {ROPE_PAIRS, 64, NULL}, false, true},
        {{4, 2, 128}, {ROPE_HALVES, 0, NULL}, false, true},
        {{7, 1, 256}, {ROPE_HALVES, 32, NULL}, true, true},
        {{2, 1, 256}, {ROPE_HALVES, 128, NULL}, true, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(run_rope_store, &cases[i], false, "rope case %zu", i);
}

static void run_patchify(struct rig *rig, struct device *d, const void *params) {
    enum { PATCHES = 6, PITCH = 3 * 70 };
    static const struct patch patches[PATCHES] = {
        {0, PITCH, 0, 0},         {99, PITCH, 4, 4},     {PITCH * 9 + 3, PITCH, 1.25F, 4},
        {7, 3 * 32, 3.5F, 0.75F}, {300, PITCH, 2, 0.1F}, {6, PITCH, 3.99F, 3.99F}};
    struct patchify_op op = *(const struct patchify_op *)params;
    op.side = 5;
    op.table = rig_tensor(rig, DTYPE_BF16, op.side * op.side, 2056, 1);
    op.values = rig_tensor(rig, d->act, PATCHES, ROUND_UP(3 * op.frames * op.size * op.size, 8), 1);
    op.places = rig_tensor(rig, d->act, PATCHES, op.table.cols, 1);
    op.patches = device_constant(d, patches, sizeof patches);
    op.pixels = (const uint8_t *)rig_indices(rig, PITCH * 48 / 4, -(1 << 30), (1 << 30) - 1);
    d->op->patchify(d, &op);
    rig_report(rig, op.values);
    rig_report(rig, op.places);
}

static void test_patchify(void **state) {
    (void)state;
    static const uint32_t sizes[] = {3, 14, 16, 32};
    for (uint32_t i = 0; i < COUNT_OF(sizes); i++)
        rig_compare(run_patchify,
                    &(struct patchify_op){.size = sizes[i],
                                          .frames = 2 - i % 2,
                                          .mean = {120, 110, 100},
                                          .std = {60, 70, 80}},
                    false, "patches of %u", sizes[i]);
}

/* The CPU's remaining ops are their own definitions, so only a GPU has anything to compare. */

static void run_embed(struct rig *rig, struct device *d, const void *params) {
    (void)params;
    struct tensor y = rig_tensor(rig, DTYPE_F32, 20, 2064, 1);
    struct embed_op op = {.y = rig_corner(y, 19, 2056),
                          .table = rig_tensor(rig, DTYPE_BF16, 11, 2056, 1)};
    op.rows = rig_tensor(rig, d->act, 3, 2056, 1);
    op.ids = rig_indices(rig, 19, 0, 20);
    op.first_id = 4;
    op.row_of = rig_indices(rig, 19, -1, 3);
    d->op->embed(d, &op);
    rig_report(rig, y);
}

static void run_copy(struct rig *rig, struct device *d, const void *params) {
    (void)params;
    struct tensor y = rig_tensor(rig, DTYPE_F32, 5, 40, 1);
    d->op->copy(d, tensor_cols(tensor_rows(y, 0, 3), 8, 13), rig_tensor(rig, DTYPE_F32, 3, 16, 1));
    d->op->clear(d, tensor_rows(y, 3, 1));
    rig_report(rig, y);

    struct tensor all = rig_tensor(rig, DTYPE_F32, 2 * 5, 4104, 1);
    struct block_copy copies[] = {{4, 0}, {4, 2}, {1, 3}};
    d->op->copy_blocks(d, (struct blocks){all.data, all.cols * sizeof(float), 5, 2},
                       (struct copy_list){device_constant(d, copies, sizeof copies), 3});
    rig_report(rig, all);
}

static void run_pool(struct rig *rig, struct device *d, const void *params) {
    (void)params;
    struct tensor y = rig_tensor(rig, d->act, 4, 2064, 1);
    d->op->pool(d, &(struct pool_op){rig_corner(y, 3, 2056), rig_tensor(rig, d->act, 12, 2056, 1)});
    rig_report(rig, y);
}

static void run_fill_random(struct rig *rig, struct device *d, const void *params) {
    struct tensor t = device_tensor(d, *(const enum dtype *)params, 1100, 264);
    d->op->fill_random(d, &(struct random_op){tensor_cols(t, 8, 250), 5, 77, 300, 0.5F, 2});
    rig_report(rig, t);
}

static void test_copies(void **state) {
    (void)state;
    rig_compare(run_embed, NULL, true, "embed");
    rig_compare(run_copy, NULL, true, "copy and clear");
    rig_compare(run_pool, NULL, false, "pool");
    rig_compare(run_fill_random, &(enum dtype){DTYPE_F32}, true, "random float32");
    rig_compare(run_fill_random, &(enum dtype){DTYPE_BF16}, false, "random bfloat16");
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
        struct norm_case c = {i % 3 ? 70 : 1 + i % 2 * 6,
                              widths[i / 4],
                              i % 2 ? NORM_LAYER : NORM_RMS,
                              i % 4 == 1,
                              i % 4 > 1,
                              i % 3 == 1};
        rig_compare(run_norm, &c, false, "norm case %u, %u wide", i, c.cols);
    }
}

int main(void) {
    const struct CMUnitTest anywhere[] = {cmocka_unit_test(test_norm),
                                          cmocka_unit_test(test_rope_store),
                                          cmocka_unit_test(test_patchify)};
    const struct CMUnitTest gpu_only[] = {cmocka_unit_test(test_copies)};
    int failed = cmocka_run_group_tests(anywhere, NULL, NULL);
    return failed + (rig_on_gpu() ? cmocka_run_group_tests(gpu_only, NULL, NULL) : 0);
}
