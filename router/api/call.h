/* call.h: the state of one POST, which call.c, call_jobs.c and call_reply.c share. It belongs to
 * the loop, but for the time that a thread of the pool reads its body. */
#pragma once

#include <stdatomic.h>

#include "router/api/api.h"
#include "router/output/encoding.h"

/* A branch at the dispatcher. */
struct run {
    struct call *call;
    struct branch *branch;
    struct job *job; /* NULL before and after */
    struct job_report report;
    uint64_t last_token_at;
};

struct call {
    struct task task; /* reading the body; later, what an action had to put off */
    struct api *api;
    const char *path;
    const struct dialect *dialect;
    struct http_exchange *exchange;
    const struct http_request *http; /* until the reply starts */
    uint64_t body_bytes;             /* with its prompts, and a reply that is not streamed */
    uint32_t holders;                /* the reply, the task, and each picture being cut */
    atomic_bool gone;                /* also seen by the thread that reads the body */

    struct request request;
    struct error error; /* the first */
    struct run *runs;   /* one for each branch */
    uint32_t n_started, n_running;
    bool tending; /* the task is on its way */
    struct reply reply;
    struct buf whole;
    struct encoding encoding;

    uint64_t arrived_at, planned_at, first_token_at;
    uint32_t queue_us, prefill_us;
};

/* ---- call.c ---- */

void call_release(struct call *c);
/* Counts more bytes against the call, whether or not they fit. Returns all that is in use. */
uint64_t call_count_bytes(struct call *c, uint64_t bytes);

/* ---- call_jobs.c ---- */

/* Runs the branches, if there are any, and concludes the call when they have ended. */
void call_run(struct call *c);
/* Ends every job. The call may be gone afterwards. */
void call_cancel(struct call *c);
void call_resume(struct call *c);

/* ---- call_reply.c ---- */

/* Writes what is new in a branch to the stream, or with NULL the whole reply. */
void call_write(struct call *c, struct branch *branch);
/* Ends the exchange with what has been written, or with c->error, and releases the call. */
void call_conclude(struct call *c);
