/* sample: one block a row. Nothing is sorted: top-k and top-p each find their cut in three passes
 * of histograms, and the token is the largest score after noise. Every sum is in fixed point or in
 * a fixed order, so a row's token depends on nothing but the row.
 * Bound: one multiprocessor reading the row from the second-level cache, once when greedy. */
#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/sampling_math.h"

namespace {

constexpr uint32_t THREADS = 1024;
static_assert(SAMPLING_BINS == 2 * THREADS, "a thread scans two bins");

using Total = unsigned long long;

__global__ void __launch_bounds__(THREADS) feed_kernel(const feed_op op) {
    const feed_seq seq = op.seqs[blockIdx.x];
    int32_t *tokens = op.tokens + seq.start;
    if (threadIdx.x == 0 && seq.n && tokens[0] == TOKEN_LAST_SAMPLED)
        tokens[0] = op.state.last_token[seq.slot];
    if (!seq.count)
        return;
    uint32_t *counts = op.state.counts + size_t(seq.slot) * op.state.vocab;
    for (uint32_t t = threadIdx.x; seq.reset && t < op.state.vocab; t += THREADS)
        counts[t] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < seq.n; i += THREADS) {
        if (i < seq.n_prompt)
            atomicOr(&counts[tokens[i]], COUNT_IN_PROMPT);
        else
            atomicAdd(&counts[tokens[i]], 1);
    }
}

struct Row {
    const float *values; /* readable up to a multiple of 4 */
    uint32_t n;

    /* Calls visit(value, token) for this thread's share. */
    template <class Visit>
    DEVICE void each(Visit visit) const {
        constexpr uint32_t AHEAD = 4, STRIDE = THREADS * 4;
        for (uint32_t base = threadIdx.x * 4; base < n; base += AHEAD * STRIDE) {
            float4 v[AHEAD];
#pragma unroll
            for (uint32_t a = 0; a < AHEAD; a++)
                v[a] = base + a * STRIDE < n
                           ? *reinterpret_cast<const float4 *>(values + base + a * STRIDE)
                           : float4{};
#pragma unroll
            for (uint32_t a = 0; a < AHEAD; a++) {
                const float four[4] = {v[a].x, v[a].y, v[a].z, v[a].w};
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    if (base + a * STRIDE + i < n)
                        visit(four[i], base + a * STRIDE + i);
            }
        }
    }

    /* This thread's best entry that ranks below `limit`; 0 if it has none. */
    DEVICE Ranked own_best_below(Ranked limit) const {
        Ranked best = 0;
        each([&](float value, uint32_t token) {
            Ranked r = ranked(value, token);
            best = r < limit ? max(best, r) : best;
        });
        return best;
    }
};

struct Depths {
    Row row;
    float best, temperature;

    template <class Visit>
    DEVICE void each(Visit visit) const {
        row.each([&](float value, uint32_t token) {
            visit(__fdividef(best - value, temperature), token);
        });
    }
};

/* The sum of `value` over all earlier threads, and over all threads. */
DEVICE Total sum_before(Total value, Total &all) {
    __shared__ Total warps[32];
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Total upto = warp_running_sum(value);
    if (lane == 31)
        warps[warp] = upto;
    __syncthreads();
    all = warp_reduce(warps[lane], Sum{});
    return upto - value + warp_reduce(lane < warp ? warps[lane] : 0, Sum{});
}

/* The smallest key that keeps `count` tokens, or else the share top_p, of those up to `limit`. */
__device__ uint32_t find_cut(const Depths &depths, uint32_t limit, uint32_t count, float top_p) {
    /* Two words a bin, since 64-bit atomics on shared memory are loops. */
    __shared__ uint32_t lows[SAMPLING_BINS], highs[SAMPLING_BINS], found_bin;
    __shared__ Total found_rest;
    const uint32_t bin = 2 * threadIdx.x;
    uint32_t low = 0;
    Total target = 0;
    for (int digit = 0; digit < SAMPLING_DIGITS; digit++) {
        const uint32_t shift = sampling_digit_shift(digit);
        lows[bin] = lows[bin + 1] = highs[bin] = highs[bin + 1] = 0;
        __syncthreads();
        depths.each([&](float depth, uint32_t) {
            uint32_t key = sampling_key(depth);
            if (key < low || key > limit)
                return;
            uint32_t at = (key - low) >> shift, weight = count ? 1 : sampling_weight(depth);
            if (atomicAdd(&lows[at], weight) > ~weight)
                atomicAdd(&highs[at], 1);
        });
        __syncthreads();
        Total first = Total(highs[bin]) << 32 | lows[bin];
        Total both = first + (Total(highs[bin + 1]) << 32 | lows[bin + 1]);
        Total all, before = sum_before(both, all);
        target = digit ? target : sampling_target(all, count, top_p);
        if (before < target && target <= before + both) {
            bool second = target > before + first;
            found_bin = bin + second;
            found_rest = target - before - (second ? first : 0);
        }
        __syncthreads();
        target = found_rest;
        low += found_bin << shift;
        limit = min(limit, low + ((1U << shift) - 1));
    }
    return low;
}

