/* attention.cuh: what attention's files share. attention.cu chooses among their kernels.
 *
 * In all of them, heads that have the same KV head are taken together, token by token, and share
 * every key that is loaded. Tiles of keys start at multiples of
 * their size, whatever the chunk or window, and a tile that a query cannot see changes nothing in
 * its sums. A prompt's query therefore gets the same bits in any batch and any chunk. */
#pragma once

#include <type_traits>

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/visible.h"

/* Calls f(std::integral_constant<uint32_t, dim>), if there are kernels for that head size. */
template <class F>
bool with_head_dim(uint32_t dim, F f) {
    auto attempt = [&](auto size) { return dim == size && (f(size), true); };
    return attempt(std::integral_constant<uint32_t, 64>{}) ||
           attempt(std::integral_constant<uint32_t, 72>{}) ||
           attempt(std::integral_constant<uint32_t, 128>{}) ||
           attempt(std::integral_constant<uint32_t, 256>{});
}

/* Turns a product of a query and a key into a power of two. */
template <uint32_t DIM>
DEVICE float score_scale() {
    return 1.4426950409F * rsqrtf(float(DIM));
}

/* A running maximum's start. It is finite, so that a tile of masked keys weighs 0. */
constexpr float NO_PEAK = -1e30F;

DEVICE Eight gated(Eight y, const Eight &gate) {
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        y.v[i] *= sigmoid(gate.v[i]);
    return y;
}

void hopper_attention(device *d, const attention_op &op);
/* For a paged cache and one query a sequence. `fresh` is NULL, or the rope_store that is to come
 * first, whose rotated queries are then not written back. */
void decode_attention(device *d, const attention_op &op, const rope_store_op *fresh);
