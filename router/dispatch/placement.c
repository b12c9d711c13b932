#include <stdlib.h>

#include "lib/base/mem.h"
#include "router/dispatch/jobs.h"

/* An attempt starts from the tokens that have arrived, so what killed the last worker lies in the
 * prefill or in the few steps after it. A trial need last no longer. */
enum { TRIAL_TOKENS = 8 };

void placement_file(struct job *job, struct job_list *list) {
    if (job->list)
        TAILQ_REMOVE(job->list, job, entry);
    if (list)
        TAILQ_INSERT_TAIL(list, job, entry);
    job->list = list;
}

static void send_vocabulary(struct dispatch *d, struct job *job) {
    if (!job->spec.settings->grammar.len || job->worker->has_vocabulary)
        return;
    job->worker->has_vocabulary = true;
    d->config.actions.send(
        job->worker->link,
        LINK_MESSAGE_OF(VOCABULARY, vocabulary, (Pb__Vocabulary *)job->spec.vocabulary));
}

static void send_submit(struct dispatch *d, struct job *job) {
    const struct prompt *prompt = job->spec.prompt;
    Pb__Span *spans = xcalloc(prompt->n_spans, sizeof *spans);
    Pb__Submit body = *job->spec.settings;
    body.key = &job->sink.key;
    body.tokens = job->tokens;
    body.n_tokens = job->n_tokens;
    body.prompt_len = prompt->n_tokens;
    body.positions = prompt->positions;
    body.n_positions = prompt->positions ? (size_t)3 * prompt->n_tokens : 0;
    body.spans = xcalloc(prompt->n_spans, sizeof *body.spans);
    body.n_spans = prompt->n_spans;
    for (uint32_t i = 0; i < prompt->n_spans; i++) {
        pb__span__init(&spans[i]);
        spans[i].start = prompt->spans[i].start;
        spans[i].rows = prompt->spans[i].rows;
        const struct digest *content = &job->spec.contents[i];
        spans[i].content = (ProtobufCBinaryData){sizeof content->bytes, (uint8_t *)content->bytes};
        body.spans[i] = &spans[i];
    }
    d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(SUBMIT, submit, &body));
    free(body.spans);
    free(spans);
}

/* Others wait for a trial, so it does not wait for its reader. */
void placement_send_pause(struct dispatch *d, struct job *job) {
    Pb__Pause body = PB__PAUSE__INIT;
    body.key = &job->sink.key;
    body.paused = job->paused;
    if (job != d->on_trial)
        d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(PAUSE, pause, &body));
}

void placement_note_holder(struct dispatch *d, uint64_t conversation, const struct member *worker) {
    if (d->config.affinity)
        affinity_note(d->affinity, conversation, worker);
}

static void place(struct dispatch *d, struct job *job, struct member *worker) {
    placement_file(job, &d->placed);
    job->worker = worker;
    job->n_submitted = job->n_tokens;
    worker->running++;
    worker->unreported += job->n_tokens;
    job->sink.key.attempt = job->spec.report->attempts++;
    d->config.metrics->migrations += job->sink.key.attempt > 0;
    d->config.metrics->stream_migrations += job_generated(job) > 0;
    job->sink.link = worker->link;
    placement_note_holder(d, job->spec.settings->conversation, worker);
    send_vocabulary(d, job);
    send_submit(d, job);
    if (job->paused)
        placement_send_pause(d, job);
}

/* Nor does it wait behind other requests' pictures. */
static void set_on_trial(struct dispatch *d, struct job *job, bool on_trial) {
    d->on_trial = on_trial ? job : NULL;
    if (job->feed)
        supply_set_priority(&d->supply, job->feed,
                            on_trial ? INT32_MIN : job->spec.settings->priority);
}

void placement_undo(struct dispatch *d, struct job *job) {
    if (job == d->on_trial)
        set_on_trial(d, job, false);
    placement_file(job, is_suspect(&job->suspicion) ? &d->suspects : &d->unplaced);
    job->worker->running--;
    job->worker = NULL;
    if (job->feed)
        supply_forget(&d->supply, job->feed);
}

void placement_cancel(struct dispatch *d, struct job *job) {
    Pb__Cancel body = PB__CANCEL__INIT;
    body.key = &job->sink.key;
    d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(CANCEL, cancel, &body));
    placement_undo(d, job);
}

void placement_vacate(struct dispatch *d, const struct member *worker) {
    for (struct job *job = TAILQ_FIRST(&d->placed), *next; job && worker->running; job = next) {
        next = TAILQ_NEXT(job, entry);
        if (job->worker == worker) {
            job->displaced = true;
            placement_cancel(d, job);
        }
    }
}

void placement_note_token(struct dispatch *d, struct job *job) {
    if (job != d->on_trial)
        return;
    job->suspicion.deaths_alone = 0;
    if (job->n_tokens - job->n_submitted < TRIAL_TOKENS)
        return;
    job->suspicion = (struct suspicion){0};
    set_on_trial(d, job, false);
    if (job->paused)
        placement_send_pause(d, job);
}

static bool has_encoder(const struct dispatch *d) {
    return pool_count_ready(&d->pool, PB__ROLE__ROLE_ENCODER) > 0;
}

/* One whose pictures cannot be encoded would hold the worker for nothing, and one that fits no
 * worker would hold up the rest. */
static struct job *next_suspect(const struct dispatch *d) {
    struct job *job;
    TAILQ_FOREACH(job, &d->suspects, entry)
        if ((!job->spec.prompt->n_pictures || has_encoder(d)) &&
            pool_fits_any(&d->pool, job_needs(job)))
            break;
    return job;
}

static void start_trial(struct dispatch *d, uint64_t now) {
    struct job *job = d->on_trial;
    if (job && job->feed && supply_is_queued(job->feed) && !has_encoder(d))
        placement_cancel(d, job);
    if (d->on_trial)
        return;
    job = next_suspect(d);
    isolation_update(&d->isolation, job != NULL, job ? job_needs(job) : NO_NEEDS, now);
    if (!job || !d->isolation.held)
        return;
    placement_vacate(d, d->isolation.held);
    if (isolation_is_ready(&d->isolation)) {
        set_on_trial(d, job, true);
        place(d, job, d->isolation.held);
    }
}

void placement_start(struct dispatch *d, uint64_t now) {
    start_trial(d, now);
    for (struct job *job = TAILQ_FIRST(&d->unplaced), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        struct member *worker = affinity_pick_worker(
            d->affinity, &d->pool, job->spec.settings->conversation, job->n_tokens, job_needs(job));
        if (worker)
            place(d, job, worker);
        else if (!pool_pick_worker(&d->pool, 0, NO_NEEDS))
            break; /* none is open, even to a shorter job */
    }
}
