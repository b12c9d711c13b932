/* sample_segments.cuh: a row of logits as segments, each of which one warp reads. The two kernels
 * here sum every segment up, all over the card, so that choosing a token reads only a few again.
 * Bound: the launches for a few rows, and memory or the noise's arithmetic for many. */
#pragma once

#include <cfloat>

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/sampling_math.h"

constexpr uint32_t SEGMENT_TOKENS = 32 * 8, SURVEY_WARPS = 8;

using Total = unsigned long long;

struct Segment {
    Ranked best; /* of the scores */
    bool has_nan;

    Ranked top;    /* with logprobs: of the logits that have not been listed yet */
    float exp_sum; /* of each logit less the largest */

    Ranked winner; /* where draws_ahead: of the scores after noise, with no cut; or 0 */
    uint32_t winner_key;
    Total weight;
};

/* Top-k leaves so few tokens that noise for all would be wasted. */
DEVICE bool draws_ahead(const sampling &s) {
    return s.temperature >= SAMPLING_MIN_TEMPERATURE && !s.top_k;
}

DEVICE bool is_adjusted(const sample_row &row) {
    return sampling_penalises(&row.sampling) || row.n_biases || row.mask;
}

/* A lane's eight values of a segment. Past the row's end they are minus infinity. */
struct Share {
    uint32_t first, n;
    Eight values;

    DEVICE Share(const float *row, uint32_t cols, uint32_t segment)
        : first(segment * SEGMENT_TOKENS + threadIdx.x % 32 * 8), n(cols - min(cols, first)),
          values(n ? load8(row + first) : Eight{}) {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            values.v[i] = i < n ? values.v[i] : -INFINITY;
    }

    /* Calls visit(value, token) for those inside the row. */
    template <class Visit>
    DEVICE void each(Visit visit) {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            if (i < n)
                visit(values.v[i], first + i);
    }

    /* The segment's best entry that ranks below `limit`; 0 if it has none. */
    DEVICE Ranked best_below(Ranked limit) {
        Ranked best = 0;
        each([&](float value, uint32_t token) {
            Ranked r = ranked(value, token);
            best = r < limit ? max(best, r) : best;
        });
        return warp_reduce(best, Max{});
    }
};

/* One row's scores, once they are surveyed. */
struct Scores {
    const float *values;
    uint32_t cols, n_segments;
    Segment *segments;
    Ranked best;
    float temperature;

    /* For the whole block at once. */
    DEVICE Scores(const sample_op &op, const sample_row &row, Segment *all, uint32_t index)
        : values(row_of<float>(is_adjusted(row) ? op.scratch : op.logits, index)),
          cols(op.logits.cols), n_segments(CEIL_DIV(cols, SEGMENT_TOKENS)),
          segments(all + size_t(index) * n_segments), best(0),
          temperature(row.sampling.temperature) {
        each_segment([&](const Segment &s) { best = max(best, s.best); });
        best = block_reduce(best, Max{});
    }

    DEVICE float depth(float value) const {
        return __fdividef(ranked_value(best) - value, temperature);
    }

    DEVICE uint32_t least_key(const Segment &s) const {
        return sampling_key(depth(ranked_value(s.best)));
    }

    template <class Visit>
    DEVICE void each_segment(Visit visit) const {
        for (uint32_t s = threadIdx.x; s < n_segments; s += blockDim.x)
            visit(segments[s]);
    }
};

/* Every lane looks at one bias in turn, and the warp hears of those in its segment. */
DEVICE void add_biases(const token_bias *biases, uint32_t n, uint32_t segment, Share &share) {
    for (uint32_t base = 0; base < n; base += 32) {
        const uint32_t at = base + threadIdx.x % 32;
        const token_bias own = at < n ? biases[at] : token_bias{-1, 0};
        uint32_t lanes = __ballot_sync(ALL_LANES, uint32_t(own.token) / SEGMENT_TOKENS == segment);
        for (; lanes; lanes &= lanes - 1) {
            uint32_t biased = __shfl_sync(ALL_LANES, own.token, __ffs(lanes) - 1);
            float bias = __shfl_sync(ALL_LANES, own.value, __ffs(lanes) - 1);
            share.each([&](float &value, uint32_t token) { value += token == biased ? bias : 0; });
        }
    }
}

