#include "worker/scheduler_state.h"

#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "worker/prefix_cache.h"

/* A chunk waits for its next rows this many times what running it apart would waste. */
enum { HOLD_OVERHEADS = 3 };
/* What planning and launching a step may take. */
#define LAUNCH_LEAD_NS (500 * NS_PER_US)

struct sched *sched_new(const struct sched_config *config, const struct sched_sink *sink) {
    const struct runner_info *model = &config->model;
    struct sched *s = xmalloc(sizeof *s);
    *s = (struct sched){
        .config = *config,
        .sink = *sink,
        .totals = PB__LOAD__INIT,
        .seqs = xcalloc((size_t)model->max_seqs + config->max_queued, sizeof(struct seq *)),
        .stepping = xcalloc(model->max_seqs, sizeof(struct seq *)),
        .step_seqs = xcalloc(model->max_seqs, sizeof *s->step_seqs),
        .step_rows = xcalloc(model->max_batched_tokens, sizeof *s->step_rows),
    };
    kv_ledger_init(&s->kv, model);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        s->flights[i].sampled = xcalloc(model->max_seqs, sizeof(struct seq *));
    return s;
}

void sched_free(struct sched *s) {
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        seq_free(s->seqs[rank], &s->kv);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        free((void *)s->flights[i].sampled);
    kv_ledger_fini(&s->kv);
    free(s->step_rows);
    free(s->step_seqs);
    free((void *)s->stepping);
    free((void *)s->seqs);
    free(s);
}

/* ---- Coming and going ---- */

static struct seq *find(const struct sched *s, const struct link *link, const Pb__Key *key) {
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq_id *id = &s->seqs[rank]->id;
        if (id->link == link && id->key.request == key->request && id->key.attempt == key->attempt)
            return s->seqs[rank];
    }
    return NULL;
}

/* Its pages are free at once: whatever step takes them next runs after those in flight. */
static void forget(struct sched *s, struct seq *seq) {
    for (uint32_t f = 0; f < s->n_flights && seq->n_pending; f++)
        for (uint32_t i = 0; i < s->flights[f].n_sampled; i++)
            if (s->flights[f].sampled[i] == seq)
                s->flights[f].sampled[i] = NULL;
    size_t kept = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        if (s->seqs[rank] != seq)
            s->seqs[kept++] = s->seqs[rank];
    s->n_seqs = kept;
    prefix_publish(&s->kv, seq);
    seq_free(seq, &s->kv);
}

static void send_ending(struct sched *s, struct seq_id *id, Pb__Finish finish, const char *reason) {
    Pb__Output output = PB__OUTPUT__INIT;
    output.key = &id->key;
    output.finish = finish;
    output.reason = (char *)reason;
    s->sink.output(s->sink.context, id, &output, NULL);
}

static void give_up(struct sched *s, struct seq *seq, Pb__Finish finish, const char *reason) {
    send_ending(s, &seq->id, finish, reason);
    forget(s, seq);
}

static struct row_budget *budget_of(const struct sched *s, const struct link *link) {
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        if (s->seqs[rank]->id.link == link)
            return s->seqs[rank]->spans.budget;
    struct row_budget *budget = xcalloc(1, sizeof *budget);
    budget->limit = s->config.row_bytes / (s->config.model.hidden * sizeof(float));
    return budget;
}

static bool gives_way(const struct seq *seq, const struct seq *newcomer) {
    return !seq->kv.resident && !seq->n_pending && seq->priority > newcomer->priority;
}

/* The limit that keeps a newcomer out of the queue, or NULL. */
static const char *queue_limit(const struct sched *s, const struct seq *newcomer,
                               bool after_refusing) {
    uint64_t count = 0, bytes = newcomer->bytes;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        if (!seq->kv.resident && !(after_refusing && gives_way(seq, newcomer))) {
            count++;
            bytes += seq->bytes;
        }
    }
    if (count >= s->config.max_queued)
        return "--max-queued-seqs are waiting";
    return count && bytes > s->config.max_queued_bytes ? "--max-queued-bytes are waiting" : NULL;
}

