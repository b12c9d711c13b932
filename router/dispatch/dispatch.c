#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/cuts.h"
#include "router/dispatch/jobs.h"

/* A replacement comes empty, whereas emptying a busy worker makes its requests prefill again. */
#define WAIT_FOR_IDLE_WORKER_NS (2 * NS_PER_S)

struct dispatch *dispatch_new(const struct dispatch_config *config) {
    struct dispatch *d = xcalloc(1, sizeof *d);
    d->config = *config;
    pool_init(&d->pool, config->metrics);
    batcher_init(&d->batcher, &d->config, &d->pool);
    supply_init(&d->supply, &d->config, &d->pool, &d->batcher);
    d->affinity = affinity_new();
    d->isolation = (struct isolation){&d->config, &d->pool, PB__ROLE__ROLE_WORKER,
                                      .patience_ns = WAIT_FOR_IDLE_WORKER_NS};
    TAILQ_INIT(&d->suspects);
    TAILQ_INIT(&d->placed);
    TAILQ_INIT(&d->unplaced);
    TAILQ_INIT(&d->encodings);
    return d;
}

void dispatch_free(struct dispatch *d) {
    if (!d)
        return;
    affinity_free(d->affinity);
    supply_free(&d->supply);
    batcher_free(&d->batcher);
    pool_free(&d->pool);
    free(d);
}

const struct pool *dispatch_pool(const struct dispatch *d) {
    return &d->pool;
}

static bool awaits_token(const struct job *job) {
    return !job->worker || job->n_tokens == job->n_submitted;
}

/* A worker says how many wait, but not whose they are or what for. */
static uint32_t queued_at(const struct dispatch *d, const struct member *worker) {
    uint32_t count = 0;
    const struct job *job;
    TAILQ_FOREACH(job, &d->placed, entry)
        count += job->worker == worker && awaits_token(job) && !job->paused &&
                 !(job->feed && supply_owes_rows(job->feed));
    return MIN(count, worker->load.waiting);
}

void dispatch_gauges(const struct dispatch *d, struct gauges *g) {
    pool_gauges(&d->pool, g);
    const struct job *job;
    TAILQ_FOREACH(job, &d->unplaced, entry)
        g->worker_queue_depth++;
    TAILQ_FOREACH(job, &d->suspects, entry)
        g->worker_queue_depth++;
    g->requests_waiting += g->worker_queue_depth;
    const struct member *member;
    TAILQ_FOREACH(member, &d->pool.members, entry)
        if (member->load.waiting)
            g->worker_queue_depth += queued_at(d, member);
    TAILQ_FOREACH(job, &d->placed, entry)
        g->requests_paused += job->paused;
    g->tile_queue_depth = d->batcher.n_queued;
    g->pixel_bytes = d->supply.pixel_bytes;
    g->embedding_bytes = supply_embedding_bytes(&d->supply);
    g->embedding_cache_bytes = d->supply.embeddings.cached_bytes;
}

static void end(struct dispatch *d, struct job *job, const struct error *failure) {
    if (job->worker)
        placement_cancel(d, job);
    placement_file(job, NULL);
    LIST_REMOVE(job, bucket);
    if (job->feed)
        supply_close(&d->supply, job->feed);
    struct job_spec spec = job->spec;
    free(job->tokens);
    free(job);
    spec.actions->end(spec.owner, failure);
}

static void advance(struct dispatch *d, uint64_t now) {
    struct error why;
    struct job *job;
    while ((job = (struct job *)batcher_failure(&d->batcher, &why)))
        end(d, job, &why);
    placement_start(d, now);
    batcher_start(&d->batcher, now);
    cuts_start(&d->supply);
}

static enum status check_abilities(const struct dispatch *d, const Pb__Submit *settings,
                                   struct error *err) {
    if (pool_fits_any(&d->pool, (struct needs){.abilities = abilities_for(settings)}))
        return ST_OK;
    return error_set(err, ST_UNAVAILABLE, "no worker that is ready supports %s: upgrade one",
                     settings->bidirectional ? "bidirectional attention"
                     : settings->readout     ? "decisions"
                                             : "structured output");
}

