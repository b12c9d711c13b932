/* The ops that treat each row on its own. */
#include <math.h>

#include "lib/base/rng.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/simd.h"

static void fill_row(const void *context, uint32_t row) {
    const struct random_op *op = context;
    void *to = tensor_row(op->y, row);
    for (uint32_t c = 0; c < op->y.cols; c++) {
        float value = rng_uniform(op->seed, op->first + row * op->pitch + c, op->mean, op->std);
        if (op->y.type == DTYPE_F32)
            ((float *)to)[c] = value;
        else if (op->y.type == DTYPE_F8)
            ((uint8_t *)to)[c] = f32_to_f8(value / *tensor_scale(op->y, row, c));
        else
            ((uint16_t *)to)[c] = f32_to_bf16(value);
    }
}

static uint64_t work_on(struct tensor t) {
    return (uint64_t)t.rows * t.cols * 4;
}

void cpu_fill_random(struct device *d, const struct random_op *op) {
    team_run(cpu_team(d), fill_row, op, op->y.rows, work_on(op->y));
}

static void embed_row(const void *context, uint32_t row) {
    const struct embed_op *op = context;
    bool given = op->row_of[row] >= 0;
    struct tensor from = given ? op->rows : op->table;
    uint32_t index = given ? (uint32_t)op->row_of[row] : (uint32_t)op->ids[row] - op->first_id;
    if (index < from.rows)
        dtype_convert(tensor_row(op->y, row), DTYPE_F32, tensor_row(from, index), from.type,
                      op->y.cols);
    else
        memset(tensor_row(op->y, row), 0, op->y.cols * sizeof(float));
}

void cpu_embed(struct device *d, const struct embed_op *op) {
    team_run(cpu_team(d), embed_row, op, op->y.rows, work_on(op->y));
}

static void add_place(const struct patchify_op *op, float *to, uint32_t y, uint32_t x,
                      float share) {
    const void *from =
        tensor_row(op->table, MIN(y, op->side - 1) * op->side + MIN(x, op->side - 1));
    for (uint32_t c = 0; share != 0 && c < op->places.cols; c++)
        to[c] += share * (op->table.type == DTYPE_F32 ? ((const float *)from)[c]
                                                      : bf16_to_f32(((const uint16_t *)from)[c]));
}

static void patchify_row(const void *context, uint32_t row) {
    const struct patchify_op *op = context;
    struct patch patch = op->patches[row];
    float *value = memset(tensor_row(op->values, row), 0, op->values.cols * sizeof(float));
    for (size_t plane = 0; plane < (size_t)3 * op->frames; plane++) {
        size_t channel = plane / op->frames;
        const uint8_t *corner = op->pixels + patch.offset + channel;
        for (size_t i = 0; i < op->size; i++)
            for (size_t j = 0; j < op->size; j++)
                *value++ =
                    ((float)corner[i * patch.pitch + j * 3] - op->mean[channel]) / op->std[channel];
    }

    float *place = memset(tensor_row(op->places, row), 0, op->places.cols * sizeof(float));
    uint32_t y = (uint32_t)patch.table_y, x = (uint32_t)patch.table_x;
    float down = patch.table_y - (float)y, right = patch.table_x - (float)x;
    add_place(op, place, y, x, (1 - down) * (1 - right));
    add_place(op, place, y, x + 1, (1 - down) * right);
    add_place(op, place, y + 1, x, down * (1 - right));
    add_place(op, place, y + 1, x + 1, down * right);
}

void cpu_patchify(struct device *d, const struct patchify_op *op) {
    team_run(cpu_team(d), patchify_row, op, op->values.rows, work_on(op->values));
}

static void pool_row(const void *context, uint32_t row) {
    const struct pool_op *op = context;
    size_t run = op->x.rows / op->y.rows;
    float *y = memset(tensor_row(op->y, row), 0, op->y.cols * sizeof(float));
    for (size_t i = 0; i < run; i++) {
        const float *x = tensor_row(op->x, row * run + i);
        for (uint32_t c = 0; c < op->y.cols; c++)
            y[c] += x[c] / (float)run;
    }
}

void cpu_pool(struct device *d, const struct pool_op *op) {
    team_run(cpu_team(d), pool_row, op, op->y.rows, work_on(op->x));
}

VECTORISED void cpu_normalise(float *y, const float *x, uint32_t n, const struct norm *norm) {
    const float *gain = norm->gain.data, *bias = norm->bias.data;
    f32x8 sum = splat(0), squares = splat(0);
    for (uint32_t c = 0; norm->kind == NORM_LAYER && c < n; c += LANES)
        sum += load8(x + c);
    float mean = sum8(sum) / (float)n;
    for (uint32_t c = 0; c < n; c += LANES) {
        f32x8 centred = load8(x + c) - mean;
        squares += centred * centred;
    }
    float scale = 1 / sqrtf(sum8(squares) / (float)n + norm->eps);
    for (uint32_t c = 0; c < n; c += LANES)
        store8(y + c, (load8(x + c) - mean) * scale * load8(gain + c) +
                          (bias ? load8(bias + c) : splat(0)));
}

static void norm_row(const void *context, uint32_t row) {
    const struct norm_op *op = context;
    cpu_normalise(tensor_row(op->y, row),
                  tensor_row(op->x, op->index ? (size_t)op->index[row] : row), op->y.cols,
                  &op->norm);
}

void cpu_norm(struct device *d, const struct norm_op *op) {
    team_run(cpu_team(d), norm_row, op, op->y.rows, work_on(op->y));
}

static void rotate(const struct rope_store_op *op, float *row, const struct position *at) {
    bool adjacent = op->rope.style == ROPE_PAIRS;
    for (size_t i = 0; i < op->rope.pairs; i++) {
        struct rotation r = op->rope.rotations[i];
        float angle = (float)at->plane[r.plane] * r.frequency, c = cosf(angle), s = sinf(angle);
        for (size_t head = 0; head < op->heads.q + op->heads.kv; head++) {
            float *first = row + head * op->heads.dim + (adjacent ? 2 * i : i);
            float *second = first + (adjacent ? 1 : op->rope.pairs);
            float a = *first, b = *second;
            *first = a * c - b * s;
            *second = b * c + a * s;
        }
    }
}

static void rope_store_row(const void *context, uint32_t row) {
    const struct rope_store_op *op = context;
    if (op->k_cache.data && op->cache_rows[row] < 0)
        return;
    float *qkv = tensor_row(op->qkv, row);
    size_t dim = op->heads.dim;
    for (size_t head = 0; op->q_norm.gain.data && head < op->heads.q + op->heads.kv; head++)
        cpu_normalise(qkv + head * dim, qkv + head * dim, op->heads.dim,
                      head < op->heads.q ? &op->q_norm : &op->k_norm);
    rotate(op, qkv, &op->positions[row]);
    if (!op->k_cache.data)
        return;
    size_t width = op->heads.kv * dim, to = (size_t)op->cache_rows[row];
    const float *k = qkv + op->heads.q * dim;
    memcpy(tensor_row(op->k_cache, to), k, width * sizeof *k);
    memcpy(tensor_row(op->v_cache, to), k + width, width * sizeof *k);
}

void cpu_rope_store(struct device *d, const struct rope_store_op *op) {
    team_run(cpu_team(d), rope_store_row, op, op->qkv.rows, work_on(op->qkv));
}
