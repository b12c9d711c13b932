/* pool.h: who the members are, how busy they are, and which should get work. No I/O. */
#pragma once

#include <sys/queue.h>

#include "router/dispatch/job.h"

enum member_state { MEMBER_READY, MEMBER_DRAINING, MEMBER_GONE };

struct member {
    TAILQ_ENTRY(member) entry;
    Pb__Hello *hello;
    void *link;      /* NULL once gone */
    uint64_t serial; /* from 1, never reused */
    enum member_state state;
    char *last_exit; /* why it, or the last member with its id, left; or NULL */
    Pb__Load load;   /* its latest report */

    uint32_t running;    /* this router's requests or tiles */
    uint32_t for_others; /* worker: other routers' requests */
    uint32_t batches;    /* encoder: in flight */
    uint64_t patches;    /* in them */
    bool has_large;      /* one of them is a tile past max_batch_patches */
};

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
enum status pool_check_hello(const Pb__Hello *hello, const char *fingerprint, struct error *err);
const char *pool_role_name(Pb__Role role);

void pool_init(struct pool *pool, struct metrics *metrics);
void pool_free(struct pool *pool);
/* The result is valid until it is given to pool_leave. */
struct member *pool_join(struct pool *pool, const Pb__Hello *hello, void *link);
void pool_leave(struct pool *pool, struct member *member, const char *reason);
/* Adds to the metrics what the member has done since its last report. */
void pool_report(struct pool *pool, struct member *member, const Pb__Load *load);

uint32_t pool_count_ready(const struct pool *pool, Pb__Role role);
/* The least loaded ready worker but the one with serial `except`, or NULL. */
struct member *pool_pick_worker(const struct pool *pool, uint64_t except);
/* Whether the member is a ready encoder that can take another batch. */
bool pool_has_slot(const struct member *member);
void pool_gauges(const struct pool *pool, struct gauges *g);
