/* affinity.h: which worker last had each conversation, and whether to go back to it. No I/O.
 *
 * Conversation 0 is none. A conversation that is not known goes by load alone, however much of its
 * prompt it shares with others. */
#pragma once

#include "router/dispatch/pool.h"

enum { AFFINITY_CONVERSATIONS = 1 << 14 }; /* the most recent are remembered */

struct affinity;

struct affinity *affinity_new(void);
void affinity_free(struct affinity *a);
void affinity_note(struct affinity *a, uint64_t conversation, const struct member *worker);
/* As pool_pick_worker, but the conversation's own worker unless that is much busier. */
struct member *affinity_pick_worker(struct affinity *a, const struct pool *pool,
                                    uint64_t conversation, size_t n_tokens, struct needs needs);
