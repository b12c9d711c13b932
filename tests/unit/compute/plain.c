#include "tests/unit/compute/plain.h"

#include <math.h>

#include "lib/compute/cpu/cpu.h"

static double at(struct tensor t, size_t row, size_t col) {
    if (t.type == DTYPE_F8)
        return (double)f8_to_f32(((uint8_t *)tensor_row(t, row))[col]) *
               *tensor_scale(t, row, (uint32_t)col);
    return t.type == DTYPE_F32 ? ((float *)tensor_row(t, row))[col]
                               : bf16_to_f32(((uint16_t *)tensor_row(t, row))[col]);
}

static float *cell(struct tensor t, size_t row, size_t col) {
    return (float *)tensor_row(t, row) + col;
}

static double dot(struct tensor a, size_t i, struct tensor b, size_t j) {
    double sum = 0;
    for (size_t k = 0; k < a.cols; k++)
        sum += at(a, i, k) * at(b, j, k);
    return sum;
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double affine(const struct linear_op *op, size_t i, size_t j) {
    return (op->scale != 0 ? op->scale : 1) * dot(op->x, i, op->w, j) +
           (op->bias.data ? at(op->bias, 0, j) : 0);
}

static void linear(struct device *d, const struct linear_op *op) {
    (void)d;
    for (size_t i = 0; i < op->y.rows; i++)
        for (size_t j = 0; j < op->y.cols; j++) {
            double y = affine(op, i, j);
            if (op->act == ACT_GELU_TANH)
                y = 0.5 * y * (1 + tanh(sqrt(2 / M_PI) * (y + 0.044715 * y * y * y)));
            else if (op->act == ACT_GELU)
                y = 0.5 * y * (1 + erf(y / sqrt(2)));
            else if (op->act == ACT_SWIGLU)
                y = silu(y) * affine(op, i, op->y.cols + j);
            else if (op->act == ACT_SWIGLU_GATE_LAST)
                y *= silu(affine(op, i, op->y.cols + j));
            *cell(op->y, i, j) = (float)(y + (op->accumulate ? at(op->y, i, j) : 0));
        }
}

static void norm(struct device *d, const struct norm_op *op) {
    (void)d;
    for (size_t i = 0; i < op->y.rows; i++) {
        size_t from = op->index ? (size_t)op->index[i] : i;
        double mean = 0, variance = 0;
        for (size_t j = 0; j < op->y.cols && op->norm.kind == NORM_LAYER; j++)
            mean += at(op->x, from, j) / op->y.cols;
        for (size_t j = 0; j < op->y.cols; j++)
            variance += pow(at(op->x, from, j) - mean, 2) / op->y.cols;
        for (size_t j = 0; j < op->y.cols; j++)
            *cell(op->y, i, j) =
                (float)((at(op->x, from, j) - mean) / sqrt(variance + op->norm.eps) *
                            at(op->norm.gain, 0, j) +
                        (op->norm.bias.data ? at(op->norm.bias, 0, j) : 0));
    }
}

static void attend(const struct attention_op *op, struct attention_seq seq, uint32_t token,
                   uint32_t head) {
    uint32_t dim = op->heads.dim, own = seq.kv_len - seq.q_len + token;
    uint32_t kv_at = head / (op->heads.q / op->heads.kv) * dim;
    double total = 0, sums[256] = {0};
    for (uint32_t key = 0; key < seq.kv_len; key++) {
        if (op->causal && (key > own || (op->window && own - key >= op->window)))
            continue;
        if (!op->causal && op->window && key / op->window != own / op->window)
            continue;
        size_t row = op->page_table ? op->page_table[seq.pages + (int32_t)key / KV_PAGE_TOKENS] *
                                              KV_PAGE_TOKENS +
                                          key % KV_PAGE_TOKENS
                                    : seq.q_start + key;
        double weight = exp(dot(tensor_cols(op->q, head * dim, dim), seq.q_start + token,
                                tensor_cols(op->k, kv_at, dim), row) /
                            sqrt(dim));
        total += weight;
        for (uint32_t c = 0; c < dim; c++)
            sums[c] += weight * at(op->v, row, kv_at + c);
    }
    for (size_t c = 0, row = seq.q_start + token, col = (size_t)head * dim; c < dim; c++, col++)
        *cell(op->y, row, col) =
            (float)(sums[c] / total / (op->gate.data ? 1 + exp(-at(op->gate, row, col)) : 1));
}

static void attention(struct device *d, const struct attention_op *op) {
    (void)d;
    for (uint32_t s = 0; s < op->n_seqs; s++)
        for (uint32_t token = 0; token < op->seqs[s].q_len; token++)
            for (uint32_t head = 0; head < op->heads.q; head++)
                attend(op, op->seqs[s], token, head);
}

static void add_expert(const struct experts_op *op, size_t row, size_t expert, double weight) {
    const struct experts *e = &op->experts;
    for (size_t j = 0; j < e->width; j++) {
        size_t gate = expert * 2 * e->width + j;
        double hidden =
            silu(dot(op->x, row, e->gate_up, gate)) * dot(op->x, row, e->gate_up, gate + e->width);
        for (size_t c = 0; c < op->y.cols; c++)
            *cell(op->y, row, c) +=
                (float)(op->scale * weight * hidden * at(e->down, expert * op->y.cols + c, j));
    }
}

static void experts(struct device *d, const struct experts_op *op) {
    (void)d;
    const struct experts *e = &op->experts;
    bool used[MAX_EXPERTS] = {0};
    for (size_t row = 0; row < op->y.rows && row < *op->live_rows; row++) {
        double logits[MAX_EXPERTS], weights[MAX_EXPERTS] = {0}, total = 0;
        for (size_t i = 0; i < e->count; i++)
            logits[i] = dot(op->x, row, e->router, i);
        for (size_t i = 0; i < e->count; i++) {
            uint32_t better = 0;
            for (size_t j = 0; j < e->count; j++)
                better += logits[j] > logits[i];
            if (better < e->active)
                weights[i] =
                    e->routing == ROUTE_SOFTMAX ? exp(logits[i]) : 1 / (1 + exp(-logits[i]));
            total += weights[i];
        }
        for (size_t i = 0; i < e->count; i++) {
            if (weights[i] == 0)
                continue;
            add_expert(op, row, i, e->routing == ROUTE_SIGMOID ? weights[i] : weights[i] / total);
            *op->touched += !used[i];
            used[i] = true;
        }
        if (e->shared)
            add_expert(op, row, e->count, 1 / (1 + exp(-dot(op->x, row, e->router, e->count))));
    }
}

static void rope_head(const struct rope_store_op *op, uint32_t row, uint32_t head, float *to) {
    uint32_t dim = op->heads.dim, pairs = head < op->heads.q + op->heads.kv ? op->rope.pairs : 0;
    const struct norm *n = head < op->heads.q ? &op->q_norm : &op->k_norm;
    struct tensor from = tensor_cols(op->qkv, head * dim, dim);
    double x[256] = {0}, scale = 1 / sqrt(dot(from, row, from, row) / dim + n->eps);
    for (uint32_t c = 0; c < dim; c++)
        x[c] = at(from, row, c) *
               (n->gain.data && head < op->heads.q + op->heads.kv ? scale * at(n->gain, 0, c) : 1);
    for (uint32_t c = 0; c < dim; c++)
        to[c] = (float)x[c];
    for (uint32_t i = 0; i < pairs; i++) {
        struct rotation r = op->rope.rotations[i];
        double angle = (float)op->positions[row].plane[r.plane] * r.frequency;
        uint32_t a = op->rope.style == ROPE_PAIRS ? 2 * i : i;
        uint32_t b = op->rope.style == ROPE_PAIRS ? a + 1 : a + pairs;
        to[a] = (float)(x[a] * cos(angle) - x[b] * sin(angle));
        to[b] = (float)(x[b] * cos(angle) + x[a] * sin(angle));
    }
}

static void rope_store(struct device *d, const struct rope_store_op *op) {
    (void)d;
    size_t keys = op->heads.q, values = keys + op->heads.kv, dim = op->heads.dim;
    for (uint32_t row = 0; row < op->qkv.rows; row++)
        for (uint32_t head = 0; head < values + op->heads.kv; head++) {
            int32_t to = op->k_cache.data ? op->cache_rows[row] : 0;
            if (to >= 0)
                rope_head(op, row, head,
                          head < keys || !op->k_cache.data ? cell(op->qkv, row, head * dim)
                          : head < values ? cell(op->k_cache, (size_t)to, (head - keys) * dim)
                                          : cell(op->v_cache, (size_t)to, (head - values) * dim));
        }
}

static void patchify(struct device *d, const struct patchify_op *op) {
    (void)d;
    size_t size = op->size, area = size * size;
    for (size_t i = 0; i < op->values.rows; i++) {
        struct patch p = op->patches[i];
        for (size_t c = 0; c < op->values.cols; c++) {
            size_t channel = c / area / op->frames,
                   pixel = c % area / size * p.pitch + c % size * 3;
            *cell(op->values, i, c) =
                channel < 3 ? ((float)op->pixels[p.offset + pixel + channel] - op->mean[channel]) /
                                  op->std[channel]
                            : 0;
        }
        for (size_t c = 0; c < op->places.cols; c++) {
            double sum = 0;
            for (uint32_t y = 0; y < op->side; y++)
                for (uint32_t x = 0; x < op->side; x++)
                    sum += fmax(0, 1 - fabs((double)y - p.table_y)) *
                           fmax(0, 1 - fabs((double)x - p.table_x)) *
                           at(op->table, y * op->side + x, c);
            *cell(op->places, i, c) = (float)sum;
        }
    }
}

struct device *plain_open(void) {
    static struct ops table;
    struct device *d = cpu_open(1, &GROUP_OF_ONE);
    table = *d->op;
    table.linear = linear;
    table.norm = norm;
    table.attention = attention;
    table.rope_store = rope_store;
    table.patchify = patchify;
    table.experts = experts;
    d->op = &table;
    return d;
}
