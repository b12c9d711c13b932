#include "worker/sequence.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/compute/sampling_math.h"

struct seq_id seq_identify(struct link *link, const Pb__Submit *submit) {
    struct seq_id id = {.link = link, .key = PB__KEY__INIT};
    id.key.request = submit->key->request;
    id.key.attempt = submit->key->attempt;
    snprintf(id.trace_id, sizeof id.trace_id, "%s", submit->trace_id);
    return id;
}

static enum status check_range(const char *field, double value, double min, double max,
                               struct error *err) {
    if (value >= min && value <= max)
        return ST_OK;
    return error_set(err, ST_INVALID, "%s is %.10g and must be from %.10g to %.10g", field, value,
                     min, max);
}

static enum status check_ids(const char *field, const uint32_t *ids, size_t n, uint32_t vocab_size,
                             struct error *err) {
    for (size_t i = 0; i < n; i++)
        if (ids[i] >= vocab_size)
            return error_set(err, ST_INVALID, "%s[%zu] is %u, outside the vocabulary of %u", field,
                             i, ids[i], vocab_size);
    return ST_OK;
}

static enum status check_biases(const Pb__Sampling *s, uint32_t vocab_size, struct error *err) {
    TRY(check_range("the number of bias_tokens", (double)s->n_bias_tokens, 0, MAX_LOGIT_BIASES,
                    err));
    if (s->n_bias_values != s->n_bias_tokens)
        return error_set(err, ST_INVALID, "%zu bias_tokens have %zu bias_values", s->n_bias_tokens,
                         s->n_bias_values);
    for (size_t i = 0; i < s->n_bias_tokens; i++) {
        TRY(check_range("one of bias_values", s->bias_values[i], -FLT_MAX, FLT_MAX, err));
        for (size_t j = 0; j < i; j++)
            if (s->bias_tokens[j] == s->bias_tokens[i])
                return error_set(err, ST_INVALID, "bias_tokens has %u twice", s->bias_tokens[i]);
    }
    return check_ids("bias_tokens", s->bias_tokens, s->n_bias_tokens, vocab_size, err);
}

static enum status check_sampling(const Pb__Sampling *s, uint32_t vocab_size, struct error *err) {
    TRY(check_range("temperature", s->temperature, 0, FLT_MAX, err));
    TRY(check_range("top_p", s->top_p, FLT_TRUE_MIN, 1, err));
    TRY(check_range("min_p", s->min_p, 0, 1, err));
    TRY(check_range("repetition_penalty", s->repetition_penalty, FLT_TRUE_MIN, FLT_MAX, err));
    TRY(check_range("presence_penalty", s->presence_penalty, -2, 2, err));
    TRY(check_range("frequency_penalty", s->frequency_penalty, -2, 2, err));
    return check_biases(s, vocab_size, err);
}

static enum status check_positions(const Pb__Submit *submit, uint32_t limit, struct error *err) {
    if (submit->n_positions && submit->n_positions != (size_t)POSITION_PLANES * submit->prompt_len)
        return error_set(err, ST_INVALID, "%zu positions are not three for each of %u tokens",
                         submit->n_positions, submit->prompt_len);
    for (size_t i = 0; i < submit->n_positions; i++)
        TRY(check_range("one of positions", submit->positions[i], 0, limit - 1, err));
    return ST_OK;
}

enum status seq_check(const Pb__Submit *submit, const struct runner_info *model,
                      struct error *err) {
    double n_tokens = (double)submit->n_tokens;
    TRY(check_range("the number of tokens", n_tokens, 1, model->max_model_len - 1, err));
    TRY(check_range("prompt_len", submit->prompt_len, 1, n_tokens, err));
    TRY(check_range("max_tokens", submit->max_tokens, n_tokens - submit->prompt_len + 1, UINT32_MAX,
                    err));
    TRY(check_range("top_logprobs", submit->top_logprobs, 0,
                    submit->logprobs ? MIN(MAX_TOP_LOGPROBS, model->vocab_size) : 0, err));
    TRY(check_range("the number of stop_tokens", (double)submit->n_stop_tokens, 0, MAX_STOP_TOKENS,
                    err));
    TRY(check_ids("tokens", submit->tokens, submit->n_tokens, model->vocab_size, err));
    TRY(check_ids("stop_tokens", submit->stop_tokens, submit->n_stop_tokens, model->vocab_size,
                  err));
    TRY(check_range("the length of cache_salt", (double)submit->cache_salt.len, 0, MAX_SALT_BYTES,
                    err));
    for (size_t i = 0; i < submit->n_marks; i++)
        TRY(check_range("one of marks", submit->marks[i], i ? submit->marks[i - 1] + 1 : 1,
                        submit->prompt_len, err));
    TRY(check_positions(submit, model->max_positions, err));
    TRY(check_sampling(submit->sampling, model->vocab_size, err));
    return spans_check(submit, err);
}

static void copy_biases(struct seq *seq, const Pb__Sampling *from) {
    seq->n_early_biases = seq->n_biases = (uint32_t)from->n_bias_tokens;
    seq->biases = xcalloc(seq->n_biases, sizeof *seq->biases);
    seq->early_biases = xcalloc(seq->n_biases + seq->n_stop_tokens, sizeof *seq->biases);
    for (uint32_t i = 0; i < seq->n_biases; i++)
        seq->early_biases[i] = seq->biases[i] =
            (struct token_bias){(int32_t)from->bias_tokens[i], from->bias_values[i]};
    for (uint32_t i = 0; i < seq->n_stop_tokens; i++) {
        struct token_bias ban = {(int32_t)seq->stop_tokens[i], -INFINITY};
        uint32_t at = 0;
        while (at < seq->n_early_biases && seq->early_biases[at].token != ban.token)
            at++;
        seq->early_biases[at] = ban;
        seq->n_early_biases = MAX(seq->n_early_biases, at + 1);
    }
}

