#include "router/dispatch/pool.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum {
    GONE_MEMBERS_KEPT = 32,
    PROMPT_TOKENS_A_SEQUENCE = 256, /* so many to prefill weigh as much as a running sequence */
};

#define REST_NS (100 * NS_PER_MS)
#define SPEED_KEPT_NS (10 * NS_PER_S)
#define SPEED_DECAY 0.9 /* at each measurement */
#define SPEED_NOISE 2.0 /* equal members differ by up to this factor with their batch sizes */

const char *pool_role_name(Pb__Role role) {
    return role == PB__ROLE__ROLE_ENCODER ? "encoder" : "worker";
}

enum status pool_check_hello(const Pb__Hello *hello, const char *fingerprint, uint32_t row_width,
                             struct error *err) {
    if (strcmp(hello->fingerprint, fingerprint) != 0)
        return error_set(err, ST_INVALID,
                         "the router serves another model: its fingerprint is %.12s, and this "
                         "%s's is %.12s",
                         fingerprint, pool_role_name(hello->role), hello->fingerprint);
    bool has_capacity = hello->role == PB__ROLE__ROLE_ENCODER
                            ? hello->max_batch_patches && hello->batch_slots
                            : hello->max_model_len && hello->max_num_seqs;
    if (!has_capacity)
        return error_set(err, ST_INVALID, "the %s announced no capacity",
                         pool_role_name(hello->role));
    if (hello->role == PB__ROLE__ROLE_ENCODER && hello->row_width != row_width)
        return error_set(err, ST_INVALID, "the encoder's rows have %u values, and the model's %u",
                         hello->row_width, row_width);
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

static void find_limits(struct pool *pool) {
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
    if (old->hello->pid == member->hello->pid &&
        strcmp(old->hello->host, member->hello->host) == 0) {
        member->load = old->load;
        member->has_reported = old->has_reported;
    }
    forget(pool, old);
}

struct member *pool_join(struct pool *pool, const Pb__Hello *hello, void *link) {
    struct member *member = xmalloc(sizeof *member);
    *member = (struct member){.hello = copy_hello(hello), .link = link, .serial = ++pool->joins};
    succeed(pool, member);
    TAILQ_INSERT_TAIL(&pool->members, member, entry);
    if (hello->role == PB__ROLE__ROLE_ENCODER)
        pool->row_width = hello->row_width;
    find_limits(pool);
    return member;
}

void pool_set_state(struct pool *pool, struct member *member, enum member_state state) {
    member->state = state;
    find_limits(pool);
}

void pool_leave(struct pool *pool, struct member *member, const char *reason) {
    pool_set_state(pool, member, MEMBER_GONE);
    member->link = NULL;
    member->load.backlog = member->load.running = member->load.waiting =
        member->load.kv_pages_used = 0;
    free(member->last_exit);
    member->last_exit = xstrdup(reason);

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

static void measure(struct member *member, uint64_t spent_us, uint64_t units, uint64_t now) {
    if (!spent_us && !units)
        return;
    member->spent_ns = member->spent_ns * SPEED_DECAY + (double)(spent_us * NS_PER_US);
    member->units = member->units * SPEED_DECAY + (double)units;
    member->measured_at = now;
}

static void count_steps(struct metrics *m, struct member *worker, const Pb__Load *before,
                        const Pb__Load *load, uint64_t now) {
    uint64_t steps = growth(before->steps, load->steps);
    m->steps += steps;
    m->preemptions += growth(before->preemptions, load->preemptions);
    m->expert_blocks += growth(before->expert_blocks, load->expert_blocks);
    m->experts_touched += growth(before->experts_touched, load->experts_touched);
    /* A step with a prompt in it says more about the prompt than about the worker. */
    if (steps && !before->backlog && load->running <= before->running)
        measure(worker, growth(before->busy_us, load->busy_us), steps, now);
}

void pool_report(struct pool *pool, struct member *member, const Pb__Load *load, uint64_t now) {
    /* What it did before it met this router would show as a burst. */
    const Pb__Load *before = member->has_reported ? &member->load : load;
    pool_counters(pool, member->hello->role)->busy_us += growth(before->busy_us, load->busy_us);
    if (member->hello->role == PB__ROLE__ROLE_ENCODER) {
        measure(member, growth(before->busy_us, load->busy_us), growth(before->done, load->done),
                now);
        member->for_others = load->backlog - MIN(load->backlog, member->patches);
    } else {
        count_steps(pool->metrics, member, before, load, now);
        uint32_t all = load->running + load->waiting;
        member->for_others = all - MIN(all, member->running);
    }
    member->load = *load;
    member->load.base = (ProtobufCMessage){0};
    member->has_reported = true;
    member->unreported = 0;
}

void pool_rest(struct member *member, uint64_t now) {
    member->rests_until = now + REST_NS;
}

void pool_tick(struct pool *pool, uint64_t now) {
    struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry) {
        if (now >= member->rests_until)
            member->rests_until = 0;
        if (!member->running && now - member->measured_at > SPEED_KEPT_NS)
            member->spent_ns = member->units = 0;
    }
}

struct pool_counters *pool_counters(const struct pool *pool, Pb__Role role) {
    return role == PB__ROLE__ROLE_ENCODER ? &pool->metrics->encoders : &pool->metrics->workers;
}

uint32_t pool_count_ready(const struct pool *pool, Pb__Role role) {
    uint32_t count = 0;
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry)
        count += is_ready(member, role);
    return count;
}

