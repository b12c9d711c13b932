#include "worker/scheduler_state.h"

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "worker/kv_plan.h"
#include "worker/prefix_cache.h"

enum { MAX_GRACE_DOUBLINGS = 8 };

/* Where prompts and decodes go apart, a pass of few prompt tokens costs every decoding sequence a
 * step. So it waits its turn: a step for every few of them, up to a limit. */
enum { FEW_PROMPT_TOKENS = 1024, DECODES_A_TURN = 4, MAX_TURNS = 8 };

enum pass_kind { PASS_MIXED, PASS_PROMPTS, PASS_DECODES };

struct plan {
    struct sched *s;
    uint64_t now;
    enum pass_kind kind;
    uint32_t tokens_left, skipped_left;
    size_t first_runnable;
    bool admitting;
    bool full;   /* the next prompt's shortest chunk does not fit */
    bool replan; /* a newcomer needs rows that have not been asked for, or a pass of decodes */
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
    uint32_t end = seq->n_cached + seq_chunk(seq, n);
    if (end == seq->n_cached || seq_skipped(seq) > p->skipped_left)
        return;
    p->skipped_left -= seq_skipped(seq);
    while (kv_reach(kv, &seq->kv) < end && preempt_one(p, (struct claim){.rank = rank}))
        continue;
    end = (uint32_t)MIN(end, kv_reach(kv, &seq->kv));
    seq->n_planned = seq_chunk(seq, end - seq->n_cached);
    kv_grow(kv, &seq->kv, seq->n_cached + seq->n_planned);
    p->tokens_left -= seq->n_planned;
}

/* In a mixed pass, the last token of a prompt is as good as a generated one. */
static bool is_decoding(const struct seq *seq, enum pass_kind kind) {
    bool single =
        kind == PASS_MIXED ? seq_length(seq) - seq->n_cached == 1 : seq->n_cached >= seq->n_prompt;
    return seq->kv.resident && single && seq_runnable(seq);
}

uint32_t planner_budget(const struct sched *s) {
    const struct runner_info *model = &s->config.model;
    for (size_t rank = 0; model->stream_tokens && rank < s->n_seqs; rank++)
        if (is_decoding(s->seqs[rank], PASS_DECODES))
            return MIN(model->stream_tokens, model->max_batched_tokens);
    return model->max_batched_tokens;
}

static void plan_prompt(struct plan *p, size_t rank) {
    const struct seq *seq = p->s->seqs[rank];
    if (!seq_runnable(seq) || seq->n_planned ||
        (p->kind == PASS_PROMPTS && is_decoding(seq, p->kind)))
        return;
    p->full = !seq_chunk(seq, p->tokens_left);
    if (p->full || !(seq->kv.resident || admit(p, rank)))
        return;
    if (p->kind == PASS_MIXED || seq->n_cached < seq->n_prompt)
        give_tokens(p, rank, MIN(seq_runnable(seq), p->tokens_left));
    else
        p->replan = true;
}

/* Ranks [first, end), which have one priority: their decodes, and then their prompts. */
static void fill_from(struct plan *p, size_t first, size_t end, uint64_t *wake) {
    struct sched *s = p->s;
    /* Decodes leave a token for the first in rank, if that one is not among them. */
    uint32_t kept = p->kind == PASS_MIXED && first <= p->first_runnable &&
                    !is_decoding(s->seqs[p->first_runnable], p->kind);
    for (size_t rank = first; p->kind != PASS_PROMPTS && rank < end && p->tokens_left > kept;
         rank++)
        if (is_decoding(s->seqs[rank], p->kind))
            give_tokens(p, rank, 1);

    for (size_t rank = first;
         p->kind != PASS_DECODES && rank < end && p->tokens_left > 0 && !p->full; rank++) {
        const struct seq *seq = s->seqs[rank];
        if (is_stalled(seq) && grace_end(seq) > p->now)
            *wake = MIN(*wake, grace_end(seq));
        plan_prompt(p, rank);
    }
}

/* Returns whether it has planned any token. */
static bool fill(struct sched *s, enum pass_kind kind, uint64_t now, uint64_t *wake) {
    const struct runner_info *model = &s->config.model;
    struct plan p = {
        .s = s, .now = now, .kind = kind, .skipped_left = model->max_model_len, .admitting = true};
    while (p.first_runnable < s->n_seqs && !seq_runnable(s->seqs[p.first_runnable]))
        p.first_runnable++;
    if (p.first_runnable == s->n_seqs)
        return false;
    uint32_t whole = model->bidirectional ? s->seqs[p.first_runnable]->n_prompt : 0;
    uint32_t budget = p.tokens_left = MAX(planner_budget(s), whole);
    for (size_t first = 0, end = 0; first < s->n_seqs && p.tokens_left > 0; first = end) {
        while (end < s->n_seqs && s->seqs[end]->priority == s->seqs[first]->priority)
            end++;
        fill_from(&p, first, end, wake);
    }
    if (p.replan)
        *wake = now;
    return p.tokens_left < budget;
}

static bool prompts_have_the_turn(const struct sched *s) {
    uint64_t decodes = 0, tokens = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        if (is_decoding(s->seqs[rank], PASS_DECODES))
            decodes++;
        else
            tokens += seq_runnable(s->seqs[rank]);
    }
    bool few = tokens < MIN((uint32_t)FEW_PROMPT_TOKENS, planner_budget(s));
    uint64_t turns = few ? MIN(decodes / DECODES_A_TURN, (uint64_t)MAX_TURNS) : 0;
    return !decodes || s->decode_passes >= MAX(turns, 1);
}

void planner_fill_step(struct sched *s, uint64_t now, uint64_t *wake) {
    if (!s->config.model.deterministic) {
        fill(s, PASS_MIXED, now, wake);
        return;
    }
    bool prompts = prompts_have_the_turn(s);
    if (!fill(s, prompts ? PASS_PROMPTS : PASS_DECODES, now, wake)) {
        prompts = !prompts;
        if (!fill(s, prompts ? PASS_PROMPTS : PASS_DECODES, now, wake))
            return;
    }
    s->decode_passes = prompts ? 0 : s->decode_passes + 1;
}
