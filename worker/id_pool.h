/* id_pool.h: hands out the numbers 0..n-1, which name KV pages or sequence slots. Holds no device
 * memory. One thread. */
#pragma once

#include <stdint.h>

struct id_pool {
    uint32_t size, n_free;
    uint32_t *free_ids;
};

void id_pool_init(struct id_pool *pool, uint32_t size);
void id_pool_fini(struct id_pool *pool);
/* One must be free. */
uint32_t id_pool_take(struct id_pool *pool);
void id_pool_give(struct id_pool *pool, uint32_t id);
