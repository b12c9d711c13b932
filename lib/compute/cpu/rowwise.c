/* The ops that treat each row on its own. */
#include <math.h>

#include "lib/base/rng.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/simd.h"

struct random_fill {
    struct tensor t;
    uint64_t seed;
    float mean, std;
};

static void fill_row(const void *context, uint32_t row) {
    const struct random_fill *f = context;
    void *to = tensor_row(f->t, row);
    for (size_t c = 0; c < f->t.cols; c++) {
        float value = rng_uniform(f->seed, (size_t)row * f->t.cols + c, f->mean, f->std);
        if (f->t.type == DTYPE_F32)
            ((float *)to)[c] = value;
        else
            ((uint16_t *)to)[c] = f32_to_bf16(value);
    }
}

static uint64_t work_on(struct tensor t) {
    return (uint64_t)t.rows * t.cols * 4;
}

void cpu_fill_random(struct device *d, struct tensor t, uint64_t seed, float mean, float std) {
    team_run(cpu_team(d), fill_row, &(struct random_fill){t, seed, mean, std}, t.rows, work_on(t));
}

static void embed_row(const void *context, uint32_t row) {
    const struct embed_op *op = context;
    bool given = op->row_of && op->row_of[row] >= 0;
    struct tensor from = given ? op->rows : op->table;
    dtype_convert(tensor_row(op->y, row), DTYPE_F32,
                  tensor_row(from, (size_t)(given ? op->row_of[row] : op->ids[row])), from.type,
                  op->y.cols);
}

void cpu_embed(struct device *d, const struct embed_op *op) {
    team_run(cpu_team(d), embed_row, op, op->y.rows, work_on(op->y));
}

static void patchify_row(const void *context, uint32_t row) {
    const struct patchify_op *op = context;
    size_t across = op->width / op->patch, per_tile = across * (op->height / op->patch);
    size_t top = row / per_tile * op->height + row % per_tile / across * op->patch;
    const uint8_t *corner = op->pixels + (top * op->width + row % across * op->patch) * 3;
    float *y = tensor_row(op->y, row), *end = y + op->y.cols;
    for (size_t channel = 0; channel < 3; channel++)
        for (size_t i = 0; i < op->patch; i++)
            for (size_t j = 0; j < op->patch; j++)
                *y++ = ((float)corner[(i * op->width + j) * 3 + channel] - op->mean[channel]) /
                       op->std[channel];
    while (y < end)
        *y++ = 0;
}

void cpu_patchify(struct device *d, const struct patchify_op *op) {
    team_run(cpu_team(d), patchify_row, op, op->y.rows, work_on(op->y));
}

VECTORISED static void norm_row(const void *context, uint32_t row) {
    const struct norm_op *op = context;
    const float *x = tensor_row(op->x, op->index ? (size_t)op->index[row] : row);
    const float *gain = op->norm.gain.data, *bias = op->norm.bias.data;
    float *y = tensor_row(op->y, row);
    uint32_t n = op->y.cols;

    f32x8 sum = splat(0), squares = splat(0);
    for (uint32_t c = 0; op->norm.kind == NORM_LAYER && c < n; c += LANES)
        sum += load8(x + c);
    float mean = sum8(sum) / (float)n;
    for (uint32_t c = 0; c < n; c += LANES) {
        f32x8 centred = load8(x + c) - mean;
        squares += centred * centred;
    }
    float scale = 1 / sqrtf(sum8(squares) / (float)n + op->norm.eps);
    for (uint32_t c = 0; c < n; c += LANES)
        store8(y + c, (load8(x + c) - mean) * scale * load8(gain + c) +
                          (bias ? load8(bias + c) : splat(0)));
}

void cpu_norm(struct device *d, const struct norm_op *op) {
    team_run(cpu_team(d), norm_row, op, op->y.rows, work_on(op->y));
}

static void rotate(const struct rope_store_op *op, float *row, int32_t position) {
    size_t half = op->heads.dim / 2;
    bool pairs = op->style == ROPE_PAIRS;
    for (size_t i = 0; i < half; i++) {
        float angle = (float)position * op->frequencies[i], c = cosf(angle), s = sinf(angle);
        for (size_t head = 0; head < op->heads.q + op->heads.kv; head++) {
            float *first = row + head * op->heads.dim + (pairs ? 2 * i : i);
            float *second = first + (pairs ? 1 : half);
            float a = *first, b = *second;
            *first = a * c - b * s;
            *second = b * c + a * s;
        }
    }
}

static void rope_store_row(const void *context, uint32_t row) {
    const struct rope_store_op *op = context;
    if (op->cache_rows[row] < 0)
        return;
    float *qkv = tensor_row(op->qkv, row);
    if (op->style != ROPE_NONE)
        rotate(op, qkv, op->positions[row]);
    size_t width = (size_t)op->heads.kv * op->heads.dim, to = (size_t)op->cache_rows[row];
    const float *k = qkv + (size_t)op->heads.q * op->heads.dim;
    memcpy(tensor_row(op->k_cache, to), k, width * sizeof *k);
    memcpy(tensor_row(op->v_cache, to), k + width, width * sizeof *k);
}

void cpu_rope_store(struct device *d, const struct rope_store_op *op) {
    team_run(cpu_team(d), rope_store_row, op, op->qkv.rows, work_on(op->qkv));
}
