/* parts.h: what a tokenizer is made of, for the code that loads, encodes and decodes. */
#pragma once

#include "lib/text/tokenizer/added.h"
#include "lib/text/tokenizer/bpe.h"
#include "lib/text/tokenizer/normalizer.h"
#include "lib/text/tokenizer/splitter.h"

struct token_info {
    struct extent bytes;
    bool special;
    bool fallback; /* spelt <0xNN> */
};

struct decoding {
    bool byte_level, byte_fallback, fused, strip_space;
    struct span pattern, content; /* of Replace */
};

struct tokenizer {
    json_t *settings; /* the file without its vocabulary and merges */
    struct added_set added_raw, added_normalized;
    struct normalizer normalizer;
    struct splitter splitter;
    struct bpe bpe;
    struct token_list before, after; /* what add_special_tokens puts around the text */

    struct decoding decoding;
    struct token_info *tokens; /* by id */
    size_t n_tokens, capacity;
    struct buf bytes;
    json_t *added_ids; /* by spelling */
};

/* Reads "decoder". */
void decoding_load(struct decoding *d, const struct fields *root);
/* Records what the token spelt so decodes to. */
void decoding_add(struct tokenizer *tok, int32_t id, struct span spelling, bool special);
