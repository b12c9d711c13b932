#include "router/dispatch/dispatch.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/supply.h"

enum { JOB_BUCKETS = 4096, MAX_ATTEMPTS = 8 };

#define RETRY_STEP_NS (250 * NS_PER_MS)

struct job {
    struct job_spec spec; /* first, to find the job by */
    LIST_ENTRY(job) bucket;
    TAILQ_ENTRY(job) entry; /* among the placed, the unplaced or the encodings */
    struct row_sink sink;
    struct member *worker; /* NULL while unplaced */
    struct feed *feed;     /* NULL without pictures */
    uint32_t *tokens;      /* the prompt, then what has been generated */
    size_t n_tokens, tokens_capacity;
    uint64_t unplaced_at;
    uint64_t refused_by; /* the serial of a worker to stay away from for a while, or 0 */
    bool paused;
};

TAILQ_HEAD(job_list, job);

struct dispatch {
    struct dispatch_config config;
    struct pool pool;
    struct batcher batcher;
    struct supply supply;
    struct job_list placed, unplaced, encodings;
    uint64_t last_job;
    uint64_t encoder_seen_at;
    LIST_HEAD(, job) buckets[JOB_BUCKETS];
};

struct dispatch *dispatch_new(const struct dispatch_config *config) {
    struct dispatch *d = xcalloc(1, sizeof *d);
    d->config = *config;
    pool_init(&d->pool, config->metrics);
    batcher_init(&d->batcher, &d->config, &d->pool);
    supply_init(&d->supply, &d->config, &d->pool, &d->batcher);
    TAILQ_INIT(&d->placed);
    TAILQ_INIT(&d->unplaced);
    TAILQ_INIT(&d->encodings);
    return d;
}

void dispatch_free(struct dispatch *d) {
    if (!d)
        return;
    batcher_free(&d->batcher);
    pool_free(&d->pool);
    free(d);
}

const struct pool *dispatch_pool(const struct dispatch *d) {
    return &d->pool;
}

void dispatch_gauges(const struct dispatch *d, struct gauges *g) {
    pool_gauges(&d->pool, g);
    const struct job *job;
    TAILQ_FOREACH(job, &d->unplaced, entry)
        g->requests_waiting++;
    TAILQ_FOREACH(job, &d->placed, entry)
        g->requests_paused += job->paused;
    g->tile_queue_depth = d->batcher.n_queued;
    g->pixel_bytes = d->supply.pixel_bytes;
    g->embedding_bytes = d->supply.embedding_bytes;
}

static uint32_t generated(const struct job *job) {
    return (uint32_t)job->n_tokens - job->spec.prompt->n_tokens;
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
        body.spans[i] = &spans[i];
    }
    d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(SUBMIT, submit, &body));
    free(body.spans);
    free(spans);
}

static void send_pause(struct dispatch *d, struct job *job) {
    Pb__Pause body = PB__PAUSE__INIT;
    body.key = &job->sink.key;
    body.paused = job->paused;
    d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(PAUSE, pause, &body));
}

static void place(struct dispatch *d, struct job *job, struct member *worker) {
    TAILQ_REMOVE(&d->unplaced, job, entry);
    TAILQ_INSERT_TAIL(&d->placed, job, entry);
    job->worker = worker;
    worker->running++;
    job->sink.key.attempt = job->spec.report->attempts++;
    d->config.metrics->migrations += job->sink.key.attempt > 0;
    job->sink.link = worker->link;
    send_submit(d, job);
    if (job->paused)
        send_pause(d, job);
}

static void unplace(struct dispatch *d, struct job *job) {
    TAILQ_REMOVE(&d->placed, job, entry);
    TAILQ_INSERT_TAIL(&d->unplaced, job, entry);
    job->worker->running--;
    job->worker = NULL;
}

static struct job_list *workerless(struct dispatch *d, const struct job *job) {
    return job->spec.encode_only ? &d->encodings : &d->unplaced;
}

static void end(struct dispatch *d, struct job *job, const struct error *failure) {
    if (job->worker) {
        Pb__Cancel body = PB__CANCEL__INIT;
        body.key = &job->sink.key;
        d->config.actions.send(job->worker->link, LINK_MESSAGE_OF(CANCEL, cancel, &body));
        unplace(d, job);
    }
    TAILQ_REMOVE(workerless(d, job), job, entry);
    LIST_REMOVE(job, bucket);
    if (job->feed)
        supply_close(&d->supply, job->feed);
    void *owner = job->spec.owner;
    free(job->tokens);
    free(job);
    d->config.actions.end(owner, failure);
}

/* For a job that its worker no longer has. `why` is the failure if it may not be tried again. */
static void retry(struct dispatch *d, struct job *job, struct error *why, uint64_t now) {
    job->unplaced_at = now;
    if (job->feed)
        supply_forget(&d->supply, job->feed);
    if (job->spec.report->attempts == MAX_ATTEMPTS) {
        error_prefix(why, "gave up after %d attempts", MAX_ATTEMPTS);
        end(d, job, why);
    }
}