DEVICE uint32_t draw(const Depths &depths, const sample_row &row) {
    uint32_t limit = sampling_key(SAMPLING_MAX_DEPTH);
    if (row.sampling.top_k)
        limit = find_cut(depths, limit, row.sampling.top_k, 1);
    if (row.sampling.top_p < 1)
        limit = find_cut(depths, limit, 0, row.sampling.top_p);
    limit = min(limit, sampling_min_p_key(&row.sampling));
    Ranked winner = ranked(-INFINITY, 0);
    depths.each([&](float depth, uint32_t token) {
        if (sampling_key(depth) <= limit)
            winner = max(winner, ranked(sampling_noise(&row, token) - depth, token));
    });
    return ranked_index(block_reduce(winner, Max{}));
}

DEVICE void write_logprobs(const Row &logits, uint32_t token, uint32_t n_top, sampled &out) {
    Ranked own = logits.own_best_below(~0ULL), best = block_reduce(own, Max{});
    float peak = ranked_value(best), sum = 0;
    logits.each([&](float value, uint32_t) { sum += __expf(value - peak); });
    float log_total = logf(block_reduce(sum, Sum{}));
    if (threadIdx.x == 0)
        out.logprob = logits.values[token] - peak - log_total;
    for (uint32_t i = 0; i < n_top; i++) {
        if (own == best) { /* only the thread whose entry was taken has to look again */
            out.top_tokens[i] = int32_t(ranked_index(best));
            out.top_logprobs[i] = ranked_value(best) - peak - log_total;
            own = logits.own_best_below(best);
        }
        best = block_reduce(own, Max{});
    }
}

DEVICE Row adjust(const sample_op &op, const sample_row &row, const Row &logits) {
    bool penalised = sampling_penalises(&row.sampling);
    if (!penalised && !row.n_biases)
        return logits;
    float *scores = row_of<float>(op.scratch, blockIdx.x);
    const uint32_t *counts = op.state.counts + size_t(row.slot) * op.state.vocab;
    auto count = [&](uint32_t token) { return penalised ? __ldg(counts + token) : 0; };
    logits.each([&](float value, uint32_t token) {
        scores[token] = sampling_penalise(&row.sampling, value, count(token));
    });
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < row.n_biases; i += THREADS) {
        token_bias bias = op.biases[row.first_bias + i];
        scores[bias.token] = sampling_penalise(
            &row.sampling, logits.values[bias.token] + bias.value, count(bias.token));
    }
    __syncthreads();
    return {scores, logits.n};
}

__global__ void __launch_bounds__(THREADS) sample_kernel(const sample_op op) {
    const sample_row row = op.rows[blockIdx.x];
    if (row.slot < 0)
        return;
    const Row logits{row_of<float>(op.logits, blockIdx.x), op.logits.cols};
    const Row scores = adjust(op, row, logits);

    float own = -INFINITY;
    uint32_t own_token = 0;
    bool has_nan = false;
    scores.each([&](float value, uint32_t token) {
        has_nan |= isnan(value);
        own_token = value > own ? token : own_token;
        own = fmaxf(own, value);
    });
    Ranked best = block_reduce(ranked(own, own_token), Max{});
    bool broken = __syncthreads_or(has_nan) || isinf(ranked_value(best));

    uint32_t token = ranked_index(best);
    if (!broken && row.sampling.temperature >= SAMPLING_MIN_TEMPERATURE)
        token = draw({scores, ranked_value(best), row.sampling.temperature}, row);
    sampled &out = op.out[blockIdx.x];
    if (!broken && row.sampling.logprobs)
        write_logprobs(logits, token, row.sampling.top_logprobs, out);
    if (threadIdx.x == 0) {
        out.token = op.state.last_token[row.slot] = int32_t(token);
        out.broken = broken;
    }
}

} // namespace

void cuda_feed(device *d, const feed_op *op) {
    launch(d, {"feed", op->n_seqs, THREADS}, feed_kernel, *op);
}

void cuda_sample(device *d, const sample_op *op) {
    launch(d, {"sample", op->logits.rows, THREADS}, sample_kernel, *op);
}
