#include "lib/base/macros.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/sampling_math.h"

void cpu_feed(struct device *d, const struct feed_op *op) {
    (void)d;
    for (const struct feed_seq *seq = op->seqs; seq < op->seqs + op->n_seqs; seq++) {
        int32_t *tokens = op->tokens + seq->start;
        if (seq->n && tokens[0] == TOKEN_LAST_SAMPLED)
            tokens[0] = op->state.last_token[seq->slot];
        if (!seq->count)
            continue;
        uint32_t *counts = op->state.counts + (size_t)seq->slot * op->state.vocab;
        if (seq->reset)
            memset(counts, 0, op->state.vocab * sizeof *counts);
        for (uint32_t i = 0; i < seq->n; i++)
            counts[tokens[i]] =
                i < seq->n_prompt ? counts[tokens[i]] | COUNT_IN_PROMPT : counts[tokens[i]] + 1;
    }
}

struct scores {
    const float *values;
    uint32_t n;
    float best, temperature;
};

static float depth_of(const struct scores *s, uint32_t token) {
    return (s->best - s->values[token]) / s->temperature;
}

/* The smallest key that keeps `count` tokens, or else the share top_p, of those up to `limit`. */
static uint32_t find_cut(const struct scores *s, uint32_t limit, uint32_t count, float top_p) {
    uint32_t low = 0;
    uint64_t target = 0;
    for (int digit = 0; digit < SAMPLING_DIGITS; digit++) {
        uint32_t shift = sampling_digit_shift(digit), bin = 0;
        uint64_t bins[SAMPLING_BINS] = {0}, total = 0;
        for (uint32_t t = 0; t < s->n; t++) {
            float depth = depth_of(s, t);
            uint32_t key = sampling_key(depth);
            if (key < low || key > limit)
                continue;
            uint32_t weight = count ? 1 : sampling_weight(depth);
            bins[(key - low) >> shift] += weight;
            total += weight;
        }
        target = digit ? target : sampling_target(total, count, top_p);
        for (; bin < SAMPLING_BINS - 1 && bins[bin] < target; bin++)
            target -= bins[bin];
        low += bin << shift;
        limit = MIN(limit, low + ((1U << shift) - 1));
    }
    return low;
}

static int32_t draw(const struct scores *s, const struct sample_row *row) {
    uint32_t limit = sampling_key(SAMPLING_MAX_DEPTH);
    if (row->sampling.top_k)
        limit = find_cut(s, limit, row->sampling.top_k, 1);
    if (row->sampling.top_p < 1)
        limit = find_cut(s, limit, 0, row->sampling.top_p);
    limit = MIN(limit, sampling_min_p_key(&row->sampling));

    uint32_t winner = 0;
    float highest = -INFINITY;
    for (uint32_t t = 0; t < s->n; t++) {
        float depth = depth_of(s, t);
        float value = sampling_key(depth) <= limit ? sampling_noise(row, t) - depth : -INFINITY;
        if (value > highest) {
            highest = value;
            winner = t;
        }
    }
    return (int32_t)winner;
}

static void write_logprobs(const float *logits, uint32_t n, uint32_t n_top, struct sampled *out) {
    float peak = -INFINITY;
    double total = 0;
    for (uint32_t t = 0; t < n; t++)
        peak = MAX(peak, logits[t]);
    for (uint32_t t = 0; t < n; t++)
        total += expf(logits[t] - peak);
    float log_total = (float)log(total);
    out->logprob = logits[out->token] - peak - log_total;

    for (uint32_t t = 0; t < n && n_top; t++) {
        uint32_t at = MIN(t, n_top);
        for (; at > 0 && logits[t] > logits[out->top_tokens[at - 1]]; at--)
            if (at < n_top)
                out->top_tokens[at] = out->top_tokens[at - 1];
        if (at < n_top)
            out->top_tokens[at] = (int32_t)t;
    }
    for (uint32_t i = 0; i < n_top; i++)
        out->top_logprobs[i] = logits[out->top_tokens[i]] - peak - log_total;
}

static void apply_mask(float *scores, uint32_t n, const uint32_t *mask) {
    for (uint32_t t = 0; t < n; t++)
        scores[t] = mask[t / 32] >> t % 32 & 1 ? scores[t] : -INFINITY;
}

static const float *adjusted_logits(const struct sample_op *op, uint32_t index) {
    const struct sample_row *row = &op->rows[index];
    const float *logits = tensor_row(op->logits, index);
    bool penalised = sampling_penalises(&row->sampling);
    if (!penalised && !row->n_biases && !row->mask)
        return logits;
    float *scores = memcpy(tensor_row(op->scratch, index), logits, op->logits.cols * sizeof(float));
    for (uint32_t i = row->first_bias; i < row->first_bias + row->n_biases; i++)
        scores[op->biases[i].token] += op->biases[i].value;
    const uint32_t *counts = op->state.counts + (size_t)row->slot * op->state.vocab;
    for (uint32_t t = 0; penalised && t < op->logits.cols; t++)
        scores[t] = sampling_penalise(&row->sampling, scores[t], counts[t]);
    if (row->mask)
        apply_mask(scores, op->logits.cols,
                   op->masks + (row->mask - 1) * mask_words(op->logits.cols));
    return scores;
}

static void sample_row(const void *context, uint32_t index) {
    const struct sample_op *op = context;
    const struct sample_row *row = &op->rows[index];
    if (row->slot < 0)
        return;
    struct scores s = {adjusted_logits(op, index), op->logits.cols, -INFINITY,
                       row->sampling.temperature};
    struct sampled *out = &op->out[index];
    bool has_nan = false;
    out->token = 0;
    for (uint32_t t = 0; t < s.n; t++) {
        has_nan |= isnan(s.values[t]) != 0;
        if (s.values[t] > s.best) {
            s.best = s.values[t];
            out->token = (int32_t)t;
        }
    }
    out->broken = has_nan || isinf(s.best);
    if (!out->broken && s.temperature >= SAMPLING_MIN_TEMPERATURE)
        out->token = draw(&s, row);
    if (!out->broken && row->sampling.logprobs)
        write_logprobs(tensor_row(op->logits, index), s.n, row->sampling.top_logprobs, out);
    op->state.last_token[row->slot] = out->token;
}

void cpu_sample(struct device *d, const struct sample_op *op) {
    team_run(cpu_team(d), sample_row, op, op->logits.rows,
             (uint64_t)op->logits.rows * op->logits.cols * 16);
}