enum status dispatch_submit(struct dispatch *d, const struct job_spec *spec, uint64_t now,
                            struct job **out, struct error *err) {
    const struct prompt *prompt = spec->prompt;
    if (!spec->encode_only && !pool_count_ready(&d->pool, PB__ROLE__ROLE_WORKER))
        return error_set(err, ST_UNAVAILABLE, "no worker is ready");
    if (!spec->encode_only)
        TRY(check_abilities(d, spec->settings, err));
    if (prompt->n_pictures && !pool_count_ready(&d->pool, PB__ROLE__ROLE_ENCODER))
        return error_set(err, ST_UNAVAILABLE, "no encoder is ready, so only text can be served");
    struct job *job = xmalloc(sizeof *job);
    *job = (struct job){.spec = *spec,
                        .sink = {&d->config.actions, &job->spec, NULL, PB__KEY__INIT},
                        .moved_at = now,
                        .served_at = now};
    job->spec.actions = spec->actions ? spec->actions : &d->config.actions;
    if (prompt->n_spans && !(job->feed = supply_open(&d->supply, &job->sink, now, err))) {
        free(job);
        return err->code;
    }
    job->sink.key.request = ++d->last_job;
    job->n_tokens = job->tokens_capacity = prompt->n_tokens;
    job->tokens = xmemdup(prompt->tokens, prompt->n_tokens * sizeof *job->tokens);
    LIST_INSERT_HEAD(&d->buckets[job->sink.key.request % JOB_BUCKETS], job, bucket);
    placement_file(job, spec->encode_only ? &d->encodings : &d->unplaced);
    *out = job;
    placement_start(d, now);
    cuts_start(&d->supply);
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
        placement_send_pause(d, job);
}

void dispatch_cut_part(struct dispatch *d, struct cut *cut, struct cut_tile *tiles,
                       uint32_t n_whole, uint64_t now) {
    cuts_take_part(&d->supply, cut, tiles, n_whole, now);
    advance(d, now);
}

