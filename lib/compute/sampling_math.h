/* sampling_math.h: the arithmetic of sampling.h, shared so that both backends cut and draw alike.
 */
#pragma once

#include <math.h>

#include "lib/base/rng.h"
#include "lib/compute/ops.h"

/* A token's depth is (best score - its score) / temperature. Past this depth it has no weight that
 * a float could hold beside the best, and no noise can lift it to the top. */
#define SAMPLING_MAX_DEPTH 31.0F
/* A colder row is greedy: dividing by less could overflow. */
#define SAMPLING_MIN_TEMPERATURE 1e-6F

static inline HOST_AND_DEVICE bool sampling_penalises(const struct sampling *s) {
    return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

static inline HOST_AND_DEVICE float sampling_penalise(const struct sampling *s, float score,
                                                      uint32_t count) {
    if (!count)
        return score;
    uint32_t generated = count & ~COUNT_IN_PROMPT;
    score = score > 0 ? score / s->repetition_penalty : score * s->repetition_penalty;
    return generated ? score - s->frequency_penalty * (float)generated - s->presence_penalty
                     : score;
}

/* Depths and weights in fixed point: integer sums do not depend on their order. */
static inline HOST_AND_DEVICE uint32_t sampling_key(float depth) {
    return depth <= SAMPLING_MAX_DEPTH ? (uint32_t)(depth * 134217728.0F) : UINT32_MAX;
}

static inline HOST_AND_DEVICE uint32_t sampling_weight(float depth) {
    return (uint32_t)(expf(-depth) * 2147483648.0F);
}

/* The deepest key that min-p keeps. */
static inline HOST_AND_DEVICE uint32_t sampling_min_p_key(const struct sampling *s) {
    return sampling_key(s->min_p > 0 ? fminf(fabsf(logf(s->min_p)), SAMPLING_MAX_DEPTH)
                                     : SAMPLING_MAX_DEPTH);
}

static inline HOST_AND_DEVICE float sampling_noise(const struct sample_row *row, uint32_t token) {
    uint64_t stream = rng_at(row->sampling.seed, row->index);
    return -logf(-logf(rng_unit(rng_at(stream, token))));
}

/* Cuts are found by histograms of the key's digits, from the top: 11, 11 and 10 bits. */
enum { SAMPLING_BINS = 2048, SAMPLING_DIGITS = 3 };

static inline HOST_AND_DEVICE uint32_t sampling_digit_shift(int digit) {
    return digit == 0 ? 21 : digit == 1 ? 10 : 0;
}

/* How much of `total` a cut must keep: `count` tokens, or without one the share `top_p`. */
static inline HOST_AND_DEVICE uint64_t sampling_target(uint64_t total, uint32_t count,
                                                       float top_p) {
    uint64_t target = count ? count : (uint64_t)ceil((double)total * top_p);
    return target < 1 ? 1 : target > total ? total : target;
}