DEVICE void adjust(const sample_op &op, const sample_row &row, uint32_t segment, Share &share) {
    add_biases(op.biases + row.first_bias, row.n_biases, segment, share);
    const uint32_t *counts = op.state.counts + size_t(row.slot) * op.state.vocab;
    if (sampling_penalises(&row.sampling))
        share.each([&](float &value, uint32_t token) {
            value = sampling_penalise(&row.sampling, value, counts[token]);
        });
    if (!row.mask || !share.n)
        return;
    uint32_t word = op.masks[(row.mask - 1) * mask_words(op.logits.cols) + share.first / 32];
    share.each(
        [&](float &value, uint32_t token) { value = word >> token % 32 & 1 ? value : -INFINITY; });
}

DEVICE void survey_logits(Share &share, Segment &out) {
    out.top = share.best_below(~0ULL);
    float peak = fmaxf(ranked_value(out.top), -FLT_MAX), sum = 0;
    share.each([&](float value, uint32_t) { sum += __expf(value - peak); });
    out.exp_sum = warp_reduce(sum, Sum{});
}

__global__ void __launch_bounds__(SURVEY_WARPS * 32)
    survey_kernel(const __grid_constant__ sample_op op, Segment *all) {
    release_next();
    const sample_row row = op.rows[blockIdx.y];
    await_inputs();
    const uint32_t cols = op.logits.cols, n = CEIL_DIV(cols, SEGMENT_TOKENS);
    const uint32_t segment = blockIdx.x * SURVEY_WARPS + threadIdx.x / 32;
    if (row.slot < 0 || segment >= n)
        return;
    Share share(row_of<float>(op.logits, blockIdx.y), cols, segment);
    Segment out{};
    if (row.sampling.logprobs)
        survey_logits(share, out);
    if (is_adjusted(row)) {
        adjust(op, row, segment, share);
        if (share.n)
            store8(row_of<float>(op.scratch, blockIdx.y) + share.first, share.values);
    }
    share.each([&](float value, uint32_t) { out.has_nan |= isnan(value); });
    out.has_nan = __any_sync(ALL_LANES, out.has_nan);
    out.best = share.best_below(~0ULL);
    if (threadIdx.x % 32 == 0)
        all[size_t(blockIdx.y) * n + segment] = out;
}

DEVICE void draw_in_segment(const Scores &scores, const sample_row &row, uint32_t segment) {
    Ranked own = 0;
    Total weight = 0;
    uint32_t own_key = UINT32_MAX;
    Share(scores.values, scores.cols, segment).each([&](float value, uint32_t token) {
        float depth = scores.depth(value);
        if (sampling_key(depth) == UINT32_MAX)
            return;
        Ranked noisy = ranked(sampling_noise(&row, token) - depth, token);
        own_key = noisy > own ? sampling_key(depth) : own_key;
        own = max(own, noisy);
        weight += sampling_weight(depth);
    });
    weight = warp_reduce(weight, Sum{});
    if (own != warp_reduce(own, Max{}) || !own)
        return;
    Segment &out = scores.segments[segment];
    out.winner = own;
    out.winner_key = own_key;
    out.weight = weight;
}

__global__ void __launch_bounds__(SURVEY_WARPS * 32)
    draw_ahead_kernel(const __grid_constant__ sample_op op, Segment *all) {
    release_next();
    const sample_row row = op.rows[blockIdx.y];
    await_inputs();
    if (row.slot < 0 || !draws_ahead(row.sampling))
        return;
    const Scores scores(op, row, all, blockIdx.y);
    for (uint32_t s = blockIdx.x * SURVEY_WARPS + threadIdx.x / 32; s < scores.n_segments;
         s += gridDim.x * SURVEY_WARPS)
        if (scores.least_key(scores.segments[s]) != UINT32_MAX)
            draw_in_segment(scores, row, s);
}
