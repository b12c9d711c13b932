/* vocab.h: a BPE model's tokens and merges. Starts as {0}; read-only once loaded. */
#pragma once

#include "lib/base/error.h"
#include "lib/text/tokenizer/scan.h"

enum { MAX_TOKEN_ID = (1 << 24) - 1 };

/* A string in a pool. */
struct extent {
    uint32_t offset, len;
};

struct merge {
    int32_t left, right, merged;
    uint32_t rank; /* from 1, the first to apply; 0 is an empty slot */
};

struct vocab {
    struct buf pool;
    struct extent *spellings; /* by id; empty where there is no token */
    size_t n_ids, capacity;
    size_t longest; /* spelling, in characters */
    int32_t *slots; /* id + 1, by the hash of its spelling */
    struct merge *merges;
    size_t slot_mask, merge_mask;
};

/* Reads the values of model.vocab and model.merges. */
enum status vocab_load(struct vocab *v, struct scan tokens, struct scan merges, struct error *err);
void vocab_free(struct vocab *v);
struct span vocab_spelling(const struct vocab *v, int32_t id);
int32_t vocab_find(const struct vocab *v, struct span spelling); /* -1 if absent */
/* Its rank is 0 if the two do not merge. */
const struct merge *vocab_merge(const struct vocab *v, int32_t left, int32_t right);

/* Byte-level BPE spells each byte as a printable character. */
uint32_t byte_level_char(uint8_t byte);
int byte_level_byte(uint32_t c); /* -1 if `c` spells no byte */
