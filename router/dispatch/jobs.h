/* jobs.h: the dispatcher's state, which dispatch.c and placement.c share. */
#pragma once

#include "router/dispatch/affinity.h"
#include "router/dispatch/dispatch.h"
#include "router/dispatch/supply.h"

enum { JOB_BUCKETS = 4096 };

TAILQ_HEAD(job_list, job);

struct job {
    struct job_spec spec; /* first, to find the job by */
    LIST_ENTRY(job) bucket;
    TAILQ_ENTRY(job) entry;
    struct job_list *list;
    struct row_sink sink;
    struct member *worker; /* NULL unless it is placed */
    struct feed *feed;     /* NULL without spans */
    uint32_t *tokens;      /* the prompt, then what has been generated */
    size_t n_tokens, tokens_capacity;
    size_t n_submitted; /* of them, to its worker */
    struct suspicion suspicion;
    uint64_t moved_at;  /* when it last got a token or rows, or had no reason to */
    uint64_t served_at; /* when no pool that it waits for was last empty */
    bool paused;
    bool displaced; /* a worker had it, and was lost or needed for a trial */
};

struct dispatch {
    struct dispatch_config config;
    struct pool pool;
    struct batcher batcher;
    struct supply supply;
    struct affinity *affinity;
    struct isolation isolation; /* of workers */
    struct job *on_trial;       /* among the placed; or NULL */
    struct job_list placed, unplaced, suspects, encodings;
    uint64_t last_job;
    LIST_HEAD(, job) buckets[JOB_BUCKETS];
};

static inline uint32_t job_generated(const struct job *job) {
    return (uint32_t)job->n_tokens - job->spec.prompt->n_tokens;
}

static inline uint32_t abilities_for(const Pb__Submit *settings) {
    return (settings->readout ? PB__ABILITY__ABILITY_READOUT : 0) |
           (settings->bidirectional ? PB__ABILITY__ABILITY_BIDIRECTIONAL : 0) |
           (settings->grammar.len ? PB__ABILITY__ABILITY_GRAMMAR : 0);
}

static inline struct needs job_needs(const struct job *job) {
    const struct job_spec *spec = &job->spec;
    size_t asked = (size_t)spec->prompt->n_tokens + spec->settings->max_tokens;
    return (struct needs){spec->open_ended && !spec->settings->readout ? job->n_tokens + 1 : asked,
                          abilities_for(spec->settings)};
}

/* ---- placement.c: which worker has each job ---- */

/* To the back of a list, or with NULL to none. */
void placement_file(struct job *job, struct job_list *list);
/* Gives jobs to workers, and begins the next trial, as far as it can. */
void placement_start(struct dispatch *d, uint64_t now);
/* For a job that its worker no longer has. It waits for another. */
void placement_undo(struct dispatch *d, struct job *job);
/* The same, after telling the worker. */
void placement_cancel(struct dispatch *d, struct job *job);
/* Takes every job off a worker that is needed for a trial. */
void placement_vacate(struct dispatch *d, const struct member *worker);
/* Tells the job's worker whether it is paused. */
void placement_send_pause(struct dispatch *d, struct job *job);
/* The worker has been sent the conversation, by this router or another. */
void placement_note_holder(struct dispatch *d, uint64_t conversation, const struct member *worker);
/* After each token: enough of them alone clear a suspect. */
void placement_note_token(struct dispatch *d, struct job *job);
