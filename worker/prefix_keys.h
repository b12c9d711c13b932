/* prefix_keys.h: what a sequence is known by in the prefix cache. The key of a prefix covers the
 * salt, and each token's id, its position and the content of any picture that it is a row of.
 * One thread. */
#pragma once

#include "proto/tessera.pb-c.h"
#include "worker/cache_pool.h"
#include "worker/runner.h"

enum { CONTENT_BYTES = 32, MAX_SALT_BYTES = 64 };

struct seq;

struct prefix_keys {
    struct cache_key *chain; /* of the first 0, 1, 2... pages */
    uint32_t n_chained;
    uint32_t limit;  /* no longer prefix has a key; 0 without a cache */
    uint32_t *marks; /* lengths at which turns and tiles end, ascending */
    uint32_t n_marks;
    uint32_t first_turn, last_turn, last_picture; /* where each ends; 0 if there is none */
    uint32_t offered;                             /* the prefix that others wait for; or 0 */
};

/* For a Submit that has passed its check. Returns the bytes that the keys take. */
size_t prefix_keys_init(struct prefix_keys *keys, const Pb__Submit *submit, uint32_t max_len,
                        const struct runner_info *model);
void prefix_keys_fini(struct prefix_keys *keys);
/* Of the first `len` tokens, which must be known to the host and within the limit. */
struct cache_key prefix_key(struct seq *seq, uint32_t len);
