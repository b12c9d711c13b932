/* A task takes one value head of one sequence through its tokens, as the definition reads. */
#include <math.h>

#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/simd.h"

enum { DIM = DELTANET_DIM, TAPS = DELTANET_TAPS };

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

INLINE float dot(const float *a, const float *b) {
    f32x8 even = splat(0), odd = splat(0);
    for (size_t c = 0; c < DIM; c += (size_t)2 * LANES) {
        even += load8(a + c) * load8(b + c);
        odd += load8(a + c + LANES) * load8(b + c + LANES);
    }
    return sum8(even + odd);
}

INLINE void set_length(float v[DIM], float length) {
    float scale = length / sqrtf(dot(v, v) + 1e-6F);
    for (size_t c = 0; c < DIM; c++)
        v[c] *= scale;
}

INLINE void step(const struct deltanet_op *op, const struct deltanet_seq *seq, uint32_t token,
                 size_t head, float *state) {
    const struct deltanet *net = &op->net;
    size_t key_head = head / (net->v_heads / net->k_heads);
    float q[DIM], k[DIM], v[DIM];
    convolve(op, seq, token, key_head, q);
    convolve(op, seq, token, net->k_heads + key_head, k);
    convolve(op, seq, token, (size_t)2 * net->k_heads + head, v);
    set_length(q, 1 / sqrtf(DIM));
    set_length(k, 1);

    const float *z = (const float *)tensor_row(op->x, seq->start + token) + deltanet_channels(net);
    const float *b = z + (size_t)net->v_heads * DIM;
    float beta = 1 / (1 + expf(-b[head]));
    float a = b[net->v_heads + head] + ((const float *)net->dt_bias.data)[head];
    float softplus = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
    float decay = expf(-expf(((const float *)net->a_log.data)[head]) * softplus);

    float *y = (float *)tensor_row(op->y, seq->start + token) + head * DIM;
    for (size_t r = 0; r < DIM; r++) {
        float *row = state + r * DIM, delta = beta * (v[r] - decay * dot(row, k));
        for (size_t c = 0; c < DIM; c += LANES)
            store8(row + c, load8(row + c) * decay + load8(k + c) * delta);
        y[r] = dot(row, q);
    }
    cpu_normalise(y, y, DIM, &net->norm);
    z += head * DIM;
    for (size_t c = 0; c < DIM; c += LANES)
        store8(y + c, load8(y + c) * gate8(load8(z + c), load8(z + c)));
}

VECTORISED static void deltanet_task(const void *context, uint32_t index) {
    const struct deltanet_op *op = context;
    const struct deltanet_seq *seq = &op->seqs[index / op->net.v_heads];
    size_t head = index % op->net.v_heads;
    float *state = op->states + ((size_t)seq->slot * op->net.v_heads + head) * DIM * DIM;
    if (seq->n && !seq->n_past)
        memset(state, 0, sizeof(float) * DIM * DIM);
    for (uint32_t token = 0; token < seq->n; token++)
        step(op, seq, token, head, state);
}

void cpu_deltanet(struct device *d, const struct deltanet_op *op) {
    uint32_t tasks = op->n_seqs * op->net.v_heads;
    team_run(cpu_team(d), deltanet_task, op, tasks, (uint64_t)tasks * op->max_len * 3 * DIM * DIM);
    for (const struct deltanet_seq *seq = op->seqs; seq < op->seqs + op->n_seqs; seq++)
        for (uint32_t token = seq->n - MIN(seq->n, TAPS - 1); token < seq->n; token++)
            memcpy(recent_row(op, seq, seq->n_past + token), tensor_row(op->x, seq->start + token),
                   deltanet_channels(&op->net) * sizeof(float));
}
