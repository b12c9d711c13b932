/* rng.h: seeded, repeatable randomness (SplitMix64), for C and CUDA alike. Not for secrets. */
#pragma once

#include <stdint.h>

#include "lib/base/macros.h"

/* The value at `index` of the stream `seed`, with no state. */
static inline HOST_AND_DEVICE uint64_t rng_at(uint64_t seed, uint64_t index) {
    uint64_t z = seed + (index + 1) * UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

/* Maps random bits to a float strictly between 0 and 1. */
static inline HOST_AND_DEVICE float rng_unit(uint64_t bits) {
    return ((float)(uint32_t)(bits >> 41) + 0.5F) / 8388608.0F;
}

/* The float at `index` of a uniform stream with this mean and standard deviation. */
static inline HOST_AND_DEVICE float rng_uniform(uint64_t seed, uint64_t index, float mean,
                                                float std) {
    return mean + (rng_unit(rng_at(seed, index)) - 0.5F) * (3.4641016F * std);
}

struct rng {
    uint64_t seed, index;
};

static inline uint64_t rng_next(struct rng *r) {
    return rng_at(r->seed, r->index++);
}

/* A value in [0, n); n > 0. */
static inline uint32_t rng_below(struct rng *r, uint32_t n) {
    return (uint32_t)((rng_next(r) >> 32) * n >> 32);
}
