/* scheduler.h: decides what each step runs, whose rows to ask for and who is preempted; the rules
 * are in docs/protocol.md. It has no socket, clock, thread or device, so the same calls always
 * give the same plans. Times are nanoseconds above zero. One thread. */
#pragma once

#include "worker/sequence.h"

#define SCHED_NEVER UINT64_MAX

struct sched_config {
    struct runner_info model;
    uint64_t row_bytes;  /* of embeddings held or asked for from one link, counted as float32 */
    uint32_t max_queued; /* sequences without a slot */
    uint64_t max_queued_bytes; /* of those; a larger one waits alone */
    uint64_t stall_ns;         /* the longest wait for rows or for a reader */
};

/* What the routers must be told. The arguments last only for the call, which must not come back
 * into the scheduler. */
struct sched_sink {
    /* Every request's tokens, then one ending unless it is cancelled. `logits` are the token's,
     * or NULL. */
    void (*output)(void *context, const struct seq_id *id, const Pb__Output *output,
                   const float *logits);
    void (*want_rows)(void *context, const struct seq_id *id, const Pb__WantRows *want);
    void *context;
};

struct sched;

struct sched *sched_new(const struct sched_config *config, const struct sched_sink *sink);
void sched_free(struct sched *s);

/* A link is only a name here. A key that is not known, or for a Submit already known, is stale,
 * and its message is dropped. A wrong message ends its request with FINISH_INVALID. */
void sched_submit(struct sched *s, struct link *link, const Pb__Submit *submit, uint64_t now);
void sched_vocabulary(struct sched *s, const struct link *link, const Pb__Vocabulary *vocabulary);
/* May take the message's bytes. */
void sched_rows(struct sched *s, struct link *link, Pb__Rows *rows, uint64_t now);
void sched_pause(struct sched *s, struct link *link, const Pb__Pause *pause, uint64_t now);
void sched_cancel(struct sched *s, struct link *link, const Pb__Key *key);
void sched_cancel_link(struct sched *s, const struct link *link);
/* While it drains, it refuses every Submit. */
void sched_drain(struct sched *s, bool draining);

/* Ends what has waited too long, asks for rows, and returns the step to launch now, which is
 * valid until the next call here. NULL if there is none: call again after any other call, or at
 * *wake. */
const struct step *sched_plan(struct sched *s, uint64_t now, uint64_t *wake);
/* No step is planned after one with masked samples until it has had its masks. They are due once
 * the tokens before those samples are known, which is while that step runs. */
bool sched_masks_due(const struct sched *s);
/* Writes them as runner_masks takes them. */
void sched_write_masks(struct sched *s, uint32_t *masks);
/* Takes the result of the oldest step in flight. */
void sched_commit(struct sched *s, const struct step_result *result, uint64_t now);

uint32_t sched_in_flight(const struct sched *s);
Pb__Load sched_load(const struct sched *s);
