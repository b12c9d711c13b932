#include "worker/scheduler_state.h"

enum { SPANS_PER_MESSAGE = 256 };

/* Takes one span from whoever needs it last: paused sequences, then ranks up to the asker's own,
 * which keeps its spans before `wanted`. Without this, rows of sequences that cannot run could fill
 * the budget for ever. */
static bool reclaim_span(struct sched *s, size_t asker, uint32_t wanted) {
    const struct row_budget *budget = s->seqs[asker]->spans.budget;
    for (size_t rank = s->n_seqs; rank-- > 0;) {
        struct spans *spans = &s->seqs[rank]->spans;
        if (spans->budget == budget && s->seqs[rank]->paused && spans_drop_last(spans, 0))
            return true;
    }
    for (size_t rank = s->n_seqs; rank-- > asker;)
        if (s->seqs[rank]->spans.budget == budget &&
            spans_drop_last(&s->seqs[rank]->spans, rank == asker ? wanted : 0))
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
    for (uint64_t before = 0; i < spans->count; before += spans->items[i++].rows) {
        if (spans->items[i].held)
            continue;
        /* Its shortest next chunk needs all of these at once. */
        bool vital = i == spans->next || spans->items[i].start < seq->n_cached + seq->grain;
        while (vital && !spans_can_hold(spans, i, before) && reclaim_span(s, rank, i))
            continue;
        if (!spans_can_hold(spans, i, vital ? before : 0))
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
        if (!s->seqs[rank]->paused && !s->seqs[rank]->following && !budget->spent)
            budget->spent = !ask_for(s, rank, now);
    }
}