void dispatch_cut_done(struct dispatch *d, struct cut *cut, struct cut_tile *tiles,
                       const struct error *failure, uint64_t now) {
    struct job *job = (struct job *)cuts_end(&d->supply, cut, tiles, now);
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
    fail_list(d, &d->suspects, failure);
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

static void on_refusal(struct dispatch *d, struct job *job, struct member *worker,
                       const char *reason, uint64_t now) {
    if (worker->state != MEMBER_READY) {
        job->displaced = true;
        return;
    }
    pool_rest(worker, now);
    /* A client whose request has not begun anywhere is better told at once. */
    if (job_generated(job) > 0 || job->displaced ||
        pool_pick_worker(&d->pool, job->n_tokens, job_needs(job)))
        return;
    struct error why;
    error_set(&why, ST_BUSY, "the worker turned the request down: %s", reason);
    end(d, job, &why);
}

/* Returns whether the job wants more. */
static bool on_token(struct dispatch *d, struct job *job, const Pb__Output *output, uint64_t now) {
    job->tokens = xgrow(job->tokens, &job->tokens_capacity, job->n_tokens + 1, sizeof *job->tokens);
    job->tokens[job->n_tokens++] = output->token;
    job->moved_at = now;
    placement_note_token(d, job);
    return job->spec.actions->token(job->spec.owner, output) &&
           job_generated(job) < job->spec.settings->max_tokens;
}

static void on_readout(struct dispatch *d, struct job *job, const struct member *worker,
                       const Pb__Output *output) {
    const Pb__Readout *asked = job->spec.settings->readout;
    struct error why;
    if (asked && output->finish == PB__FINISH__FINISH_READOUT &&
        output->n_logits == asked->n_rows) {
        job->spec.actions->readout(job->spec.owner, output);
        end(d, job, NULL);
    } else {
        error_set(&why, ST_INTERNAL, "worker %s sent another kind of answer than was asked for",
                  worker->hello->id);
        end(d, job, &why);
    }
}

static enum status status_of(const struct job *job, Pb__Finish finish) {
    if (finish == PB__FINISH__FINISH_NOT_FINITE) /* a client's own rows can overflow the model */
        return job->spec.given ? ST_INVALID : ST_INTERNAL;
    return finish == PB__FINISH__FINISH_INVALID ? ST_INVALID : ST_UNAVAILABLE;
}

static void on_output(struct dispatch *d, struct member *worker, const Pb__Output *output,
                      uint64_t now) {
    struct job *job = find(d, worker, output->key);
    if (!job)
        return;
    if (output->finish != PB__FINISH__FINISH_NONE)
        placement_undo(d, job);
    struct error why;
    bool answers = output->has_token || output->finish == PB__FINISH__FINISH_STOP ||
                   output->finish == PB__FINISH__FINISH_LENGTH;
    if (output->finish == PB__FINISH__FINISH_READOUT || (answers && job->spec.settings->readout)) {
        on_readout(d, job, worker, output);
    } else if (output->has_token && output->index != job_generated(job)) {
        error_set(&why, ST_INTERNAL, "worker %s sent token %u when %u was due", worker->hello->id,
                  output->index, job_generated(job));
        end(d, job, &why);
    } else if ((output->has_token && !on_token(d, job, output, now)) ||
               output->finish == PB__FINISH__FINISH_STOP ||
               output->finish == PB__FINISH__FINISH_LENGTH) {
        end(d, job, NULL);
    } else if (output->finish == PB__FINISH__FINISH_REFUSED) {
        on_refusal(d, job, worker, output->reason, now);
    } else if (output->finish != PB__FINISH__FINISH_NONE) {
        error_set(&why, status_of(job, output->finish), "%s", output->reason);
        end(d, job, &why);
    }
}

static void on_want(struct dispatch *d, struct member *worker, const Pb__WantRows *want,
                    uint64_t now) {
    struct job *job = find(d, worker, want->key);
    if (job && job->feed)
        supply_want(&d->supply, job->feed, want, now);
}

static void on_encoded(struct dispatch *d, struct member *encoder, Pb__EncodedTile *piece,
                       uint64_t now) {
    struct tile *tile = batcher_encoded(&d->batcher, encoder, piece, now);
    if (tile)
        supply_encoded(&d->supply, tile, piece, now);
}

static void on_load(struct dispatch *d, struct member *from, const Pb__Load *load, uint64_t now) {
    pool_report(&d->pool, from, load, now);
    from->hold = load->hold;
    if (from->hold == PB__HOLDER__HOLD_OTHERS)
        placement_vacate(d, from);
}

struct member *dispatch_join(struct dispatch *d, const Pb__Hello *hello, void *link, uint64_t now) {
    struct member *member = pool_join(&d->pool, hello, link);
    advance(d, now);
    return member;
}

uint32_t dispatch_drain(struct dispatch *d, const char *id, bool undo) {
    Pb__Drain body = PB__DRAIN__INIT;
    body.undo = undo;
    uint32_t count = 0;
    struct member *member;
    TAILQ_FOREACH(member, &d->pool.members, entry) {
        if (member->state == MEMBER_GONE || strcmp(member->hello->id, id) != 0)
            continue;
        if (!undo && member->state == MEMBER_READY)
            pool_set_state(&d->pool, member, MEMBER_SET_ASIDE);
        d->config.actions.send(member->link, LINK_MESSAGE_OF(DRAIN, drain, &body));
        count++;
    }
    return count;
}

void dispatch_receive(struct dispatch *d, struct member *from, Pb__Message *message, uint64_t now) {
    switch (message->body_case) {
    case PB__MESSAGE__BODY_STEP:
        for (size_t i = 0; i < message->step->n_outputs; i++)
            on_output(d, from, message->step->outputs[i], now);
        pool_report(&d->pool, from, message->step->load, now);
        break;
    case PB__MESSAGE__BODY_WANT_ROWS:
        on_want(d, from, message->want_rows, now);
        break;
    case PB__MESSAGE__BODY_HOLDS:
        for (size_t i = 0; i < message->holds->n_conversations; i++)
            placement_note_holder(d, message->holds->conversations[i], from);
        break;
    case PB__MESSAGE__BODY_ENCODED_TILE:
        on_encoded(d, from, message->encoded_tile, now);
        break;
    case PB__MESSAGE__BODY_ENCODE_FAILED:
        batcher_refused(&d->batcher, from, message->encode_failed, now);
        break;
    case PB__MESSAGE__BODY_LOAD:
        on_load(d, from, message->load, now);
        break;
    case PB__MESSAGE__BODY_DRAINING:
        pool_set_state(&d->pool, from,
                       message->draining->staying ? MEMBER_SET_ASIDE : MEMBER_LEAVING);
        break;
    case PB__MESSAGE__BODY_RESUMED:
        pool_set_state(&d->pool, from, MEMBER_READY);
        break;
    default:
        break;
    }
    advance(d, now);
}

void dispatch_leave(struct dispatch *d, struct member *member, const char *reason, bool died,
                    uint64_t now) {
    pool_counters(&d->pool, member->hello->role)->lost += died;
    batcher_lost(&d->batcher, member, died, now);
    isolation_forget(&d->isolation, member);
    for (struct job *job = TAILQ_FIRST(&d->placed), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        if (job->worker != member)
            continue;
        struct error verdict;
        bool guilty = died && isolation_blame(&d->isolation, &job->suspicion, job == d->on_trial,
                                              &verdict) != ST_OK;
        job->displaced = true;
        job->moved_at = now;
        placement_undo(d, job);
        if (guilty)
            end(d, job, &verdict);
    }
    pool_leave(&d->pool, member, reason);
    advance(d, now);
}

bool dispatch_send_rows(struct dispatch *d) {
    bool more = supply_send(&d->supply);
    /* An ending leaves the loop a reply to write. */
    for (struct job *job; (job = (struct job *)supply_finished(&d->supply)); more = true)
        end(d, job, NULL);
    return more;
}

/* The pool that the job waits for and that has no ready member to take it, if there is one. */
static Pb__Role missing_pool(const struct dispatch *d, const struct job *job,
                             const struct gauges *ready) {
    if (!job->worker && !job->spec.encode_only && !pool_fits_any(&d->pool, job_needs(job)))
        return PB__ROLE__ROLE_WORKER;
    if (!ready->encoders && job->spec.prompt->n_pictures &&
        (supply_is_queued(job->feed) || is_suspect(&job->suspicion)))
        return PB__ROLE__ROLE_ENCODER;
    return PB__ROLE__ROLE_UNKNOWN;
}

static bool is_queued(const struct job *job) {
    if (job->paused || !awaits_token(job))
        return false;
    if (job->feed && supply_is_queued(job->feed))
        return true;
    return job->worker ? job->worker->load.waiting > 0 : !job->spec.encode_only;
}

static enum status check_waits(const struct dispatch *d, struct job *job,
                               const struct gauges *ready, uint64_t now, struct error *err) {
    Pb__Role missing = missing_pool(d, job, ready);
    if (!missing)
        job->served_at = now;
    if (job->feed)
        job->moved_at = MAX(job->moved_at, supply_encoded_at(job->feed));
    if (missing || job->paused)
        job->moved_at = now;
    bool overdue = now - job->served_at > d->config.pool_wait_ns;
    if (overdue && missing == PB__ROLE__ROLE_WORKER && ready->workers)
        TRY(check_abilities(d, job->spec.settings, err));
    if (overdue && missing == PB__ROLE__ROLE_WORKER && ready->workers)
        return error_set(err, ST_UNAVAILABLE,
                         "no worker with a context of %zu tokens became ready within "
                         "--pool-wait-timeout (%g s)",
                         job_needs(job).context, clock_seconds(d->config.pool_wait_ns));
    if (overdue)
        return error_set(err, ST_UNAVAILABLE,
                         "no %s became ready within --pool-wait-timeout (%g s)",
                         pool_role_name(missing), clock_seconds(d->config.pool_wait_ns));
    if (now - job->moved_at > d->config.queue_wait_ns && is_queued(job))
        return error_set(err, ST_BUSY, "the request waited longer than --queue-timeout (%g s)",
                         clock_seconds(d->config.queue_wait_ns));
    return ST_OK;
}

void dispatch_tick(struct dispatch *d, uint64_t now) {
    pool_tick(&d->pool, now);
    struct gauges ready = {0};
    pool_gauges(&d->pool, &ready);
    struct job_list *lists[] = {&d->placed, &d->unplaced, &d->suspects, &d->encodings};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (struct job *job = TAILQ_FIRST(lists[i]), *next; job; job = next) {
            next = TAILQ_NEXT(job, entry);
            struct error why;
            if (check_waits(d, job, &ready, now, &why) != ST_OK)
                end(d, job, &why);
        }
    }
    advance(d, now);
}
