/* phase.h: sends a run of a workload's requests, in a closed or an open loop, and waits for them
 * all. Shows its progress if standard error is a terminal. One thread. */
#pragma once

#include "loadtest/client.h"
#include "loadtest/results.h"
#include "loadtest/workload.h"

struct phase {
    const char *title;
    size_t first, count; /* of the workload's requests */
    size_t turns;        /* requests in a conversation, which keeps its place until it ends */
    double seconds;      /* it goes on past `count` until these have passed */
    size_t concurrency;
    /* Requests are due at the workload's times and are timed from then, even if they must wait for
     * room. Otherwise each is sent as soon as there is room, and timed from that. */
    bool open_loop;
};

void phase_run(const struct phase *phase, const struct workload *workload, struct client *client,
               struct results *results);

/* From now on the first SIGINT or SIGTERM only ends the sending, in this phase and any later. */
void phase_catch_signals(void);
bool phase_interrupted(void);
