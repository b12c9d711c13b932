/* isolation.h: finds the request that kills members, without blaming those that were beside it.
 *
 * A request present at two deaths is a suspect. One member of the pool is then held: no router
 * gives it other work, and once it has answered that it is empty, suspects are tried on it one at a
 * time. Only deaths during such a trial count against a request. No I/O. */
#pragma once

#include "router/dispatch/pool.h"

enum { DEATHS_TO_SUSPECT = 2, DEATHS_TO_FAIL = 3 };

/* One request's record with one pool. Starts as {0}, and so is it cleared. */
struct suspicion {
    uint32_t deaths;
    uint32_t deaths_alone; /* in a row, with no progress between them */
};

static inline bool is_suspect(const struct suspicion *s) {
    return s->deaths >= DEATHS_TO_SUSPECT;
}

/* Set the first group of fields and leave the rest zero. */
struct isolation {
    const struct dispatch_config *config;
    struct pool *pool;
    Pb__Role role;
    uint64_t patience_ns; /* for an idle member, before a busy one is held */

    struct member *held; /* or NULL */
    uint64_t sought_at;  /* 0 unless a member is being sought */
};

/* Fails with ST_INVALID once the request has been found guilty. */
enum status isolation_blame(const struct isolation *iso, struct suspicion *s, bool alone,
                            struct error *verdict);
/* Between trials: holds a member while suspects wait, and lets it go when none does. The
 * next suspect's needs must fit that member. */
void isolation_update(struct isolation *iso, bool suspects_wait, struct needs needs, uint64_t now);
/* Whether a trial may begin on the member that is held. */
bool isolation_is_ready(const struct isolation *iso);
/* For any member that leaves. */
void isolation_forget(struct isolation *iso, const struct member *member);
