#include "lib/grammar/interner.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

void words_push(struct words *w, uint32_t word) {
    if (w->len == w->capacity)
        w->at = xgrow(w->at, &w->capacity, w->len + 1, sizeof *w->at);
    w->at[w->len++] = word;
}

void words_append(struct words *w, const uint32_t *more, size_t n) {
    w->at = xgrow(w->at, &w->capacity, w->len + n, sizeof *w->at);
    if (n)
        memcpy(w->at + w->len, more, n * sizeof *more);
    w->len += n;
}

int words_compare(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

void words_sort_distinct(struct words *w) {
    if (w->len < 2)
        return;
    qsort(w->at, w->len, sizeof *w->at, words_compare);
    size_t len = 1;
    for (size_t i = 1; i < w->len; i++)
        if (w->at[i] != w->at[len - 1])
            w->at[len++] = w->at[i];
    w->len = len;
}

static uint32_t hash_key(uint64_t seed, const uint32_t *key, size_t len) {
    for (size_t i = 0; i < len; i++) {
        seed = (seed ^ key[i]) * UINT64_C(0x9E3779B97F4A7C15);
        seed ^= seed >> 32;
    }
    return (uint32_t)rng_at(seed, len);
}

static void grow(struct interner *t) {
    if (!t->slots) /* A client picks the keys, and must not be able to pick their slots. */
        t->seed = clock_ns() ^ (uintptr_t)t;
    free(t->slots);
    t->n_slots = MAX(t->n_slots * 2, 64);
    t->slots = xcalloc(t->n_slots, sizeof *t->slots);
    for (uint32_t i = 0; i < t->count; i++) {
        size_t slot = t->hashes.at[i];
        while (t->slots[slot &= t->n_slots - 1])
            slot++;
        t->slots[slot] = i + 1;
    }
}

uint32_t interner_add(struct interner *t, const uint32_t *key, size_t len) {
    if (t->count >= t->n_slots / 2)
        grow(t);
    uint32_t hash = hash_key(t->seed, key, len);
    size_t slot = hash;
    for (; t->slots[slot &= t->n_slots - 1]; slot++) {
        uint32_t number = t->slots[slot] - 1;
        if (t->hashes.at[number] != hash)
            continue;
        size_t held_len;
        const uint32_t *held = interner_key(t, number, &held_len);
        if (held_len == len && (len == 0 || memcmp(held, key, len * sizeof *key) == 0))
            return number;
    }
    words_append(&t->keys, key, len);
    words_push(&t->ends, (uint32_t)t->keys.len);
    words_push(&t->hashes, hash);
    t->slots[slot] = ++t->count;
    return t->count - 1;
}

const uint32_t *interner_key(const struct interner *t, uint32_t number, size_t *len) {
    uint32_t start = number ? t->ends.at[number - 1] : 0;
    if (len)
        *len = t->ends.at[number] - start;
    return t->keys.at + start;
}

size_t interner_bytes(const struct interner *t) {
    return (t->keys.capacity + t->ends.capacity + t->hashes.capacity + t->n_slots) *
           sizeof(uint32_t);
}

void interner_free(struct interner *t) {
    free(t->keys.at);
    free(t->ends.at);
    free(t->hashes.at);
    free(t->slots);
    *t = (struct interner){0};
}
