#include "router/dispatch/affinity.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "router/cache/memo.h"

/* Much busier: by more than this factor and then so many sequences. */
#define TOLERATED_FACTOR 1.5
#define TOLERATED_SEQUENCES 2

struct affinity {
    struct memo *serials; /* never reused, so a worker that has gone is simply not found */
};

struct affinity *affinity_new(void) {
    struct affinity *a = xmalloc(sizeof *a);
    a->serials = memo_new(sizeof(uint64_t), sizeof(uint64_t), AFFINITY_CONVERSATIONS);
    return a;
}

void affinity_free(struct affinity *a) {
    memo_free(a->serials);
    free(a);
}

void affinity_note(struct affinity *a, uint64_t conversation, const struct member *worker) {
    if (conversation)
        memo_put(a->serials, &conversation, &worker->serial);
}

static struct member *holder_of(struct affinity *a, const struct pool *pool,
                                uint64_t conversation) {
    const void *serial = memo_get(a->serials, &conversation);
    struct member *member;
    TAILQ_FOREACH(member, &pool->members, entry)
        if (serial && memcmp(serial, &member->serial, sizeof member->serial) == 0)
            break;
    return member && pool_is_open(member, PB__ROLE__ROLE_WORKER) ? member : NULL;
}

static bool is_full(const struct member *worker) {
    return pool_work(worker) >= worker->hello->max_num_seqs;
}

struct member *affinity_pick_worker(struct affinity *a, const struct pool *pool,
                                    uint64_t conversation, size_t n_tokens, struct needs needs) {
    struct member *best = pool_pick_worker(pool, n_tokens, needs);
    struct member *holder = holder_of(a, pool, conversation);
    if (!holder || !pool_fits(holder, needs) || (is_full(holder) && !is_full(best)))
        return best;
    /* The holder is spared the prompt, so a long one is worth a longer wait. */
    double limit = TOLERATED_FACTOR * pool_time_at(pool, best, n_tokens) + TOLERATED_SEQUENCES;
    return pool_time_at(pool, holder, 0) <= limit ? holder : best;
}
