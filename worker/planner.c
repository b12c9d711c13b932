#include "worker/scheduler_state.h"

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "worker/kv_plan.h"
#include "worker/prefix_cache.h"

enum { SPANS_PER_MESSAGE = 256, MAX_GRACE_DOUBLINGS = 8 };

/* ---- Rows ---- */

/* Takes one span from whoever needs it last: paused sequences, then ranks up to the asker's own.
 * Without this, rows of sequences that cannot run could fill the budget for ever. */
static bool reclaim_span(struct sched *s, size_t asker) {
    const struct row_budget *budget = s->seqs[asker]->spans.budget;
    for (size_t rank = s->n_seqs; rank-- > 0;) {
        struct spans *spans = &s->seqs[rank]->spans;
        if (spans->budget == budget && s->seqs[rank]->paused && spans_drop_last(spans))
            return true;
    }
    for (size_t rank = s->n_seqs; rank-- > asker;)
        if (s->seqs[rank]->spans.budget == budget && spans_drop_last(&s->seqs[rank]->spans))
            return true;
    return false;
}

static void send_want(struct sched *s, struct seq *seq, Pb__WantRows *want) {
    if (want->n_spans)
        s->sink.want_rows(s->sink.context, &seq->id, want);
    want->n_spans = 0;
}

/* False if the budget ran out. */
static bool ask_for(struct sched *s, size_t rank, uint64_t now) {
    struct seq *seq = s->seqs[rank];
    struct spans *spans = &seq->spans;
    uint32_t indices[SPANS_PER_MESSAGE];
    Pb__WantRows want = PB__WANT_ROWS__INIT;
    want.key = &seq->id.key;
    want.spans = indices;

    uint32_t i = spans->next;
    while (i < spans->count && !spans->items[i].held && !spans_can_hold(spans, i) &&
           reclaim_span(s, rank))
        continue;
    for (; i < spans->count; i++) {
        if (spans->items[i].held)
            continue;
        if (!spans_can_hold(spans, i))
            break;
        if (!spans->awaited)
            seq->waiting_since = now;
        spans_hold(spans, i);
        indices[want.n_spans++] = i;
        if (want.n_spans == SPANS_PER_MESSAGE)
            send_want(s, seq, &want);
    }
    send_want(s, seq, &want);
    return i == spans->count;
}

void planner_ask_for_rows(struct sched *s, uint64_t now) {
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        s->seqs[rank]->spans.budget->spent = false;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        struct row_budget *budget = s->seqs[rank]->spans.budget;
        if (!s->seqs[rank]->paused && !budget->spent)
            budget->spent = !ask_for(s, rank, now);
    }
}

/* ---- Pages and tokens ---- */

struct plan {
    struct sched *s;
    uint64_t now;
    uint32_t tokens_left, skipped_left;
    size_t first_runnable;
    bool admitting;
    bool replan; /* a newcomer needs rows that have not been asked for */
};

/* Who wants room: a resident that grows, or a sequence that has no slot yet. */
struct claim {
    size_t rank;
    bool newcomer;
};

/* Until then a stalled resident keeps its place against newcomers. The time doubles with each
 * preemption, so that a sequence whose rows come slowly still gets through. */
static uint64_t grace_end(const struct seq *seq) {
    return seq->waiting_since + (NS_PER_S << MIN(seq->preemptions, MAX_GRACE_DOUBLINGS));
}

static bool is_stalled(const struct seq *seq) {
    return seq->kv.resident && !seq_runnable(seq);
}

static bool must_yield(const struct plan *p, size_t rank, struct claim claim) {
    const struct seq *seq = p->s->seqs[rank];
    if (!seq->kv.resident)
        return false;
    if (is_stalled(seq) && (!claim.newcomer || p->now >= grace_end(seq)))
        return true;
    return rank > claim.rank && (!claim.newcomer || claim.rank == p->first_runnable ||
                                 seq->priority > p->s->seqs[claim.rank]->priority);
}

/* Preempts a stalled sequence, or else the last in rank. False if nobody must yield. */
static bool preempt_one(struct plan *p, struct claim claim) {
    struct seq *victim = NULL;
    for (size_t rank = 0; rank < p->s->n_seqs; rank++) {
        struct seq *seq = p->s->seqs[rank];
        if (must_yield(p, rank, claim) && (!victim || is_stalled(seq) || !is_stalled(victim)))
            victim = seq;
    }
    if (!victim)
        return false;
    p->tokens_left += victim->n_planned;
    p->admitting = false;
    prefix_publish(&p->s->kv, victim);
    kv_move_out(&p->s->kv, &victim->kv);
    victim->n_planned = victim->spans.next = 0;
    victim->n_cached = prefix_length(&p->s->kv, victim); /* it needs no rows before that */
    victim->preemptions++;
    p->s->totals.preemptions++;
    return true;
}