static void place_waiting(struct dispatch *d, uint64_t now) {
    for (struct job *job = TAILQ_FIRST(&d->unplaced), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        if (now - job->unplaced_at >= RETRY_STEP_NS * job->spec.report->attempts)
            job->refused_by = 0;
        struct member *worker = pool_pick_worker(&d->pool, job->refused_by);
        if (worker)
            place(d, job, worker);
    }
}

static void advance(struct dispatch *d, uint64_t now) {
    struct error why;
    struct job *job;
    while ((job = (struct job *)batcher_failure(&d->batcher, &why)))
        end(d, job, &why);
    place_waiting(d, now);
    batcher_start(&d->batcher, now);
    supply_start(&d->supply);
}

enum status dispatch_submit(struct dispatch *d, const struct job_spec *spec, uint64_t now,
                            struct job **out, struct error *err) {
    const struct prompt *prompt = spec->prompt;
    struct member *worker = pool_pick_worker(&d->pool, 0);
    if (!worker && !spec->encode_only)
        return error_set(err, ST_UNAVAILABLE, "no worker is ready");
    if (prompt->n_pictures && !pool_count_ready(&d->pool, PB__ROLE__ROLE_ENCODER))
        return error_set(err, ST_UNAVAILABLE, "no encoder is ready, so only text can be served");
    struct job *job = xmalloc(sizeof *job);
    *job =
        (struct job){.spec = *spec, .sink = {&d->config.actions, &job->spec, NULL, PB__KEY__INIT}};
    if (prompt->n_pictures && !(job->feed = supply_open(&d->supply, &job->sink, now, err))) {
        free(job);
        return err->code;
    }
    job->sink.key.request = ++d->last_job;
    job->n_tokens = job->tokens_capacity = prompt->n_tokens;
    job->tokens = xmemdup(prompt->tokens, prompt->n_tokens * sizeof *job->tokens);
    LIST_INSERT_HEAD(&d->buckets[job->sink.key.request % JOB_BUCKETS], job, bucket);
    TAILQ_INSERT_TAIL(workerless(d, job), job, entry);
    *out = job;
    supply_start(&d->supply); /* first, since the pictures take longest */
    if (!spec->encode_only)
        place(d, job, worker);
    return ST_OK;
}

void dispatch_cancel(struct dispatch *d, struct job *job, uint64_t now) {
    end(d, job, NULL);
    advance(d, now);
}

void dispatch_pause(struct dispatch *d, struct job *job, bool paused) {
    bool changed = job->paused != paused;
    job->paused = paused;
    if (changed && job->worker)
        send_pause(d, job);
}

void dispatch_cut_done(struct dispatch *d, struct cut *cut, struct image *tiles,
                       const struct error *failure, uint64_t now) {
    struct job *job = (struct job *)supply_cut_done(&d->supply, cut, tiles, now);
    if (job && !tiles)
        end(d, job, failure);
    advance(d, now);
}

static void fail_list(struct dispatch *d, struct job_list *list, const struct error *failure) {
    for (struct job *job = TAILQ_FIRST(list), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        end(d, job, failure);
    }
}

void dispatch_fail_all(struct dispatch *d, const struct error *failure) {
    fail_list(d, &d->placed, failure);
    fail_list(d, &d->unplaced, failure);
    fail_list(d, &d->encodings, failure);
}

/* NULL if the key is stale. */
static struct job *find(struct dispatch *d, const struct member *worker, const Pb__Key *key) {
    struct job *job;
    LIST_FOREACH(job, &d->buckets[key->request % JOB_BUCKETS], bucket)
        if (job->sink.key.request == key->request)
            break;
    return job && job->worker == worker && job->sink.key.attempt == key->attempt ? job : NULL;
}

static void on_refusal(struct dispatch *d, struct job *job, const struct member *worker,
                       const char *reason, uint64_t now) {
    struct error why;
    error_set(&why, ST_BUSY, "the worker turned the request down: %s", reason);
    job->refused_by = worker->serial;
    /* A client that has been sent nothing yet is better told at once. */
    if (generated(job) == 0 && worker->state == MEMBER_READY &&
        !pool_pick_worker(&d->pool, worker->serial))
        end(d, job, &why);
    else
        retry(d, job, &why, now);
}

/* Returns whether the job wants more. */
static bool on_token(struct dispatch *d, struct job *job, const Pb__Output *output) {
    job->tokens = xgrow(job->tokens, &job->tokens_capacity, job->n_tokens + 1, sizeof *job->tokens);
    job->tokens[job->n_tokens++] = output->token;
    return d->config.actions.token(job->spec.owner, output) &&
           generated(job) < job->spec.settings->max_tokens;
}

