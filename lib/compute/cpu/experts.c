/* Routes every row, then runs each expert once over the rows that chose it. */
#include <float.h>
#include <math.h>

#include "lib/base/macros.h"
#include "lib/compute/cpu/kernels.h"

struct scratch {
    struct tensor shares; /* [rows, count]: router logits, then each expert's weight or UNUSED */
    struct tensor in, hidden, out;
};

#define UNUSED (-1.0F)

size_t cpu_experts_scratch(const struct experts *experts, uint32_t max_rows) {
    return sizeof(float) * max_rows *
           (experts->router.rows + 2 * experts->router.cols + experts->width);
}

static struct tensor carve(float **at, uint32_t rows, uint32_t cols) {
    struct tensor t = {*at, DTYPE_F32, rows, cols, .stride = cols};
    *at += (size_t)rows * cols;
    return t;
}

static void route(const struct experts *e, float *row) {
    uint32_t chosen[MAX_ACTIVE_EXPERTS];
    float weights[MAX_ACTIVE_EXPERTS], total = 0, largest = 0;
    for (uint32_t i = 0; i < e->count; i++)
        row[i] = fmaxf(row[i], -FLT_MAX); /* NaN too, so that the choices are always distinct */
    for (uint32_t k = 0; k < e->active; k++) {
        uint32_t best = 0;
        for (uint32_t i = 1; i < e->count; i++)
            best = row[i] > row[best] ? i : best;
        largest = k ? largest : row[best];
        weights[k] =
            e->routing == ROUTE_SOFTMAX ? expf(row[best] - largest) : 1 / (1 + expf(-row[best]));
        total += weights[k];
        chosen[k] = best;
        row[best] = -INFINITY;
    }
    for (uint32_t i = 0; i < e->count; i++)
        row[i] = UNUSED;
    for (uint32_t k = 0; k < e->active; k++)
        row[chosen[k]] = e->routing == ROUTE_SIGMOID ? weights[k] : weights[k] / total;
    if (e->shared)
        row[e->count] = 1 / (1 + expf(-row[e->count]));
}

static void run_expert(struct device *d, const struct experts_op *op, const struct scratch *s,
                       uint32_t expert) {
    const struct experts *e = &op->experts;
    uint32_t n = 0, hidden = op->x.cols;
    for (uint32_t r = 0; r < s->shares.rows; r++)
        if (((float *)tensor_row(s->shares, r))[expert] != UNUSED)
            memcpy(tensor_row(s->in, n++), tensor_row(op->x, r), hidden * sizeof(float));
    if (!n)
        return;
    *op->touched += expert < e->count;
    cpu_linear(d, &(struct linear_op){
                      .y = tensor_rows(s->hidden, 0, n),
                      .x = s->in,
                      .w = tensor_rows(e->gate_up, expert * 2 * e->width, 2 * e->width),
                      .act = ACT_SWIGLU,
                  });
    cpu_linear(d, &(struct linear_op){
                      .y = tensor_rows(s->out, 0, n),
                      .x = s->hidden,
                      .w = tensor_rows(e->down, expert * hidden, hidden),
                  });
    for (uint32_t r = 0, next = 0; r < s->shares.rows; r++) {
        float share = ((float *)tensor_row(s->shares, r))[expert];
        if (share == UNUSED)
            continue;
        const float *out = tensor_row(s->out, next++);
        float *y = tensor_row(op->y, r);
        for (uint32_t c = 0; c < hidden; c++)
            y[c] += op->scale * share * out[c];
    }
}

void cpu_experts(struct device *d, const struct experts_op *op) {
    const struct experts *e = &op->experts;
    uint32_t rows = MIN(op->y.rows, *op->live_rows);
    float *at = op->scratch;
    struct scratch s;
    s.shares = carve(&at, rows, e->router.rows);
    s.in = carve(&at, rows, op->x.cols);
    s.hidden = carve(&at, rows, e->width);
    s.out = carve(&at, rows, op->x.cols);

    cpu_linear(d, &(struct linear_op){.y = s.shares, .x = op->x, .w = e->router});
    for (uint32_t r = 0; r < rows; r++)
        route(e, tensor_row(s.shares, r));
    for (uint32_t expert = 0; expert < e->router.rows; expert++)
        run_expert(d, op, &s, expert);
}