struct seq *seq_new(struct link *link, const Pb__Submit *submit, const struct runner_info *model,
                    const struct kv_ledger *kv, struct row_budget *budget) {
    const Pb__Sampling *s = submit->sampling;
    uint64_t asked_len = (uint64_t)submit->prompt_len + submit->max_tokens;
    struct seq *seq = xmalloc(sizeof *seq);
    *seq = (struct seq){
        .id = seq_identify(link, submit),
        .priority = submit->priority,
        .n_prompt = submit->prompt_len,
        .n_tokens = (uint32_t)submit->n_tokens,
        .max_len = (uint32_t)MIN(asked_len, model->max_model_len),
        .sampling = {.temperature = s->temperature,
                     .top_k = s->top_k < model->vocab_size ? s->top_k : 0,
                     .top_p = s->top_p,
                     .min_p = s->min_p,
                     .repetition_penalty = s->repetition_penalty,
                     .presence_penalty = s->presence_penalty,
                     .frequency_penalty = s->frequency_penalty,
                     .seed = s->seed,
                     .logprobs = submit->logprobs,
                     .top_logprobs = submit->top_logprobs},
        .min_tokens = submit->min_tokens,
        .n_stop_tokens = (uint32_t)submit->n_stop_tokens,
    };
    seq->tokens = xmalloc(seq->max_len * sizeof *seq->tokens);
    memcpy(seq->tokens, submit->tokens, seq->n_tokens * sizeof *seq->tokens);
    for (uint32_t i = 0; i < seq->n_stop_tokens; i++)
        seq->stop_tokens[i] = submit->stop_tokens[i];
    if (submit->n_positions)
        seq->positions = xmemdup(submit->positions, seq->n_prompt * sizeof *seq->positions);
    for (size_t i = 0; i < submit->n_positions; i++)
        seq->next_position = MAX(seq->next_position, submit->positions[i] + 1);
    copy_biases(seq, s);
    spans_init(&seq->spans, submit, budget);
    kv_holding_init(kv, &seq->kv, seq->max_len);
    seq->bytes = prefix_keys_init(&seq->keys, submit, seq->max_len, model->caching) + sizeof *seq +
                 seq->max_len * sizeof *seq->tokens +
                 submit->n_positions * sizeof *submit->positions +
                 (seq->n_biases + seq->n_early_biases) * sizeof *seq->biases +
                 seq->spans.count * sizeof *seq->spans.items +
                 sizeof(uint32_t) * kv->layout.n_groups * CEIL_DIV(seq->max_len, KV_PAGE_TOKENS);
    return seq;
}

void seq_free(struct seq *seq, struct kv_ledger *kv) {
    kv_holding_fini(kv, &seq->kv);
    prefix_keys_fini(&seq->keys);
    spans_fini(&seq->spans);
    free(seq->early_biases);
    free(seq->biases);
    free(seq->positions);
    free(seq->tokens);
    free(seq);
}

uint32_t seq_runnable(const struct seq *seq) {
    if (seq->paused)
        return 0;
    /* Without a slot, a pending token has to reach the host first. And one that was preempted
     * does not start over only to stall again. */
    if (!seq->kv.resident && (seq->n_pending || (seq->preemptions && seq->spans.awaited)))
        return 0;
    return spans_ready_until(&seq->spans, seq->n_cached, seq_length(seq)) - seq->n_cached;
}

uint32_t seq_skipped(const struct seq *seq) {
    return seq->kv.fresh && sampling_penalises(&seq->sampling) ? seq->n_cached : 0;
}

struct step_seq seq_step(const struct seq *seq) {
    bool early = seq_length(seq) - seq->n_prompt < seq->min_tokens;
    struct step_seq entry = {.slot = seq->kv.slot,
                             .n_past = seq->n_cached,
                             .n_new = seq->n_planned,
                             .n_prompt = seq->n_prompt,
                             .tokens = seq->n_pending ? NULL : seq->tokens + seq->n_cached,
                             .positions = seq->positions,
                             .next_position = seq->next_position,
                             .sample = seq->n_cached + seq->n_planned == seq_length(seq),
                             .sampling = &seq->sampling,
                             .skipped = seq_skipped(seq) ? seq->tokens : NULL,
                             .biases = early ? seq->early_biases : seq->biases,
                             .n_biases = early ? seq->n_early_biases : seq->n_biases};
    for (uint32_t g = 0; g < KV_MAX_GROUPS; g++)
        entry.pages[g] = seq->kv.lists[g];
    return entry;
}

Pb__Finish seq_append(struct seq *seq, int32_t token) {
    seq->tokens[seq->n_tokens++] = token;
    seq->n_pending--;
    for (uint32_t i = 0; i < seq->n_stop_tokens; i++)
        if (seq->stop_tokens[i] == (uint32_t)token)
            return PB__FINISH__FINISH_STOP;
    return seq->n_tokens == seq->max_len ? PB__FINISH__FINISH_LENGTH : PB__FINISH__FINISH_NONE;
}
