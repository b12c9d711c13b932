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

/* What happens to eight values of any head of one row. Past the pairs, nothing does. */
struct Rotor {
    float2 turns[8];
    uint32_t partners[8];

    DEVICE Rotor(const struct rope &rope, const float2 *of_pairs, uint32_t at) {
#pragma unroll
        for (uint32_t i = 0, own = at; i < 8; i++, own++) {
            const bool adjacent = rope.style == ROPE_PAIRS, turned = own < 2 * rope.pairs;
            const bool second = adjacent ? i % 2 : own >= rope.pairs;
            const uint32_t pair = adjacent ? own / 2 : second ? own - rope.pairs : own;
            const float2 turn = turned ? of_pairs[pair] : float2{1, 0};
            turns[i] = {turn.x, second ? turn.y : -turn.y};
            partners[i] = !turned ? own : adjacent ? own ^ 1 : second ? pair : pair + rope.pairs;
        }
    }

    /* value(i) is the head's i-th value before any rotation. */
    template <class Value>
    DEVICE void rotate(Eight &x, Value value) const {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            x.v[i] = fmaf(x.v[i], turns[i].x, value(partners[i]) * turns[i].y);
    }
};
