/* sample: after the survey of sample_segments.cuh, one block a row chooses the token. Nothing is
 * sorted. Top-k finds its cut in histograms of the few segments that can reach it. Top-p draws
 * first and then weighs the tokens ahead of the winner, and draws again only if it lies outside.
 * Every sum is in fixed point or in a fixed order, so a token depends on nothing but its row.
 * Bound: the latency of the second-level cache, a few times over. */
#include "lib/compute/cuda/sample_segments.cuh"

namespace {

constexpr uint32_t THREADS = 1024;
static_assert(SAMPLING_BINS == 2 * THREADS, "a thread scans two bins");

/* Calls visit(depth, token) for the tokens with keys up to `limit` in the segments that are
 * wanted. Two segments are fetched at a time. */
template <class Wanted, class Visit>
DEVICE void each_token(const Scores &scores, uint32_t limit, Wanted wanted, Visit visit) {
    auto within = [&](float value, uint32_t token) {
        float depth = scores.depth(value);
        if (sampling_key(depth) <= limit)
            visit(depth, token);
    };
    for (uint32_t base = threadIdx.x / 32; base < scores.n_segments; base += THREADS) {
        const uint32_t own = base + threadIdx.x % 32 * 32;
        uint32_t lanes = __ballot_sync(
            ALL_LANES, own < scores.n_segments && scores.least_key(scores.segments[own]) <= limit &&
                           wanted(scores.segments[own]));
        auto next = [&] {
            uint32_t segment = lanes ? base + (__ffs(lanes) - 1) * 32 : scores.n_segments;
            lanes &= lanes - 1;
            return Share(scores.values, scores.cols, segment);
        };
        while (lanes) {
            Share first = next(), second = next();
            first.each(within);
            second.each(within);
        }
    }
}

template <class Visit>
DEVICE void each_token(const Scores &scores, uint32_t limit, Visit visit) {
    each_token(
        scores, limit, [](const Segment &) { return true; }, visit);
}

/* The sum of `value` over all earlier threads, and over all threads. */
DEVICE uint32_t sum_before(uint32_t value, uint32_t &all) {
    __shared__ uint32_t warps[32];
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    uint32_t upto = warp_running_sum(value);
    if (lane == 31)
        warps[warp] = upto;
    __syncthreads();
    all = warp_reduce(warps[lane], Sum{});
    return upto - value + warp_reduce(lane < warp ? warps[lane] : 0, Sum{});
}

/* Lowers `limit` to the k-th smallest of the keys that each_key(limit, visit) gives, if there are
 * so many. With fewer than all the digits, it stays a little above that key. */
template <class EachKey>
DEVICE uint32_t kth_key(uint32_t limit, uint32_t k, int digits, EachKey each_key) {
    __shared__ uint32_t bins[SAMPLING_BINS], found_bin, found_rest;
    const uint32_t bin = 2 * threadIdx.x;
    uint32_t low = 0;
    for (int digit = 0; digit < digits; digit++) {
        const uint32_t shift = sampling_digit_shift(digit);
        bins[bin] = bins[bin + 1] = 0;
        __syncthreads();
        each_key(limit, [&](uint32_t key) {
            if (key >= low && key <= limit)
                atomicAdd(&bins[(key - low) >> shift], 1);
        });
        __syncthreads();
        uint32_t first = bins[bin], both = first + bins[bin + 1];
        uint32_t all, before = sum_before(both, all);
        if (before < k && k <= before + both) {
            bool second = k > before + first;
            found_bin = bin + second;
            found_rest = k - before - (second ? first : 0);
        }
        __syncthreads();
        if (all < k)
            break;
        k = found_rest;
        low += found_bin << shift;
        limit = min(limit, low + ((1U << shift) - 1));
    }
    return limit;
}

/* The k best segments have k tokens at least as good as the worst of their best. */
DEVICE uint32_t top_k_cut(const Scores &scores, uint32_t limit, uint32_t k) {
    limit = kth_key(limit, k, 2, [&](uint32_t, auto count) {
        scores.each_segment([&](const Segment &s) { count(scores.least_key(s)); });
    });
    return kth_key(limit, k, SAMPLING_DIGITS, [&](uint32_t upto, auto count) {
        each_token(scores, upto, [&](float depth, uint32_t) { count(sampling_key(depth)); });
    });
}

DEVICE Total weight_up_to(const Scores &scores, uint32_t limit) {
    Total sum = 0;
    each_token(scores, limit, [&](float depth, uint32_t) { sum += sampling_weight(depth); });
    return block_reduce(sum, Sum{});
}

DEVICE Total whole_weight(const Scores &scores) {
    Total sum = 0;
    scores.each_segment([&](const Segment &s) { sum += s.weight; });
    return block_reduce(sum, Sum{});
}

/* A segment is read only if its own winner is cut, and beats all that are not. */
DEVICE uint32_t winner_up_to(const Scores &scores, const sample_row &row, uint32_t limit) {
    const bool ahead = draws_ahead(row.sampling);
    Ranked best = 0;
    if (ahead) {
        scores.each_segment(
            [&](const Segment &s) { best = s.winner_key <= limit ? max(best, s.winner) : best; });
        best = block_reduce(best, Max{});
    }
    const Ranked uncut = best;
    each_token(
        scores, limit, [&](const Segment &s) { return !ahead || s.winner > uncut; },
        [&](float depth, uint32_t token) {
            best = max(best, ranked(sampling_noise(&row, token) - depth, token));
        });
    return ranked_index(block_reduce(best, Max{}));
}

DEVICE uint32_t draw(const Scores &scores, const sample_row &row) {
    const sampling &s = row.sampling;
    uint32_t limit = sampling_key(SAMPLING_MAX_DEPTH);
    if (s.top_k)
        limit = top_k_cut(scores, limit, s.top_k);
    Total nucleus = 0;
    if (s.top_p < 1)
        nucleus = sampling_target(s.top_k ? weight_up_to(scores, limit) : whole_weight(scores), 0,
                                  s.top_p);
    limit = min(limit, sampling_min_p_key(&s));
    for (;;) {
        uint32_t token = winner_up_to(scores, row, limit);
        uint32_t key = min(limit, sampling_key(scores.depth(scores.values[token])));
        if (!nucleus || !key || weight_up_to(scores, key - 1) < nucleus)
            return token;
        limit = key - 1;
    }
}

DEVICE Ranked best_unlisted(const Scores &scores) {
    Ranked own = 0;
    scores.each_segment([&](const Segment &s) { own = max(own, s.top); });
    return block_reduce(own, Max{});
}

DEVICE void write_logprobs(const Scores &scores, const float *logits, uint32_t token,
                           uint32_t n_top, sampled &out) {
    Ranked best = best_unlisted(scores);
    float peak = ranked_value(best), sum = 0;
    scores.each_segment(
        [&](const Segment &s) { sum += s.exp_sum * __expf(ranked_value(s.top) - peak); });
    float log_total = logf(block_reduce(sum, Sum{}));
    if (threadIdx.x == 0)
        out.logprob = logits[token] - peak - log_total;
    for (uint32_t i = 0; i < n_top; i++) {
        if (threadIdx.x < 32) {
            const uint32_t segment = ranked_index(best) / SEGMENT_TOKENS;
            const Ranked next = Share(logits, scores.cols, segment).best_below(best);
            if (threadIdx.x == 0) {
                scores.segments[segment].top = next;
                out.top_tokens[i] = int32_t(ranked_index(best));
                out.top_logprobs[i] = ranked_value(best) - peak - log_total;
            }
        }
        __syncthreads();
        best = best_unlisted(scores);
    }
}

__global__ void __launch_bounds__(THREADS)
    choose_kernel(const __grid_constant__ sample_op op, Segment *all) {
    release_next();
    const sample_row row = op.rows[blockIdx.x];
    await_inputs();
    if (row.slot < 0)
        return;
    const Scores scores(op, row, all, blockIdx.x);
    bool has_nan = false;
    scores.each_segment([&](const Segment &s) { has_nan |= s.has_nan; });
    const bool broken = __syncthreads_or(has_nan) || isinf(ranked_value(scores.best));

    uint32_t token = broken ? 0 : ranked_index(scores.best);
    if (!broken && row.sampling.temperature >= SAMPLING_MIN_TEMPERATURE)
        token = draw(scores, row);
    sampled &out = op.out[blockIdx.x];
    if (!broken && row.sampling.logprobs)
        write_logprobs(scores, row_of<float>(op.logits, blockIdx.x), token,
                       row.sampling.top_logprobs, out);
    if (threadIdx.x == 0) {
        out.token = op.state.last_token[row.slot] = int32_t(token);
        out.broken = broken;
    }
}

void sample_rows(device *d, const sample_op &op) {
    const uint32_t rows = op.logits.rows, threads = SURVEY_WARPS * 32;
    const uint32_t blocks = CEIL_DIV(op.logits.cols, SEGMENT_TOKENS * SURVEY_WARPS);
    /* Each of these reads all of its row's segments first, so there are no more than fill the card.
     */
    const uint32_t drawers = MIN(blocks, CEIL_DIV(16 * cuda(d)->multiprocessors, rows));
    Segment *all = static_cast<Segment *>(cuda(d)->workspace);
    launch(d, {"sampling's survey", {blocks, rows}, threads, 0, EARLY}, survey_kernel, op, all);
    launch(d, {"sampling's noise", {drawers, rows}, threads, 0, EARLY}, draw_ahead_kernel, op, all);
    launch(d, {"sampling's choice", rows, THREADS, 0, EARLY}, choose_kernel, op, all);
}

} // namespace

void cuda_sample(device *d, const sample_op *op) {
    const size_t row_bytes = CEIL_DIV(op->logits.cols, SEGMENT_TOKENS) * sizeof(Segment);
    const uint32_t most = uint32_t(MIN(WORKSPACE_BYTES / row_bytes, size_t(UINT16_MAX)));
    for (uint32_t first = 0; first < op->logits.rows; first += most) {
        sample_op part = *op;
        part.out += first;
        part.rows += first;
        part.logits = tensor_rows(op->logits, first, MIN(most, op->logits.rows - first));
        part.scratch = tensor_rows(op->scratch, first, part.logits.rows);
        sample_rows(d, part);
    }
}
