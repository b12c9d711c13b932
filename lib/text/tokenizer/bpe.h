/* bpe.h: turns one word into ids by applying merges, in O(n log n). The model is read-only once
 * configured; each thread brings its own scratch. */
#pragma once

#include "lib/base/json.h"
#include "lib/text/tokenizer.h"
#include "lib/text/tokenizer/vocab.h"

struct bpe {
    struct vocab vocab;
    bool byte_level; /* a word starts as bytes, not as characters */
    bool ignore_merges, fuse_unknown;
    int32_t unknown;       /* -1: what has no token is dropped */
    int32_t byte_ids[256]; /* the byte-level or the <0xNN> tokens; -1 where there is none */
};

/* Starts as {0}. */
struct bpe_scratch {
    struct symbol *symbols;
    uint64_t *heap;
    size_t n_symbols, n_heap, capacity;
    struct buf spelling;
};

/* Reads the settings in "model", once the vocabulary is loaded. */
void bpe_configure(struct bpe *bpe, const struct fields *model, bool byte_level);
/* Appends the word's ids. ST_TOO_LARGE, with no message, if they would clearly pass `room`. */
enum status bpe_encode(const struct bpe *bpe, struct span word, size_t room, struct bpe_scratch *s,
                       struct token_list *out);
void bpe_scratch_free(struct bpe_scratch *s);
void token_list_push(struct token_list *list, int32_t id);
