/* A task is a block of queries that share a sequence and a KV head. It walks the keys in blocks,
 * keeping a running softmax, so its memory does not depend on the context's length. */
#include <math.h>

#include "lib/base/macros.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/matmul.h"
#include "lib/compute/cpu/simd.h"
#include "lib/compute/visible.h"

enum { QUERIES = 96, KEYS = 128 };

struct attending {
    const struct device *dev;
    const struct attention_op *op;
};

struct block {
    const struct attention_op *op;
    struct attention_seq seq;
    uint32_t kv_head, first, n; /* query i of the sequence is token i / group, head i % group */
    uint32_t width;             /* the head size, rounded up to half panels */
    uint32_t first_key;         /* pages before it may have been given back */
    enum summation summation;
    struct key_range visible[QUERIES];
    float peak[QUERIES], total[QUERIES];
    _Alignas(64) float q[QUERIES * CPU_MAX_HEAD_DIM];
    float out[QUERIES * CPU_MAX_HEAD_DIM];
    float scores[QUERIES][KEYS];
    float values[KEYS * CPU_MAX_HEAD_DIM];
};

static uint32_t group_size(const struct attention_op *op) {
    return op->heads.q / op->heads.kv;
}

static float *query_in(const struct block *b, struct tensor t, uint32_t i) {
    uint32_t group = group_size(b->op), query = b->first + i;
    size_t head = (size_t)b->kv_head * group + query % group;
    return (float *)tensor_row(t, b->seq.q_start + query / group) + head * b->op->heads.dim;
}

static const float *key_in(const struct block *b, struct tensor t, uint32_t key) {
    key = MAX(key, b->first_key);
    size_t row = b->seq.q_start + key;
    if (b->op->page_table) {
        size_t page = b->op->page_table[b->seq.pages + (int32_t)(key / KV_PAGE_TOKENS)];
        row = page * KV_PAGE_TOKENS + key % KV_PAGE_TOKENS;
    }
    return (const float *)tensor_row(t, row) + (size_t)b->kv_head * b->op->heads.dim;
}

/* Turns query i's scores for n keys into weights, and rescales what it has summed so far. */
INLINE void soften(struct block *b, uint32_t i, uint32_t first_key, uint32_t n) {
    float *scores = b->scores[i];
    i32x8 key = (i32x8){0, 1, 2, 3, 4, 5, 6, 7} + (int32_t)first_key;
    f32x8 peaks = splat(b->peak[i]);
    for (uint32_t j = 0; j < n; j += LANES, key += LANES) {
        i32x8 seen = (key >= (int32_t)b->visible[i].begin) & (key < (int32_t)b->visible[i].end);
        f32x8 s = select8(seen, load8(scores + j), splat(-INFINITY));
        peaks = select8(s > peaks, s, peaks);
        store8(scores + j, s);
    }
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++)
        peak = MAX(peak, peaks[lane]);
    f32x8 totals = splat(0);
    for (uint32_t j = 0; j < n; j += LANES) {
        f32x8 weights = exp8(load8(scores + j) - peak);
        store8(scores + j, weights);
        totals += weights;
    }
    float decay = expf(b->peak[i] - peak);
    b->peak[i] = peak;
    b->total[i] = b->total[i] * decay + sum8(totals);
    float *out = b->out + (size_t)i * b->width;
    for (uint32_t j = 0; j < b->width; j += LANES)
        store8(out + j, load8(out + j) * decay);
}

INLINE void attend_to(struct block *b, uint32_t first_key, uint32_t n) {
    uint32_t dim = b->op->heads.dim;
    for (uint32_t j = 0; j < n; j += PANEL) {
        struct panel_rows keys = {.type = DTYPE_F32};
        for (uint32_t p = 0; p < PANEL; p++)
            keys.data[p] = key_in(b, b->op->k, first_key + MIN(j + p, n - 1));
        matmul_rows((struct floats){b->scores[0] + j, KEYS}, (struct floats){b->q, dim}, b->n,
                    &keys, dim, b->summation);
    }
    for (uint32_t i = 0; i < b->n; i++)
        soften(b, i, first_key, n);
    for (uint32_t j = 0; j < n; j++) {
        const float *value = key_in(b, b->op->v, first_key + j);
        for (uint32_t c = 0; c < b->width; c += LANES)
            store8(b->values + (size_t)j * b->width + c, c < dim ? load8(value + c) : splat(0));
    }
    matmul_panels((struct floats){b->out, b->width}, (struct floats){b->scores[0], KEYS}, b->n,
                  (struct floats){b->values, b->width}, b->width, n, true);
}

static uint32_t blocks_per_head(const struct attention_op *op) {
    return CEIL_DIV(op->max_q_len * group_size(op), QUERIES);
}

VECTORISED static void attention_task(const void *context, uint32_t index) {
    const struct attending *attending = context;
    const struct attention_op *op = attending->op;
    uint32_t blocks = blocks_per_head(op), dim = op->heads.dim;
    struct block b; /* too large to clear for nothing */
    b.op = op;
    b.seq = op->seqs[index / blocks / op->heads.kv];
    b.kv_head = index / blocks % op->heads.kv;
    b.first = index % blocks * QUERIES;
    if (b.first >= b.seq.q_len * group_size(op))
        return;
    b.n = MIN(b.seq.q_len * group_size(op) - b.first, (uint32_t)QUERIES);
    b.width = ROUND_UP(dim, HALF_PANEL);
    b.summation = matmul_summation(attending->dev, b.n);

    float scale = 1 / sqrtf((float)dim);
    for (uint32_t i = 0; i < b.n; i++) {
        const float *q = query_in(&b, op->q, i);
        for (uint32_t c = 0; c < dim; c += LANES)
            store8(b.q + (size_t)i * dim + c, load8(q + c) * scale);
        b.visible[i] = visible_keys(op, &b.seq, (b.first + i) / group_size(op));
        b.peak[i] = -1e30F; /* finite, so that a block with no visible key gives weights of 0 */
        b.total[i] = 0;
    }
    memset(b.out, 0, sizeof(float) * b.n * b.width);

    /* Blocks of keys lie on a fixed grid, so that a query's sums do not depend on its neighbours.
     */
    uint32_t end = visible_keys(op, &b.seq, (b.first + b.n - 1) / group_size(op)).end;
    b.first_key = visible_keys(op, &b.seq, b.first / group_size(op)).begin;
    for (uint32_t key = b.first_key - b.first_key % KEYS; key < end; key += KEYS)
        attend_to(&b, key, MIN(end - key, (uint32_t)KEYS));

    for (uint32_t i = 0; i < b.n; i++) {
        float *y = query_in(&b, op->y, i);
        for (uint32_t c = 0; c < dim; c += LANES) {
            f32x8 mean = load8(b.out + (size_t)i * b.width + c) / b.total[i];
            store8(y + c, op->gate.data ? gate8(mean, load8(query_in(&b, op->gate, i) + c)) : mean);
        }
    }
}

void cpu_attention(struct device *d, const struct attention_op *op) {
    uint64_t pairs = 0;
    for (uint32_t s = 0; s < op->n_seqs; s++)
        pairs += (uint64_t)op->seqs[s].q_len * op->seqs[s].kv_len;
    team_run(cpu_team(d), attention_task, &(struct attending){d, op},
             op->n_seqs * op->heads.kv * blocks_per_head(op),
             2 * pairs * op->heads.q * op->heads.dim);
}
