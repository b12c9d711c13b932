#include "worker/scheduler_state.h"

#include "lib/base/clock.h"
#include "lib/compute/sample_ops.h"

static uint32_t microseconds(uint64_t ns) {
    return (uint32_t)MIN(ns / NS_PER_US, UINT32_MAX);
}

static void send_output(struct sched *s, struct seq *seq, Pb__Output *output, const float *logits) {
    output->key = &seq->id.key;
    if (!seq->answered) {
        output->queue_us = microseconds(seq->started_at - seq->arrived_at);
        output->prefill_us = microseconds(seq->run_ns);
        output->cached_tokens = seq->n_reused;
        seq->answered = true;
    }
    s->sink.output(s->sink.context, &seq->id, output, logits);
    if (output->finish != PB__FINISH__FINISH_NONE)
        sched_forget(s, seq);
}

static void take_readout(struct sched *s, struct seq *seq, const float *logits) {
    Pb__Output output = PB__OUTPUT__INIT;
    output.finish = PB__FINISH__FINISH_READOUT;
    output.logits = (float *)logits;
    output.n_logits = seq->readout.n;
    send_output(s, seq, &output, NULL);
}

static void take_token(struct sched *s, struct seq *seq, const struct sampled *sampled,
                       const float *logits) {
    if (sampled->broken) {
        sched_give_up(s, seq, PB__FINISH__FINISH_NOT_FINITE,
                      "the model's logits are not finite, or every token is banned");
        return;
    }
    struct error err;
    if (seq->matcher && matcher_advance(seq->matcher, (uint32_t)sampled->token, &err) != ST_OK) {
        sched_give_up(s, seq, PB__FINISH__FINISH_INVALID, err.text);
        return;
    }
    Pb__Output output = PB__OUTPUT__INIT;
    output.has_token = true;
    output.index = seq->n_tokens - seq->n_prompt;
    output.token = (uint32_t)sampled->token;
    output.finish = seq_append(seq, sampled->token);
    if (seq->sampling.logprobs) {
        output.logprob = sampled->logprob;
        output.n_top_tokens = output.n_top_logprobs = seq->sampling.top_logprobs;
        output.top_tokens = (uint32_t *)sampled->top_tokens;
        output.top_logprobs = (float *)sampled->top_logprobs;
    }
    send_output(s, seq, &output, logits);
}

void sched_commit(struct sched *s, const struct step_result *result, uint64_t now) {
    struct flight done = s->flights[0];
    memmove(s->flights, s->flights + 1, (STEPS_IN_FLIGHT - 1) * sizeof done);
    s->flights[STEPS_IN_FLIGHT - 1] = done;
    if (--s->n_flights)
        s->flights[0].started_at = now;

    pace_record(&s->pace, done.n_tokens, now - done.started_at);
    s->totals.steps++;
    s->totals.done += done.n_tokens;
    s->totals.busy_us += (now - done.started_at) / NS_PER_US;
    s->totals.expert_blocks += result->expert_blocks;
    s->totals.experts_touched += result->experts_touched;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        struct seq *seq = s->seqs[rank];
        seq->run_ns += seq->flights & 1 ? now - done.started_at : 0;
        seq->flights >>= 1;
    }
    for (size_t i = 0; i < done.sampled.n; i++)
        if (done.sampled.items[i])
            take_token(s, done.sampled.items[i], &result->sampled[i],
                       result->logits ? result->logits + i * s->config.model.vocab_size : NULL);
    for (size_t i = 0; i < done.read_out.n; i++)
        if (done.read_out.items[i])
            take_readout(s, done.read_out.items[i], result->readouts + i * MAX_READOUT_ROWS);
}

bool sched_masks_due(const struct sched *s) {
    for (uint32_t i = 0; i < s->unmasked.n; i++)
        if (s->unmasked.items[i] && s->unmasked.items[i]->n_pending > 1)
            return false;
    return s->unmasked.n > 0;
}

void sched_write_masks(struct sched *s, uint32_t *masks) {
    size_t words = mask_words(s->config.model.vocab_size);
    for (uint32_t i = 0; i < s->unmasked.n; i++, masks += words) {
        struct seq *seq = s->unmasked.items[i];
        struct error err;
        if (!seq)
            memset(masks, 0xFF, words * sizeof *masks);
        else if (matcher_mask(seq->matcher, masks, &err) != ST_OK)
            sched_give_up(s, seq, PB__FINISH__FINISH_INVALID, err.text);
    }
    s->unmasked.n = 0;
}
