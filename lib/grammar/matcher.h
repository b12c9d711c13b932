/* matcher.h: follows one sequence through a grammar, token by token, and says which tokens may come
 * next. Where it stands depends only on the grammar and the tokens, so replaying them rebuilds it.
 *
 * A pool holds one vocabulary, and what its matchers have learnt of each grammar, within a fixed
 * size. A pool and its matchers belong to one thread at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

struct matcher_pool;
struct matcher;

/* `vocabulary` comes from vocabulary_pack, and is checked and copied. `n_tokens` is the width of
 * the model's logits. NULL on failure. */
struct matcher_pool *matcher_pool_new(const void *vocabulary, size_t len, uint32_t n_tokens,
                                      struct error *err);
/* Accepts NULL. Matchers that are still open go on working, and the last of them frees the pool. */
void matcher_pool_free(struct matcher_pool *pool);

/* At the start of a packed grammar, which is checked and copied. NULL on failure. */
struct matcher *matcher_new(struct matcher_pool *pool, const void *grammar, size_t len,
                            struct error *err);
void matcher_free(struct matcher *m); /* accepts NULL */

/* Both fail with ST_INVALID if the grammar takes too much work to follow. After any
 * failure the sequence must end. */

/* Also fails if the grammar does not allow the token. */
enum status matcher_advance(struct matcher *m, uint32_t token, struct error *err);
/* Writes CEIL_DIV(n_tokens, 32) words, in which bit t % 32 of word t / 32 is set if token t may
 * come next. Also fails if none may. After a failure every bit is set. */
enum status matcher_mask(struct matcher *m, uint32_t *mask, struct error *err);

/* The work done since the last call of this, in units of 2 to 5 ns. A mask that is known costs 0.
 */
uint64_t matcher_take_work(struct matcher *m);
