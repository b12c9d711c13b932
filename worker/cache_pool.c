#include "worker/cache_pool.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

/* Free entries form a ring through an extra one at index `size`: those without a key first, and
 * then the others from the longest unused on. */
struct pool_entry {
    struct cache_key key;
    uint32_t refs, previous, next;
    uint32_t next_in_bucket;
    bool named;
};

static void link_before(struct cache_pool *pool, uint32_t id, uint32_t next) {
    struct pool_entry *e = pool->entries;
    e[id].next = next;
    e[id].previous = e[next].previous;
    e[e[id].previous].next = e[next].previous = id;
    pool->n_free++;
}

void pool_init(struct cache_pool *pool, uint32_t size) {
    uint32_t buckets = 1;
    while (buckets < size)
        buckets *= 2;
    *pool = (struct cache_pool){.size = size,
                                .entries = xcalloc((size_t)size + 1, sizeof *pool->entries),
                                .buckets = xmalloc(buckets * sizeof *pool->buckets),
                                .bucket_mask = buckets - 1};
    memset(pool->buckets, 0xFF, buckets * sizeof *pool->buckets);
    pool->entries[size].previous = pool->entries[size].next = size;
    for (uint32_t id = 0; id < size; id++)
        link_before(pool, id, size);
}

void pool_fini(struct cache_pool *pool) {
    free(pool->entries);
    free(pool->buckets);
}

static uint32_t *bucket_of(const struct cache_pool *pool, struct cache_key key) {
    return &pool->buckets[key.words[0] & pool->bucket_mask];
}

void pool_hold(struct cache_pool *pool, uint32_t id) {
    struct pool_entry *e = pool->entries;
    if (e[id].refs++ > 0)
        return;
    e[e[id].previous].next = e[id].next;
    e[e[id].next].previous = e[id].previous;
    pool->n_free--;
}

uint32_t pool_take(struct cache_pool *pool) {
    assert(pool->n_free > 0);
    uint32_t id = pool->entries[pool->size].next;
    struct pool_entry *entry = &pool->entries[id];
    pool_hold(pool, id);
    if (entry->named) {
        uint32_t *at = bucket_of(pool, entry->key);
        while (*at != id)
            at = &pool->entries[*at].next_in_bucket;
        *at = entry->next_in_bucket;
        entry->named = false;
    }
    return id;
}

void pool_release(struct cache_pool *pool, uint32_t id) {
    struct pool_entry *e = pool->entries;
    assert(e[id].refs > 0);
    if (--e[id].refs == 0)
        link_before(pool, id, e[id].named ? pool->size : e[pool->size].next);
}

void pool_name(struct cache_pool *pool, uint32_t id, struct cache_key key) {
    struct pool_entry *entry = &pool->entries[id];
    if (entry->named || pool_find(pool, key) != POOL_NONE)
        return;
    entry->key = key;
    entry->named = true;
    entry->next_in_bucket = *bucket_of(pool, key);
    *bucket_of(pool, key) = id;
}

uint32_t pool_find(const struct cache_pool *pool, struct cache_key key) {
    uint32_t id = *bucket_of(pool, key);
    while (id != POOL_NONE && memcmp(&pool->entries[id].key, &key, sizeof key) != 0)
        id = pool->entries[id].next_in_bucket;
    return id;
}