/* Later priorities give up their places, so that a queue full of them keeps nobody out. */
static void enqueue(struct sched *s, struct seq *seq) {
    const char *limit = queue_limit(s, seq, true);
    if (limit) {
        send_ending(s, &seq->id, PB__FINISH__FINISH_REFUSED, limit);
        seq_free(seq, &s->kv);
        return;
    }
    for (size_t rank = s->n_seqs; (limit = queue_limit(s, seq, false));) {
        while (!gives_way(s->seqs[--rank], seq))
            continue;
        give_up(s, s->seqs[rank], PB__FINISH__FINISH_REFUSED, limit);
    }
    size_t rank = s->n_seqs++;
    for (; rank > 0 && s->seqs[rank - 1]->priority > seq->priority; rank--)
        s->seqs[rank] = s->seqs[rank - 1];
    s->seqs[rank] = seq;
}

void sched_submit(struct sched *s, struct link *link, const Pb__Submit *submit, uint64_t now) {
    if (find(s, link, submit->key))
        return;
    struct error err;
    struct seq_id id = seq_identify(link, submit);
    if (seq_check(submit, &s->config.model, &err) != ST_OK) {
        send_ending(s, &id, PB__FINISH__FINISH_INVALID, err.text);
    } else if (s->draining) {
        send_ending(s, &id, PB__FINISH__FINISH_REFUSED, "the worker is draining");
    } else {
        struct seq *seq = seq_new(link, submit, &s->config.model, &s->kv, budget_of(s, link));
        seq->n_cached = prefix_length(&s->kv, seq); /* so that it asks for no rows before that */
        seq->arrived_at = seq->waiting_since = now;
        enqueue(s, seq);
    }
}

void sched_rows(struct sched *s, struct link *link, Pb__Rows *rows, uint64_t now) {
    struct seq *seq = find(s, link, rows->key);
    struct error err;
    if (!seq)
        return;
    seq->waiting_since = now;
    if (spans_receive(&seq->spans, rows, s->config.model.hidden, &err) != ST_OK)
        give_up(s, seq, PB__FINISH__FINISH_INVALID, err.text);
}

void sched_pause(struct sched *s, struct link *link, const Pb__Pause *pause, uint64_t now) {
    struct seq *seq = find(s, link, pause->key);
    if (!seq || seq->paused == (bool)pause->paused)
        return;
    seq->paused = pause->paused;
    seq->waiting_since = now;
}

void sched_cancel(struct sched *s, struct link *link, const Pb__Key *key) {
    struct seq *seq = find(s, link, key);
    if (seq)
        forget(s, seq);
}

void sched_cancel_link(struct sched *s, const struct link *link) {
    for (size_t rank = s->n_seqs; rank-- > 0;)
        if (s->seqs[rank]->id.link == link)
            forget(s, s->seqs[rank]);
}

void sched_drain(struct sched *s, bool draining) {
    s->draining = draining;
}

/* ---- Launching ---- */

static uint64_t deadline(const struct sched *s, const struct seq *seq) {
    return seq->paused || seq->spans.awaited ? seq->waiting_since + s->config.stall_ns
                                             : SCHED_NEVER;
}

/* Frees the rows that the last step took, and ends what has waited too long. */
static void tidy(struct sched *s, uint64_t now) {
    for (size_t rank = s->n_seqs; rank-- > 0;) {
        struct seq *seq = s->seqs[rank];
        spans_pass(&seq->spans, seq->n_cached);
        if (now >= deadline(s, seq))
            give_up(s, seq, PB__FINISH__FINISH_FAILED,
                    seq->paused ? "the client read nothing within --stall-timeout"
                                : "no embeddings came within --stall-timeout");
    }
}

/* A step that is not full is planned as late as it can be, so that more gets into it. */
static uint64_t launch_time(const struct sched *s) {
    uint32_t tokens = 0;
    uint64_t waiting_since = SCHED_NEVER;
    bool all_await_rows = true;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        uint32_t runnable = seq_runnable(seq);
        if (!runnable)
            continue;
        tokens += runnable;
        if (tokens >= s->config.model.max_batched_tokens)
            return 0;
        all_await_rows = all_await_rows && seq->spans.awaited;
        waiting_since = MIN(waiting_since, seq->waiting_since);
    }
    if (tokens == 0)
        return SCHED_NEVER;
    uint64_t time = all_await_rows ? waiting_since + HOLD_OVERHEADS * pace_overhead(&s->pace) : 0;
    if (s->n_flights) {
        const struct flight *flight = &s->flights[0];
        uint64_t surely_busy = pace_expect(&s->pace, flight->n_tokens) / 8 * 7;
        if (surely_busy > LAUNCH_LEAD_NS)
            time = MAX(time, flight->started_at + surely_busy - LAUNCH_LEAD_NS);
    }
    return time;
}

