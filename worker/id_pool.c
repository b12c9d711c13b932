#include "worker/id_pool.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/mem.h"

void id_pool_init(struct id_pool *pool, uint32_t size) {
    *pool = (struct id_pool){.size = size, .free_ids = xcalloc(size, sizeof(uint32_t))};
    for (uint32_t id = size; id-- > 0;)
        id_pool_give(pool, id);
}

void id_pool_fini(struct id_pool *pool) {
    free(pool->free_ids);
}

uint32_t id_pool_take(struct id_pool *pool) {
    assert(pool->n_free > 0);
    return pool->free_ids[--pool->n_free];
}

void id_pool_give(struct id_pool *pool, uint32_t id) {
    assert(pool->n_free < pool->size);
    pool->free_ids[pool->n_free++] = id;
}
