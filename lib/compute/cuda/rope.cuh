/* rope.cuh: the rotation of a head, for rope_store and for the decoding that includes it. */
#pragma once

#include "lib/compute/cuda/primitives.cuh"

constexpr uint32_t MAX_ROTATED_PAIRS = 128;

/* The cosine and sine by which a row's pair turns. It reads only uploaded tables. */
DEVICE float2 turn_of(const rope_store_op &op, uint32_t row, uint32_t pair) {
    const rotation r = op.rope.rotations[pair];
    float2 turn;
    sincosf(float(op.positions[row].plane[r.plane]) * r.frequency, &turn.y, &turn.x);
    return turn;
}

/* Rotates a head's values from `at` on. value(i) is its i-th value before any rotation. */
template <class Value>
DEVICE void rotate(Eight &x, uint32_t at, const struct rope &rope, const float2 *turns,
                   Value value) {
    if (at >= 2 * rope.pairs)
        return;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        const uint32_t own = min(at + i, 2 * rope.pairs - 1);
        const bool adjacent = rope.style == ROPE_PAIRS;
        const bool second = adjacent ? i % 2 : own >= rope.pairs;
        const uint32_t pair = adjacent ? own / 2 : second ? own - rope.pairs : own;
        const float2 turn = turns[pair];
        const float other = value(adjacent ? own ^ 1 : second ? pair : pair + rope.pairs);
        if (own == at + i)
            x.v[i] = fmaf(x.v[i], turn.x, other * (second ? turn.y : -turn.y));
    }
}
