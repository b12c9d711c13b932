#include "worker/scheduler_state.h"

#include "lib/base/clock.h"
#include "worker/prefix_cache.h"

/* A chunk waits for its next rows this many times what running it apart would waste. */
enum { HOLD_OVERHEADS = 3 };
/* What planning and launching a step may take. */
#define LAUNCH_LEAD_NS (500 * NS_PER_US)

static uint64_t deadline(const struct sched *s, const struct seq *seq) {
    return seq->paused || seq->spans.awaited ? seq->waiting_since + s->config.stall_ns
                                             : SCHED_NEVER;
}

/* A follower is let go when its prefix is there, or is not on its way. */
static void follow(struct sched *s, struct seq *seq) {
    const struct seq *leader = seq->leader;
    if (leader && !leader->paused && leader->n_cached < leader->keys.offered)
        return;
    seq->leader = NULL;
    seq->following = false;
    seq->n_cached = prefix_length(&s->kv, seq);
    seq->spans.next = 0;
}

/* Ends what has waited too long, and frees the rows that the last step took. */
static void tidy(struct sched *s, uint64_t now) {
    for (size_t rank = s->n_seqs; rank-- > 0;) {
        struct seq *seq = s->seqs[rank];
        if (now >= deadline(s, seq))
            sched_give_up(s, seq, PB__FINISH__FINISH_FAILED,
                          seq->paused ? "the client read nothing within --stall-timeout"
                                      : "no embeddings came within --stall-timeout");
    }
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        struct seq *seq = s->seqs[rank];
        if (seq->following)
            follow(s, seq);
        spans_pass(&seq->spans, seq->n_cached);
    }
}

/* A step that is not full is planned as late as it can be, so that more gets into it. */
static uint64_t launch_time(const struct sched *s) {
    uint32_t tokens = 0, budget = planner_budget(s);
    uint64_t waiting_since = SCHED_NEVER;
    bool all_await_rows = true;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        uint32_t runnable = seq_runnable(seq);
        if (!runnable)
            continue;
        tokens += runnable;
        if (tokens >= budget)
            return 0;
        all_await_rows = all_await_rows && seq->spans.awaited;
        waiting_since = MIN(waiting_since, seq->waiting_since);
    }
    if (tokens == 0)
        return SCHED_NEVER;
    uint64_t time = all_await_rows ? waiting_since + HOLD_OVERHEADS * pace_overhead(&s->pace) : 0;
    time = MAX(time, s->gather_until);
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
    if (entry->masked)
        s->unmasked.items[s->unmasked.n++] = seq;
    if (entry->sample || entry->readout.n) {
        struct seq_list *list = entry->sample ? &flight->sampled : &flight->read_out;
        list->items[list->n++] = seq;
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
    *flight = (struct flight){.sampled.items = flight->sampled.items,
                              .read_out.items = flight->read_out.items,
                              .started_at = now};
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
    mask_debts_pay(s);
    s->gather_until = 0;
    return &s->step;
}

const struct step *sched_plan(struct sched *s, uint64_t now, uint64_t *wake) {
    tidy(s, now);
    mask_debts_review(s, now);
    planner_ask_for_rows(s, now);
    uint64_t due = s->n_flights < STEPS_IN_FLIGHT && !s->unmasked.n ? launch_time(s) : SCHED_NEVER;
    *wake = now < due ? due : SCHED_NEVER;
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        *wake = MIN(*wake, deadline(s, s->seqs[rank]));
    if (now < due)
        return NULL;
    planner_fill_step(s, now, wake);
    return build_step(s, now);
}