bool pool_is_open(const struct member *member, Pb__Role role) {
    return is_ready(member, role) && !member->rests_until && !member->held_here &&
           member->hold != PB__HOLDER__HOLD_OTHERS;
}

bool pool_fits(const struct member *member, struct needs needs) {
    return needs.context <= member->hello->max_model_len &&
           !(needs.abilities & ~member->hello->abilities);
}

bool pool_fits_any(const struct pool *pool, struct needs needs) {
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry)
        if (is_ready(member, PB__ROLE__ROLE_WORKER) && pool_fits(member, needs))
            return true;
    return false;
}

bool pool_is_idle(const struct member *member) {
    return !member->running && !member->load.running && !member->load.waiting;
}

uint64_t pool_work(const struct member *member) {
    bool is_encoder = member->hello->role == PB__ROLE__ROLE_ENCODER;
    return member->for_others + (is_encoder ? member->patches : member->running);
}

double pool_pace(const struct member *member) {
    return member->units > 0 ? member->spent_ns / member->units : 0;
}

static double best_pace(const struct pool *pool, Pb__Role role) {
    double best = 0;
    const struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry) {
        double pace = is_ready(member, role) ? pool_pace(member) : 0;
        if (pace > 0 && (best == 0 || pace < best))
            best = pace;
    }
    return best;
}

static double slowness(const struct member *member, double best) {
    return best > 0 ? MAX(1, pool_pace(member) / best / SPEED_NOISE) : 1;
}

double pool_slowness(const struct pool *pool, const struct member *member) {
    return slowness(member, best_pace(pool, member->hello->role));
}

/* In proportion to the time that one more request would take there, at equal speed. */
static double crowding(const struct member *worker, size_t n_tokens) {
    double sequences = (double)pool_work(worker) + 1;
    double to_prefill = (double)(worker->load.backlog + worker->unreported + n_tokens);
    double turns = MAX(1, sequences / worker->hello->max_num_seqs);
    return (sequences + to_prefill / PROMPT_TOKENS_A_SEQUENCE) * turns;
}

double pool_time_at(const struct pool *pool, const struct member *worker, size_t n_tokens) {
    return crowding(worker, n_tokens) * pool_slowness(pool, worker);
}

struct member *pool_pick_worker(const struct pool *pool, size_t n_tokens, struct needs needs) {
    double pace = best_pace(pool, PB__ROLE__ROLE_WORKER), soonest = 0;
    struct member *best = NULL, *member;
    TAILQ_FOREACH(member, &pool->members, entry) {
        if (!pool_is_open(member, PB__ROLE__ROLE_WORKER) || !pool_fits(member, needs))
            continue;
        double time = crowding(member, n_tokens) * slowness(member, pace);
        if (!best || time < soonest) {
            best = member;
            soonest = time;
        }
    }
    return best;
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
