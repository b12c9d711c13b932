/* deltanet.cuh: what DeltaNet's decode step and its chunked prefill share. A head's channels lie
 * in 16 neighbouring lanes, eight to a lane. */
#pragma once

#include "lib/compute/cuda/primitives.cuh"

constexpr uint32_t DIM = DELTANET_DIM, TAPS = DELTANET_TAPS, HEAD_LANES = DIM / 8;

constexpr uint32_t CHUNK = 32, OCTETS = CHUNK / 8;

/* Of one token: what is left of the state before its chunk, and of the token at the chunk's end. */
struct Decays {
    float before, after;
};

/* What prefill works out for all chunks at once. Each has a row for every token. */
struct Prepared {
    tensor qkv;
    tensor solve, mix; /* for each value head, the token's row of its chunk's two matrices */
    Decays *decays;    /* for each value head */
};

/* Takes the states through the chunks in order, and leaves outputs in y that are not yet
 * normalised. */
void deltanet_scan(device *d, const deltanet_op &op, const Prepared &s);
/* deltanet_op for sequences of any length. */
void deltanet_chunked(device *d, const deltanet_op &op);

DEVICE bf16 *recent_row(const deltanet_op &op, const deltanet_seq &seq, uint32_t index) {
    return row_of<bf16>(op.recent, seq.slot * TAPS + index % TAPS);
}

DEVICE float *state_of(const deltanet_op &op, const deltanet_seq &seq, uint32_t head) {
    return op.states + (size_t(seq.slot) * op.net.v_heads + head) * DIM * DIM;
}

/* Slides along a sequence's new tokens, over eight channels. Whole warps must call `next`. */
struct Convolution {
    const deltanet_op &op;
    const deltanet_seq seq;
    const uint32_t channel;
    float4 taps[8];
    Eight older[TAPS - 1];

    DEVICE Eight input(int32_t token) const {
        if (token >= 0)
            return load8(row_of<bf16>(op.x, seq.start + token) + channel);
        int32_t index = int32_t(seq.n_past) + token;
        return index >= 0 ? load8(recent_row(op, seq, index) + channel) : Eight{};
    }

    DEVICE Convolution(const deltanet_op &op_, const deltanet_seq &seq_, uint32_t channel_,
                       uint32_t first)
        : op(op_), seq(seq_), channel(channel_) {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            taps[i] = __ldg(static_cast<const float4 *>(op.net.taps.data) + channel + i);
#pragma unroll
        for (int32_t i = 0; i < int32_t(TAPS) - 1; i++)
            older[i] = input(int32_t(first) + i + 1 - int32_t(TAPS));
    }

    /* Takes the next token's input, and returns its query, key or value. */
    DEVICE Eight next(const Eight &x) {
        Eight y;
        float squares = 0;
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            float sum = fmaf(
                older[0].v[i], taps[i].x,
                fmaf(older[1].v[i], taps[i].y, fmaf(older[2].v[i], taps[i].z, x.v[i] * taps[i].w)));
            y.v[i] = sum * sigmoid(sum);
            squares = fmaf(y.v[i], y.v[i], squares);
        }
        older[0] = older[1];
        older[1] = older[2];
        older[2] = x;
        float unit = rsqrtf(warp_reduce<HEAD_LANES>(squares, Sum{}) + 1e-6F);
        const uint32_t keys = op.net.k_heads * DIM;
        float scale = channel < keys ? unit * rsqrtf(float(DIM)) : channel < 2 * keys ? unit : 1;
#pragma unroll
        for (float &value : y.v)
            value *= scale;
        return y;
    }
};

struct Gates {
    float log_decay, beta;
};

DEVICE Gates gates_of(const deltanet_op &op, uint32_t row, uint32_t head) {
    const bf16 *b = row_of<bf16>(op.x, row) + deltanet_channels(&op.net) + op.net.v_heads * DIM;
    float a = float(b[op.net.v_heads + head]) + row_of<float>(op.net.dt_bias, 0)[head];
    float softplus = fmaxf(a, 0) + log1pf(__expf(-fabsf(a)));
    return {-__expf(row_of<float>(op.net.a_log, 0)[head]) * softplus, sigmoid(float(b[head]))};
}

/* The norm's gain times silu(z), for eight columns of y. */
DEVICE Eight output_gains(const deltanet_op &op, uint32_t row, uint32_t column) {
    const Eight z = load8(row_of<bf16>(op.x, row) + deltanet_channels(&op.net) + column);
    Eight gains = load8(row_of<float>(op.net.norm.gain, 0) + column % DIM);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        gains.v[i] = swiglu(z.v[i], gains.v[i]);
    return gains;
}

/* Normalises eight of a head's outputs. Whole warps must call it. */
DEVICE Eight finish_output(const deltanet_op &op, Eight o, const Eight &gains) {
    float squares = 0;
#pragma unroll
    for (float value : o.v)
        squares += value * value;
    float scale = rsqrtf(warp_reduce<HEAD_LANES>(squares, Sum{}) / float(DIM) + op.net.norm.eps);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        o.v[i] *= scale * gains.v[i];
    return o;
}
