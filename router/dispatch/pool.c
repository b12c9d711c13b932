#include "router/dispatch/pool.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { GONE_MEMBERS_KEPT = 32 };

const char *pool_role_name(Pb__Role role) {
    return role == PB__ROLE__ROLE_ENCODER ? "encoder" : "worker";
}

enum status pool_check_hello(const Pb__Hello *hello, const char *fingerprint, struct error *err) {
    if (strcmp(hello->fingerprint, fingerprint) != 0)
        return error_set(err, ST_INVALID,
                         "the router serves another model: its fingerprint is %.12s, and this "
                         "%s's is %.12s",
                         fingerprint, pool_role_name(hello->role), hello->fingerprint);
    bool has_capacity = hello->role == PB__ROLE__ROLE_ENCODER
                            ? hello->max_batch_patches && hello->batch_slots && hello->row_width
                            : hello->max_model_len && hello->max_num_seqs;
    if (!has_capacity)
        return error_set(err, ST_INVALID, "the %s announced no capacity",
                         pool_role_name(hello->role));
    return ST_OK;
}

void pool_init(struct pool *pool, struct metrics *metrics) {
    *pool = (struct pool){.metrics = metrics};
    TAILQ_INIT(&pool->members);
}

static void forget(struct pool *pool, struct member *member) {
    TAILQ_REMOVE(&pool->members, member, entry);
    pb__hello__free_unpacked(member->hello, NULL);
    free(member->last_exit);
    free(member);
}

void pool_free(struct pool *pool) {
    for (struct member *member = TAILQ_FIRST(&pool->members), *next; member; member = next) {
        next = TAILQ_NEXT(member, entry);
        forget(pool, member);
    }
}

static bool is_ready(const struct member *member, Pb__Role role) {
    return member->state == MEMBER_READY && member->hello->role == role;
}

static void measure(struct pool *pool) {
    uint32_t tokens = UINT32_MAX, patches = UINT32_MAX;
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry) {
        const Pb__Hello *hello = member->hello;
        if (is_ready(member, PB__ROLE__ROLE_WORKER))
            tokens = MIN(tokens, hello->max_model_len);
        if (is_ready(member, PB__ROLE__ROLE_ENCODER))
            patches = MIN(patches, MAX(hello->max_tile_patches, hello->max_batch_patches));
    }
    if (tokens != UINT32_MAX)
        pool->max_model_len = tokens;
    if (patches != UINT32_MAX)
        pool->max_tile_patches = patches;
}

static Pb__Hello *copy_hello(const Pb__Hello *hello) {
    uint8_t *bytes = xmalloc(pb__hello__get_packed_size(hello));
    Pb__Hello *copy = pb__hello__unpack(NULL, pb__hello__pack(hello, bytes), bytes);
    free(bytes);
    return copy;
}

static void succeed(struct pool *pool, struct member *member) {
    struct member *old;
    TAILQ_FOREACH(old, &pool->members, entry)
        if (old->state == MEMBER_GONE && strcmp(old->hello->id, member->hello->id) == 0)
            break;
    if (!old)
        return;
    member->last_exit = old->last_exit;
    old->last_exit = NULL;
    /* A process that dials again still counts from its start. */
    if (old->hello->pid == member->hello->pid && strcmp(old->hello->host, member->hello->host) == 0)
        member->load = old->load;
    forget(pool, old);
}

struct member *pool_join(struct pool *pool, const Pb__Hello *hello, void *link) {
    struct member *member = xmalloc(sizeof *member);
    *member = (struct member){.hello = copy_hello(hello), .link = link, .serial = ++pool->joins};
    succeed(pool, member);
    TAILQ_INSERT_TAIL(&pool->members, member, entry);
    if (hello->role == PB__ROLE__ROLE_ENCODER)
        pool->row_width = hello->row_width;
    measure(pool);
    return member;
}

void pool_leave(struct pool *pool, struct member *member, const char *reason) {
    member->state = MEMBER_GONE;
    member->link = NULL;
    member->load.running = member->load.waiting = member->load.kv_pages_used = 0;
    free(member->last_exit);
    member->last_exit = xstrdup(reason);
    measure(pool);

    struct member *oldest = NULL;
    int gone = 0;
    TAILQ_FOREACH(member, &pool->members, entry)
        if (member->state == MEMBER_GONE && gone++ == 0)
            oldest = member;
    if (gone > GONE_MEMBERS_KEPT)
        forget(pool, oldest);
}

/* A total that fell belongs to a new process with an old one's name and pid, as in a container. */
static uint64_t growth(uint64_t before, uint64_t now) {
    return now >= before ? now - before : now;
}

void pool_report(struct pool *pool, struct member *member, const Pb__Load *load) {
    struct metrics *m = pool->metrics;
    const Pb__Load *before = &member->load;
    if (member->hello->role == PB__ROLE__ROLE_ENCODER) {
        m->encoder_busy_us += growth(before->busy_us, load->busy_us);
    } else {
        m->worker_busy_us += growth(before->busy_us, load->busy_us);
        m->steps += growth(before->steps, load->steps);
        m->preemptions += growth(before->preemptions, load->preemptions);
        m->expert_blocks += growth(before->expert_blocks, load->expert_blocks);
        m->experts_touched += growth(before->experts_touched, load->experts_touched);
        uint32_t all = load->running + load->waiting;
        member->for_others = all - MIN(all, member->running);
    }
    member->load = *load;
    member->load.base = (ProtobufCMessage){0};
}

uint32_t pool_count_ready(const struct pool *pool, Pb__Role role) {
    uint32_t count = 0;
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry)
        count += is_ready(member, role);
    return count;
}

/* How full it would be with one more request. */
static double worker_load(const struct member *worker) {
    return (1.0 + worker->running + worker->for_others) / worker->hello->max_num_seqs;
}

struct member *pool_pick_worker(const struct pool *pool, uint64_t except) {
    struct member *best = NULL, *member;
    TAILQ_FOREACH(member, &pool->members, entry)
        if (is_ready(member, PB__ROLE__ROLE_WORKER) && member->serial != except &&
            (!best || worker_load(member) < worker_load(best)))
            best = member;
    return best;
}

bool pool_has_slot(const struct member *member) {
    return is_ready(member, PB__ROLE__ROLE_ENCODER) && member->batches < member->hello->batch_slots;
}

void pool_gauges(const struct pool *pool, struct gauges *g) {
    g->encoders = pool_count_ready(pool, PB__ROLE__ROLE_ENCODER);
    g->workers = pool_count_ready(pool, PB__ROLE__ROLE_WORKER);
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry) {
        if (member->state == MEMBER_GONE || member->hello->role != PB__ROLE__ROLE_WORKER)
            continue;
        g->requests_running += member->load.running;
        g->requests_waiting += member->load.waiting;
        g->kv_pages_used += member->load.kv_pages_used;
        g->kv_pages += member->hello->kv_pages;
    }
}
