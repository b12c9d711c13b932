#include "worker/sequence.h"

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

static void copy_generation(struct seq *seq, const Pb__Submit *submit,
                            const struct runner_info *model) {
    const Pb__Sampling *s = submit->sampling;
    uint64_t asked_len = (uint64_t)submit->prompt_len + submit->max_tokens;
    seq->max_len = (uint32_t)MIN(asked_len, model->max_model_len);
    seq->sampling = (struct sampling){.temperature = s->temperature,
                                      .top_k = s->top_k < model->vocab_size ? s->top_k : 0,
                                      .top_p = s->top_p,
                                      .min_p = s->min_p,
                                      .repetition_penalty = s->repetition_penalty,
                                      .presence_penalty = s->presence_penalty,
                                      .frequency_penalty = s->frequency_penalty,
                                      .seed = s->seed,
                                      .logprobs = submit->logprobs,
                                      .top_logprobs = submit->top_logprobs};
    seq->min_tokens = submit->min_tokens;
    seq->n_stop_tokens = (uint32_t)submit->n_stop_tokens;
    for (uint32_t i = 0; i < seq->n_stop_tokens; i++)
        seq->stop_tokens[i] = submit->stop_tokens[i];
    copy_biases(seq, s);
}

static void copy_readout(struct seq *seq, const Pb__Readout *from) {
    seq->max_len = seq->n_prompt + 1;
    seq->sampling = (struct sampling){.top_p = 1, .repetition_penalty = 1};
    seq->readout = (struct readout){xmemdup(from->rows, from->n_rows * sizeof *from->rows),
                                    (uint32_t)from->n_rows};
}

struct seq *seq_new(struct link *link, const Pb__Submit *submit, const struct runner_info *model,
                    const struct kv_ledger *kv, struct row_budget *budget) {
    struct seq *seq = xmalloc(sizeof *seq);
    *seq = (struct seq){
        .id = seq_identify(link, submit),
        .priority = submit->priority,
        .n_prompt = submit->prompt_len,
        .n_tokens = (uint32_t)submit->n_tokens,
        .grain = runner_grain(model),
    };
    if (submit->readout)
        copy_readout(seq, submit->readout);
    else
        copy_generation(seq, submit, model);
    seq->tokens = xmalloc(seq->max_len * sizeof *seq->tokens);
    memcpy(seq->tokens, submit->tokens, seq->n_tokens * sizeof *seq->tokens);
    if (submit->n_positions)
        seq->positions = xmemdup(submit->positions, seq->n_prompt * sizeof *seq->positions);
    for (size_t i = 0; i < submit->n_positions; i++)
        seq->next_position = MAX(seq->next_position, submit->positions[i] + 1);
    spans_init(&seq->spans, submit, budget);
    kv_holding_init(kv, &seq->kv, seq->max_len);
    seq->bytes = prefix_keys_init(&seq->keys, submit, seq->max_len, model) + sizeof *seq +
                 submit->grammar.len + seq->readout.n * sizeof *seq->readout.rows +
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
    matcher_free(seq->matcher);
    free(seq->readout.rows);
    free(seq->early_biases);
    free(seq->biases);
    free(seq->positions);
    free(seq->tokens);
    free(seq);
}

uint32_t seq_chunk(const struct seq *seq, uint32_t most) {
    if (seq->grain == 1)
        return most;
    if (seq->n_cached >= seq->n_prompt)
        return MIN(most, 1);
    uint32_t left = seq->n_prompt - seq->n_cached;
    return most >= left ? left : most / seq->grain * seq->grain;
}

uint32_t seq_runnable(const struct seq *seq) {
    if (seq->paused || seq->following || seq->resting)
        return 0;
    /* Without a slot, a pending token has to reach the host first. And one that was preempted
     * does not start over only to stall again. */
    if (!seq->kv.resident && (seq->n_pending || (seq->preemptions && seq->spans.awaited)))
        return 0;
    return seq_chunk(seq, spans_ready_until(&seq->spans, seq->n_cached, seq_length(seq)) -
                              seq->n_cached);
}

uint32_t seq_skipped(const struct seq *seq) {
    return seq->kv.fresh && sampling_penalises(&seq->sampling) ? seq->n_cached : 0;
}

struct step_seq seq_step(const struct seq *seq) {
    bool early = seq_length(seq) - seq->n_prompt < seq->min_tokens;
    bool ends = seq->n_cached + seq->n_planned == seq_length(seq);
    struct step_seq entry = {.slot = seq->kv.slot,
                             .n_past = seq->n_cached,
                             .n_new = seq->n_planned,
                             .n_prompt = seq->n_prompt,
                             .tokens = seq->n_pending ? NULL : seq->tokens + seq->n_cached,
                             .positions = seq->positions,
                             .next_position = seq->next_position,
                             .sample = ends && !seq->readout.n,
                             .masked = ends && seq->matcher,
                             .readout = ends ? seq->readout : (struct readout){0},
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
