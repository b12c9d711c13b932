/* pool.h: who the members are, how busy they are, and which should get work. No I/O. */
#pragma once

#include <sys/queue.h>

#include "router/dispatch/job.h"

enum member_state {
    MEMBER_READY,
    MEMBER_SET_ASIDE, /* it finishes its work and stays */
    MEMBER_LEAVING,   /* it finishes its work and exits */
    MEMBER_GONE,
};

struct member {
    TAILQ_ENTRY(member) entry;
    Pb__Hello *hello;
    void *link;      /* NULL once gone */
    uint64_t serial; /* from 1, never reused */
    enum member_state state;
    char *last_exit; /* why it, or the last member with its id, left; or NULL */
    Pb__Load load;   /* its latest report */
    bool has_reported;

    uint32_t running;     /* this router's requests or tiles */
    uint64_t for_others;  /* other routers' requests or patches */
    uint64_t unreported;  /* worker: tokens submitted since that report */
    uint64_t rests_until; /* after it turned work down; or 0 */
    Pb__Holder hold;      /* whose suspects it is kept for, by its own word */
    bool held_here;       /* this router has asked for it */
    bool has_vocabulary;  /* worker: it has been sent */

    /* Its recent speed: the time that so many decode steps, or patches, took. */
    double spent_ns, units;
    uint64_t measured_at;

    uint32_t batches; /* encoder: in flight */
    uint64_t patches; /* in them */
    bool has_large;   /* one of them is a tile past max_batch_patches */
};

/* What a job asks of its worker. */
struct needs {
    size_t context;     /* the least max_model_len */
    uint32_t abilities; /* bits of Pb__Ability */
};

#define NO_NEEDS ((struct needs){0})

struct pool {
    TAILQ_HEAD(, member) members; /* with the last few that have gone */
    struct metrics *metrics;
    uint64_t joins;
    /* These outlast the members that gave them; 0 until there has been one. */
    uint32_t max_model_len;    /* the shortest of any worker */
    uint32_t max_tile_patches; /* the least of any encoder */
    uint32_t row_width;        /* the encoders' */
};

/* Why a member may not join, if so. Any thread. */
enum status pool_check_hello(const Pb__Hello *hello, const char *fingerprint, uint32_t row_width,
                             struct error *err);
const char *pool_role_name(Pb__Role role);

void pool_init(struct pool *pool, struct metrics *metrics);
void pool_free(struct pool *pool);
/* The result is valid until it is given to pool_leave. */
struct member *pool_join(struct pool *pool, const Pb__Hello *hello, void *link);
void pool_leave(struct pool *pool, struct member *member, const char *reason);
void pool_set_state(struct pool *pool, struct member *member, enum member_state state);
/* Adds to the metrics what the member has done since its last report. */
void pool_report(struct pool *pool, struct member *member, const Pb__Load *load, uint64_t now);
/* Keeps work away for a moment from a member that is full. */
void pool_rest(struct member *member, uint64_t now);
/* Ends rests, and forgets old speeds, so that a member that seemed slow is tried again. */
void pool_tick(struct pool *pool, uint64_t now);

struct pool_counters *pool_counters(const struct pool *pool, Pb__Role role);
uint32_t pool_count_ready(const struct pool *pool, Pb__Role role);
/* Whether it is ready, and neither resting nor held. */
bool pool_is_open(const struct member *member, Pb__Role role);
bool pool_fits(const struct member *member, struct needs needs);
/* Whether they fit some ready worker. */
bool pool_fits_any(const struct pool *pool, struct needs needs);
/* Whether it has nothing from any router. */
bool pool_is_idle(const struct member *member);
/* A worker's requests or an encoder's patches, from all routers. */
uint64_t pool_work(const struct member *member);
/* Its time for a step or a patch, in ns; 0 if unknown. */
double pool_pace(const struct member *member);
/* How many times slower than the best of its pool the member surely is; at least 1. */
double pool_slowness(const struct pool *pool, const struct member *member);
/* In proportion to the time that one more request would take there: 1 at an idle worker. */
double pool_time_at(const struct pool *pool, const struct member *worker, size_t n_tokens);
/* Of the open workers that the needs fit, the one to finish this prompt soonest; or NULL. */
struct member *pool_pick_worker(const struct pool *pool, size_t n_tokens, struct needs needs);
void pool_gauges(const struct pool *pool, struct gauges *g);
