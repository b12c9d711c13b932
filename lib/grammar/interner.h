/* interner.h: numbers distinct lists of words from 0, in the order that they are first seen.
 * Starts as {0}. One thread at a time. Growth follows mem.h: callers bound what they add. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A growing list, which starts as {0}; the owner frees `at`. */
struct words {
    uint32_t *at;
    size_t len, capacity;
};

void words_push(struct words *w, uint32_t word);
void words_append(struct words *w, const uint32_t *more, size_t n);
/* For qsort, by the first word of each item. */
int words_compare(const void *left, const void *right);
void words_sort_distinct(struct words *w);

struct interner {
    uint32_t count;
    struct words keys, ends, hashes;
    uint32_t *slots; /* number + 1 */
    size_t n_slots;
    uint64_t seed;
};

/* The key's number, which is the old `count` if it is new. The key may not lie in the interner. */
uint32_t interner_add(struct interner *t, const uint32_t *key, size_t len);
/* Valid until the next interner_add. `len` may be NULL. */
const uint32_t *interner_key(const struct interner *t, uint32_t number, size_t *len);
size_t interner_bytes(const struct interner *t);
void interner_free(struct interner *t); /* leaves it {0} */
