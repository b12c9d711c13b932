/* A task takes one value head of one sequence through its tokens. The rows of its state do not
 * depend on each other, so eight at a time go through a run of tokens in the first-level cache. */
#include <math.h>

#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/simd.h"

enum { DIM = DELTANET_DIM, TAPS = DELTANET_TAPS, RUN = 16 };

size_t cpu_deltanet_scratch(const struct deltanet *net, uint32_t max_rows) {
    (void)net, (void)max_rows;
    return 0;
}

static float *recent_row(const struct deltanet_op *op, const struct deltanet_seq *seq,
                         uint32_t index) {
    return tensor_row(op->recent, (size_t)seq->slot * TAPS + index % TAPS);
}

/* One head's channels for the sequence's token-th new token. */
INLINE void convolve(const struct deltanet_op *op, const struct deltanet_seq *seq, uint32_t token,
                     size_t head, float out[DIM]) {
    const float *taps = (const float *)op->net.taps.data + head * DIM * TAPS;
    memset(out, 0, DIM * sizeof *out);
    for (uint32_t back = 0; back < TAPS && back <= seq->n_past + token; back++) {
        const float *x = back <= token ? tensor_row(op->x, seq->start + token - back)
                                       : recent_row(op, seq, seq->n_past + token - back);
        for (size_t c = 0; c < DIM; c++)
            out[c] += x[head * DIM + c] * taps[c * TAPS + TAPS - 1 - back];
    }
    for (size_t c = 0; c < DIM; c += LANES)
        store8(out + c, gate8(load8(out + c), load8(out + c)));
}

INLINE void set_length(float v[DIM], float length) {
    f32x8 squares = splat(0);
    for (size_t c = 0; c < DIM; c += LANES)
        squares += load8(v + c) * load8(v + c);
    float scale = length / sqrtf(sum8(squares) + 1e-6F);
    for (size_t c = 0; c < DIM; c++)
        v[c] *= scale;
}

struct token {
    _Alignas(32) float q[DIM], k[DIM], v[DIM];
    float beta, decay;
    const float *z;
    float *y;
};

INLINE void prepare(struct token *t, const struct deltanet_op *op, const struct deltanet_seq *seq,
                    uint32_t token, size_t head) {
    const struct deltanet *net = &op->net;
    size_t key_head = head / (net->v_heads / net->k_heads);
    convolve(op, seq, token, key_head, t->q);
    convolve(op, seq, token, net->k_heads + key_head, t->k);
    convolve(op, seq, token, (size_t)2 * net->k_heads + head, t->v);
    set_length(t->q, 1 / sqrtf(DIM));
    set_length(t->k, 1);

    const float *z = (const float *)tensor_row(op->x, seq->start + token) + deltanet_channels(net);
    const float *b = z + (size_t)net->v_heads * DIM;
    float a = b[net->v_heads + head] + ((const float *)net->dt_bias.data)[head];
    float softplus = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
    t->beta = 1 / (1 + expf(-b[head]));
    t->decay = expf(-expf(((const float *)net->a_log.data)[head]) * softplus);
    t->z = z + head * DIM;
    t->y = (float *)tensor_row(op->y, seq->start + token) + head * DIM;
}

/* Lane i is the sum of v[i]. */
INLINE f32x8 sum_each(f32x8 v[LANES]) {
    transpose8(v);
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

INLINE void advance_rows(float *state, size_t first, const struct token *t) {
    float *rows = state + first * DIM, decay = t->decay;
    f32x8 by_key[LANES] = {{0}}, by_query[LANES] = {{0}};
    for (size_t c = 0; c < DIM; c += LANES)
        for (size_t r = 0; r < LANES; r++)
            by_key[r] += load8(rows + r * DIM + c) * load8(t->k + c);
    f32x8 delta = (load8(t->v + first) - sum_each(by_key) * decay) * t->beta;
    for (size_t r = 0; r < LANES; r++)
        for (size_t c = 0; c < DIM; c += LANES) {
            f32x8 next = load8(rows + r * DIM + c) * decay + load8(t->k + c) * delta[r];
            store8(rows + r * DIM + c, next);
            by_query[r] += next * load8(t->q + c);
        }
    store8(t->y + first, sum_each(by_query));
}

INLINE void finish(const struct token *t, const struct norm *norm) {
    cpu_normalise(t->y, t->y, DIM, norm);
    for (size_t c = 0; c < DIM; c += LANES)
        store8(t->y + c, load8(t->y + c) * gate8(load8(t->z + c), load8(t->z + c)));
}

VECTORISED static void deltanet_task(const void *context, uint32_t index) {
    const struct deltanet_op *op = context;
    const struct deltanet_seq *seq = &op->seqs[index / op->net.v_heads];
    size_t head = index % op->net.v_heads;
    float *state = op->states + ((size_t)seq->slot * op->net.v_heads + head) * DIM * DIM;
    if (seq->n && !seq->n_past)
        memset(state, 0, sizeof(float) * DIM * DIM);
    for (uint32_t first = 0; first < seq->n; first += RUN) {
        struct token run[RUN];
        uint32_t n = MIN(seq->n - first, (uint32_t)RUN);
        for (uint32_t i = 0; i < n; i++)
            prepare(&run[i], op, seq, first + i, head);
        for (size_t row = 0; row < DIM; row += LANES)
            for (uint32_t i = 0; i < n; i++)
                advance_rows(state, row, &run[i]);
        for (uint32_t i = 0; i < n; i++)
            finish(&run[i], &op->net.norm);
    }
}

void cpu_deltanet(struct device *d, const struct deltanet_op *op) {
    uint32_t tasks = op->n_seqs * op->net.v_heads;
    team_run(cpu_team(d), deltanet_task, op, tasks, (uint64_t)tasks * op->max_len * 3 * DIM * DIM);
    for (const struct deltanet_seq *seq = op->seqs; seq < op->seqs + op->n_seqs; seq++)
        for (uint32_t token = seq->n - MIN(seq->n, TAPS - 1); token < seq->n; token++)
            memcpy(recent_row(op, seq, seq->n_past + token), tensor_row(op->x, seq->start + token),
                   deltanet_channels(&op->net) * sizeof(float));
}
