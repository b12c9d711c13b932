/* cache_pool.h: counts references to the numbers 0..n-1, which name KV pages or snapshots. One that
 * has a key can still be found after its last release, until it is the longest unused and another
 * is needed. Holds no device memory. One thread. */
#pragma once

#include <stdint.h>

#define POOL_NONE UINT32_MAX

/* The start of a SHA-256. */
struct cache_key {
    uint64_t words[2];
};

struct cache_pool {
    uint32_t size, n_free; /* free: held by nobody, with a key or without */
    struct pool_entry *entries;
    uint32_t *buckets, bucket_mask;
};

void pool_init(struct cache_pool *pool, uint32_t size);
void pool_fini(struct cache_pool *pool);

/* One must be free. It comes held once, and without a key. */
uint32_t pool_take(struct cache_pool *pool);
void pool_hold(struct cache_pool *pool, uint32_t id);
void pool_release(struct cache_pool *pool, uint32_t id);

/* Gives a held entry its key, unless it has one, or another entry has this one. */
void pool_name(struct cache_pool *pool, uint32_t id, struct cache_key key);
uint32_t pool_find(const struct cache_pool *pool, struct cache_key key); /* or POOL_NONE */