static void on_output(struct dispatch *d, struct member *worker, const Pb__Output *output,
                      uint64_t now) {
    struct job *job = find(d, worker, output->key);
    if (!job)
        return;
    if (output->finish != PB__FINISH__FINISH_NONE)
        unplace(d, job);
    struct error why;
    if (output->has_token && output->index != generated(job)) {
        error_set(&why, ST_INTERNAL, "worker %s sent token %u when %u was due", worker->hello->id,
                  output->index, generated(job));
        end(d, job, &why);
    } else if ((output->has_token && !on_token(d, job, output)) ||
               output->finish == PB__FINISH__FINISH_STOP ||
               output->finish == PB__FINISH__FINISH_LENGTH) {
        end(d, job, NULL);
    } else if (output->finish == PB__FINISH__FINISH_REFUSED) {
        on_refusal(d, job, worker, output->reason, now);
    } else if (output->finish != PB__FINISH__FINISH_NONE) {
        error_set(&why, output->finish == PB__FINISH__FINISH_INVALID ? ST_INVALID : ST_UNAVAILABLE,
                  "%s", output->reason);
        end(d, job, &why);
    }
}

static void on_want(struct dispatch *d, struct member *worker, const Pb__WantRows *want,
                    uint64_t now) {
    struct job *job = find(d, worker, want->key);
    if (job && job->feed)
        supply_want(&d->supply, job->feed, want, now);
    else if (job && job->spec.given)
        rows_send_given(&job->sink, want);
}

static void on_encoded(struct dispatch *d, struct member *encoder, Pb__EncodedTile *piece,
                       uint64_t now) {
    struct tile *tile = batcher_encoded(&d->batcher, encoder, piece, now);
    if (tile && supply_encoded(&d->supply, tile, piece))
        end(d, (struct job *)tile->source->job, NULL);
}

struct member *dispatch_join(struct dispatch *d, const Pb__Hello *hello, void *link, uint64_t now) {
    struct member *member = pool_join(&d->pool, hello, link);
    if (hello->role == PB__ROLE__ROLE_ENCODER)
        d->encoder_seen_at = now;
    advance(d, now);
    return member;
}

void dispatch_receive(struct dispatch *d, struct member *from, Pb__Message *message, uint64_t now) {
    switch (message->body_case) {
    case PB__MESSAGE__BODY_STEP:
        for (size_t i = 0; i < message->step->n_outputs; i++)
            on_output(d, from, message->step->outputs[i], now);
        pool_report(&d->pool, from, message->step->load);
        break;
    case PB__MESSAGE__BODY_WANT_ROWS:
        on_want(d, from, message->want_rows, now);
        break;
    case PB__MESSAGE__BODY_ENCODED_TILE:
        on_encoded(d, from, message->encoded_tile, now);
        break;
    case PB__MESSAGE__BODY_ENCODE_FAILED:
        batcher_refused(&d->batcher, from, message->encode_failed, now);
        break;
    case PB__MESSAGE__BODY_LOAD:
        pool_report(&d->pool, from, message->load);
        break;
    case PB__MESSAGE__BODY_DRAINING:
        from->state = MEMBER_DRAINING;
        break;
    default:
        break;
    }
    advance(d, now);
}

void dispatch_leave(struct dispatch *d, struct member *member, const char *reason, uint64_t now) {
    batcher_lost(&d->batcher, member, now);
    for (struct job *job = TAILQ_FIRST(&d->placed), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        if (job->worker != member)
            continue;
        struct error why;
        error_set(&why, ST_UNAVAILABLE, "worker %s was lost: %s", member->hello->id, reason);
        unplace(d, job);
        retry(d, job, &why, now);
    }
    pool_leave(&d->pool, member, reason);
    advance(d, now);
}

static void give_up_waiting(struct dispatch *d, struct job *job, Pb__Role role) {
    struct error why;
    error_set(&why, ST_UNAVAILABLE, "no %s became ready within --pool-wait-timeout (%g s)",
              pool_role_name(role), clock_seconds(d->config.pool_wait_ns));
    end(d, job, &why);
}

void dispatch_tick(struct dispatch *d, uint64_t now) {
    if (pool_count_ready(&d->pool, PB__ROLE__ROLE_ENCODER))
        d->encoder_seen_at = now;
    while (now - d->encoder_seen_at > d->config.pool_wait_ns && batcher_next(&d->batcher))
        give_up_waiting(d, (struct job *)batcher_next(&d->batcher), PB__ROLE__ROLE_ENCODER);
    bool no_worker = !pool_count_ready(&d->pool, PB__ROLE__ROLE_WORKER);
    for (struct job *job = TAILQ_FIRST(&d->unplaced), *next; job && no_worker; job = next) {
        next = TAILQ_NEXT(job, entry);
        if (now - job->unplaced_at > d->config.pool_wait_ns)
            give_up_waiting(d, job, PB__ROLE__ROLE_WORKER);
    }
    advance(d, now);
}
