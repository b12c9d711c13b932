/* memo.h: a map of fixed-size keys and values that forgets the least recently used once it is full.
 * One thread at a time. */
#pragma once

#include <stddef.h>

struct memo;

struct memo *memo_new(size_t key_bytes, size_t value_bytes, size_t capacity);
void memo_free(struct memo *m);
void memo_put(struct memo *m, const void *key, const void *value);
/* NULL if absent. The value may be unaligned, and is valid until the next memo_put. */
const void *memo_get(struct memo *m, const void *key);
