#include "tests/unit/compute/plain.h"

#include <math.h>

#include "lib/compute/cpu/cpu.h"

static double at(struct tensor t, size_t row, size_t col) {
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
    for (uint32_t c = 0; c < dim; c++)
        *cell(op->y, seq.q_start + token, head * dim + c) = (float)(sums[c] / total);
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
    }
}

struct device *plain_open(void) {
    static struct ops table;
    struct device *d = cpu_open(1);
    table = *d->op;
    table.linear = linear;
    table.norm = norm;
    table.attention = attention;
    table.experts = experts;
    d->op = &table;
    return d;
}
