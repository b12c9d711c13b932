/* supervisor.h: keeps a router and its members running until a signal stops them. Main thread of
 * a process that has no other. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

enum { JOB_MAX_ARGS = 8 };

struct job {
    const char *role;             /* "router", "encoder" or "worker" */
    char *member_id;              /* NULL for the router */
    char *argv[JOB_MAX_ARGS + 1]; /* as child_start takes it */
};

struct supervision {
    const struct job *jobs; /* the router, then the members */
    size_t n_jobs;
    double drain_seconds; /* that the router may take to finish its requests */
    /* Asked often until it first says yes. Before then, any death is fatal; after, the job is
     * started again, with a pause that grows while it keeps dying. */
    bool (*is_ready)(void *context);
    void *context;
};

/* Holds back SIGTERM, SIGINT and SIGHUP for supervisor_run. Call it before making anything that
 * must be cleaned up. */
void supervisor_hold_signals(void);

/* Starts every job at once. The first signal stops the router and then the members, and gives
 * ST_OK if all end cleanly; a second kills them. No child outlives the call. */
enum status supervisor_run(const struct supervision *plan, struct error *err);