static void add_to_step(struct sched *s, struct flight *flight, struct seq *seq, uint64_t now) {
    s->stepping[s->step.n_seqs] = seq;
    struct step_seq *entry = &s->step_seqs[s->step.n_seqs++];
    *entry = seq_step(seq);
    prefix_add_copies(&s->kv, seq, entry);
    seq->n_cached += entry->n_new;
    seq->n_planned = 0;
    s->step.n_rows += spans_list_rows(&seq->spans, entry->n_past, seq->n_cached, flight->n_tokens,
                                      s->step_rows + s->step.n_rows);
    flight->n_tokens += entry->n_new;
    if (!seq->started_at)
        seq->started_at = now;
    seq->flights |= 1U << s->n_flights;
    if (entry->sample) {
        flight->sampled[flight->n_sampled++] = seq;
        seq->n_pending++;
    }
}

/* Only the next plan can hand out what is given back here. */
static void give_back_pages(struct sched *s, struct seq *seq) {
    prefix_publish(&s->kv, seq);
    if (seq_length(seq) == seq->max_len)
        kv_move_out(&s->kv, &seq->kv);
    else
        kv_slide(&s->kv, &seq->kv, seq->n_cached);
}

static const struct step *build_step(struct sched *s, uint64_t now) {
    struct flight *flight = &s->flights[s->n_flights];
    *flight = (struct flight){.sampled = flight->sampled, .started_at = now};
    s->step = (struct step){.seqs = s->step_seqs, .rows = s->step_rows};
    prefix_begin_step(&s->kv);
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        if (s->seqs[rank]->n_planned == 1)
            add_to_step(s, flight, s->seqs[rank], now);
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        if (s->seqs[rank]->n_planned)
            add_to_step(s, flight, s->seqs[rank], now);
    prefix_end_step(&s->kv, &s->step);
    for (uint32_t i = 0; i < s->step.n_seqs; i++)
        give_back_pages(s, s->stepping[i]);
    if (s->step.n_seqs == 0)
        return NULL;
    s->n_flights++;
    return &s->step;
}

const struct step *sched_plan(struct sched *s, uint64_t now, uint64_t *wake) {
    tidy(s, now);
    planner_ask_for_rows(s, now);
    uint64_t due = s->n_flights < STEPS_IN_FLIGHT ? launch_time(s) : SCHED_NEVER;
    *wake = now < due ? due : SCHED_NEVER;
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        *wake = MIN(*wake, deadline(s, s->seqs[rank]));
    if (now < due)
        return NULL;
    planner_fill_step(s, now, wake);
    return build_step(s, now);
}

/* ---- Results ---- */

static uint32_t microseconds(uint64_t ns) {
    return (uint32_t)MIN(ns / NS_PER_US, UINT32_MAX);
}

static void take_token(struct sched *s, struct seq *seq, const struct sampled *sampled,
                       const float *logits) {
    if (sampled->broken) {
        give_up(s, seq, PB__FINISH__FINISH_NOT_FINITE,
                "the model's logits are not finite, or every token is banned");
        return;
    }
    Pb__Output output = PB__OUTPUT__INIT;
    output.key = &seq->id.key;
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
    if (!seq->answered) {
        output.queue_us = microseconds(seq->started_at - seq->arrived_at);
        output.prefill_us = microseconds(seq->run_ns);
        output.cached_tokens = seq->n_reused;
        seq->answered = true;
    }
    s->sink.output(s->sink.context, &seq->id, &output, logits);
    if (output.finish != PB__FINISH__FINISH_NONE)
        forget(s, seq);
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
    for (size_t i = 0; i < done.n_sampled; i++)
        if (done.sampled[i])
            take_token(s, done.sampled[i], &result->sampled[i],
                       result->logits ? result->logits + i * s->config.model.vocab_size : NULL);
}

uint32_t sched_in_flight(const struct sched *s) {
    return s->n_flights;
}

Pb__Load sched_load(const struct sched *s) {
    Pb__Load load = s->totals;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        load.running += seq->kv.resident || seq->n_pending;
        uint32_t left = seq_length(seq) - seq->n_cached;
        load.backlog += left > 1 ? left : 0; /* one is a decode */
    }
    load.waiting = (uint32_t)s->n_seqs - load.running;
    load.kv_pages_used = s->kv.pages.size - s->kv.pages.n_free;
    return load;
}