/* The pages to finish its prefill and then a page's worth of tokens. Admitting by this keeps a
 * preempted sequence out until another has really left. */
static uint64_t demand(const struct sched *s, const struct seq *seq) {
    uint32_t length = seq_length(seq);
    return kv_plan_pages(&s->kv.layout, MIN(seq->max_len - 1, length + KV_PAGE_TOKENS),
                         MIN(s->config.model.max_batched_tokens, length - seq->n_cached));
}

static bool fits(const struct plan *p, struct claim claim, bool after_preempting) {
    const struct sched *s = p->s;
    uint64_t pages = demand(s, s->seqs[claim.rank]);
    uint32_t residents = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        if (s->seqs[rank]->kv.resident && !(after_preempting && must_yield(p, rank, claim))) {
            pages += demand(s, s->seqs[rank]);
            residents++;
        }
    }
    return residents == 0 || (residents < s->kv.slots.size && pages <= s->kv.pages.size);
}

/* Nobody overtakes a sequence that does not fit, or a large one would never run. */
static bool admit(struct plan *p, size_t rank) {
    struct claim claim = {.rank = rank, .newcomer = true};
    p->admitting = p->admitting && fits(p, claim, true);
    if (!p->admitting)
        return false;
    while (!fits(p, claim, false))
        preempt_one(p, claim);
    struct seq *seq = p->s->seqs[rank];
    seq->n_cached = prefix_move_in(&p->s->kv, seq);
    seq->spans.next = 0; /* the cache may hold less than it did, or more */
    spans_pass(&seq->spans, seq->n_cached);
    if (!seq->preemptions)
        seq->n_reused = MIN(seq->n_cached, seq->n_prompt);
    if (!seq_runnable(seq) && !seq->spans.awaited) {
        seq->waiting_since = p->now;
        p->replan = true;
    }
    return true;
}

/* Plans up to n tokens of a resident: fewer if those before it in rank hold the pages. */
static void give_tokens(struct plan *p, size_t rank, uint32_t n) {
    struct seq *seq = p->s->seqs[rank];
    struct kv_ledger *kv = &p->s->kv;
    uint32_t end = seq->n_cached + n;
    if (!n || seq_skipped(seq) > p->skipped_left)
        return;
    p->skipped_left -= seq_skipped(seq);
    while (kv_reach(kv, &seq->kv) < end && preempt_one(p, (struct claim){.rank = rank}))
        continue;
    end = (uint32_t)MIN(end, kv_reach(kv, &seq->kv));
    kv_grow(kv, &seq->kv, end);
    seq->n_planned = end - seq->n_cached;
    p->tokens_left -= seq->n_planned;
}

static bool is_decoding(const struct seq *seq) {
    return seq->kv.resident && seq_length(seq) - seq->n_cached == 1 && seq_runnable(seq);
}

/* Ranks [first, end), which have one priority: their decodes, and then their prompts. */
static void fill_from(struct plan *p, size_t first, size_t end, uint64_t *wake) {
    struct sched *s = p->s;
    /* Decodes leave a token for the first in rank, if that one is not among them. */
    uint32_t kept = first <= p->first_runnable && !is_decoding(s->seqs[p->first_runnable]);
    for (size_t rank = first; rank < end && p->tokens_left > kept; rank++)
        if (is_decoding(s->seqs[rank]))
            give_tokens(p, rank, 1);

    for (size_t rank = first; rank < end && p->tokens_left > 0; rank++) {
        const struct seq *seq = s->seqs[rank];
        uint32_t runnable = seq_runnable(seq);
        if (is_stalled(seq) && grace_end(seq) > p->now)
            *wake = MIN(*wake, grace_end(seq));
        if (runnable && !seq->n_planned && (seq->kv.resident || admit(p, rank)))
            give_tokens(p, rank, MIN(seq_runnable(seq), p->tokens_left));
    }
}

void planner_fill_step(struct sched *s, uint64_t now, uint64_t *wake) {
    struct plan p = {.s = s,
                     .now = now,
                     .tokens_left = s->config.model.max_batched_tokens,
                     .skipped_left = s->config.model.max_model_len,
                     .admitting = true};
    while (p.first_runnable < s->n_seqs && !seq_runnable(s->seqs[p.first_runnable]))
        p.first_runnable++;
    if (p.first_runnable == s->n_seqs)
        return;
    for (size_t first = 0, end = 0; first < s->n_seqs && p.tokens_left > 0; first = end) {
        while (end < s->n_seqs && s->seqs[end]->priority == s->seqs[first]->priority)
            end++;
        fill_from(&p, first, end, wake);
    }
    if (p.replan)
        *wake = now;
}
