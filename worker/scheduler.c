#include "worker/scheduler_state.h"

#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "worker/prefix_cache.h"

/* The longest wait for Submits that were announced. They may have gone to other workers. */
#define GATHER_NS NS_PER_MS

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
        .step_rows = xcalloc(runner_most_tokens(model), sizeof *s->step_rows),
        .unmasked.items = xcalloc(model->max_seqs, sizeof(struct seq *)),
    };
    kv_ledger_init(&s->kv, model);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        s->flights[i].sampled.items = xcalloc(model->max_seqs, sizeof(struct seq *));
        s->flights[i].read_out.items = xcalloc(model->max_seqs, sizeof(struct seq *));
    }
    return s;
}

void sched_free(struct sched *s) {
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        seq_free(s->seqs[rank], &s->kv);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        free((void *)s->flights[i].sampled.items);
        free((void *)s->flights[i].read_out.items);
    }
    free((void *)s->unmasked.items);
    vocabularies_fini(&s->vocabularies);
    kv_ledger_fini(&s->kv);
    free(s->step_rows);
    free(s->step_seqs);
    free((void *)s->stepping);
    free((void *)s->seqs);
    free(s);
}

static struct seq *find(const struct sched *s, const struct link *link, const Pb__Key *key) {
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq_id *id = &s->seqs[rank]->id;
        if (id->link == link && id->key.request == key->request && id->key.attempt == key->attempt)
            return s->seqs[rank];
    }
    return NULL;
}

static void strike_out(struct seq_list *list, const struct seq *seq) {
    for (uint32_t i = 0; i < list->n; i++)
        if (list->items[i] == seq)
            list->items[i] = NULL;
}

/* Its pages are free at once: whatever step takes them next runs after those in flight. */
void sched_forget(struct sched *s, struct seq *seq) {
    for (uint32_t f = 0; f < s->n_flights && seq->n_pending; f++) {
        strike_out(&s->flights[f].sampled, seq);
        strike_out(&s->flights[f].read_out, seq);
    }
    strike_out(&s->unmasked, seq);
    if (s->eldest == seq)
        s->eldest = NULL;
    prefix_publish(&s->kv, seq);
    size_t kept = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        if (s->seqs[rank]->leader == seq)
            s->seqs[rank]->leader = NULL;
        if (s->seqs[rank] != seq)
            s->seqs[kept++] = s->seqs[rank];
    }
    s->n_seqs = kept;
    seq_free(seq, &s->kv);
}

static void send_ending(struct sched *s, struct seq_id *id, Pb__Finish finish, const char *reason) {
    Pb__Output output = PB__OUTPUT__INIT;
    output.key = &id->key;
    output.finish = finish;
    output.reason = (char *)reason;
    s->sink.output(s->sink.context, id, &output, NULL);
}

void sched_give_up(struct sched *s, struct seq *seq, Pb__Finish finish, const char *reason) {
    send_ending(s, &seq->id, finish, reason);
    sched_forget(s, seq);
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

/* Later priorities give up their places, so that a queue full of them keeps nobody out. False
 * if the newcomer is refused and freed. */
static bool enqueue(struct sched *s, struct seq *seq) {
    const char *limit = queue_limit(s, seq, true);
    if (limit) {
        send_ending(s, &seq->id, PB__FINISH__FINISH_REFUSED, limit);
        seq_free(seq, &s->kv);
        return false;
    }
    for (size_t rank = s->n_seqs; (limit = queue_limit(s, seq, false));) {
        while (!gives_way(s->seqs[--rank], seq))
            continue;
        sched_give_up(s, s->seqs[rank], PB__FINISH__FINISH_REFUSED, limit);
    }
    size_t rank = s->n_seqs++;
    for (; rank > 0 && s->seqs[rank - 1]->priority > seq->priority; rank--)
        s->seqs[rank] = s->seqs[rank - 1];
    s->seqs[rank] = seq;
    return true;
}

/* A leader is earlier in rank than those that wait for it, so none of them can keep it out. */
static void join_run(struct sched *s, struct seq *seq) {
    struct seq *eldest = s->eldest;
    if (!eldest || eldest->id.link != seq->id.link || eldest->priority != seq->priority)
        s->eldest = seq;
    else if ((seq->following = prefix_offer(eldest, seq)))
        seq->leader = eldest;
}

static void take_in(struct sched *s, struct seq_id *id, const Pb__Submit *submit, uint64_t now) {
    struct error err;
    struct matcher *matcher = NULL;
    if (submit->grammar.len &&
        !(matcher = vocabularies_match(&s->vocabularies, id->link, submit, &err))) {
        send_ending(s, id, PB__FINISH__FINISH_INVALID, err.text);
        return;
    }
    struct seq *seq = seq_new(id->link, submit, &s->config.model, &s->kv, budget_of(s, id->link));
    seq->matcher = matcher;
    seq->n_cached = prefix_length(&s->kv, seq); /* so that it asks for no rows before that */
    seq->arrived_at = seq->waiting_since = now;
    if (enqueue(s, seq))
        join_run(s, seq);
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
        take_in(s, &id, submit, now);
    }
    if (!submit->more) {
        s->eldest = NULL;
        s->gather_until = 0;
    } else if (!s->gather_until) {
        s->gather_until = now + GATHER_NS;
    }
}

void sched_vocabulary(struct sched *s, const struct link *link, const Pb__Vocabulary *vocabulary) {
    vocabularies_set(&s->vocabularies, link, vocabulary, s->config.model.vocab_size);
}

void sched_rows(struct sched *s, struct link *link, Pb__Rows *rows, uint64_t now) {
    struct seq *seq = find(s, link, rows->key);
    struct error err;
    if (!seq)
        return;
    seq->waiting_since = now;
    if (spans_receive(&seq->spans, rows, s->config.model.hidden, &err) != ST_OK)
        sched_give_up(s, seq, PB__FINISH__FINISH_INVALID, err.text);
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
        sched_forget(s, seq);
}

void sched_cancel_link(struct sched *s, const struct link *link) {
    for (size_t rank = s->n_seqs; rank-- > 0;)
        if (s->seqs[rank]->id.link == link)
            sched_forget(s, s->seqs[rank]);
    vocabularies_drop(&s->vocabularies, link);
}

void sched_drain(struct sched *s, bool draining) {
    s->draining = draining;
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
