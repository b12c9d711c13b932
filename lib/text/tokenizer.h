/* tokenizer.h: a checkpoint's tokenizer.json, giving the ids of the `tokenizers` library. It knows
 * byte-level BPE and SentencePiece-style BPE with byte fallback, and refuses anything else by name.
 * Read-only once loaded, so any number of threads may share one. Time is near-linear in the text.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

struct tokenizer;

/* Reads dir/tokenizer.json. NULL on failure. */
struct tokenizer *tokenizer_load(const char *dir, struct error *err);
/* The same from the file's bytes, which are not kept. */
struct tokenizer *tokenizer_parse(const char *json, size_t len, struct error *err);
void tokenizer_free(struct tokenizer *tok); /* accepts NULL */

/* Starts as {0}; the caller frees `ids`. */
struct token_list {
    int32_t *ids;
    size_t len, capacity;
};

struct encode_options {
    /* The marks of a `struct marked`, one for each byte of the text. NULL is for raw prompts, where
     * every spelling of a special token is that token. */
    const char *marks;
    bool add_special_tokens; /* put the file's own tokens, such as BOS, around the text */
    size_t limit;            /* the most ids that the list may come to hold; 0 is no limit */
};

/* Appends the text's ids. Stops early with ST_TOO_LARGE once they must pass the limit; ST_INVALID
 * if the text is not UTF-8. After a failure the list's contents mean nothing. */
enum status tokenizer_encode(const struct tokenizer *tok, const char *text, size_t len,
                             struct encode_options options, struct token_list *out,
                             struct error *err);

/* One more than the highest id. A model's embedding table may be longer. */
int32_t tokenizer_size(const struct tokenizer *tok);
/* The id of the token spelt so in the file, such as "<image>"; -1 if there is none. */
int32_t tokenizer_find(const struct tokenizer *tok, const char *spelling);
bool tokenizer_is_special(const struct tokenizer *tok, int32_t id);
/* The bytes that a token stands for, which may be part of a character and have no NUL after them.
 * They live as long as the tokenizer. Any id may be asked for: one with no token has no bytes. */
const char *tokenizer_bytes(const struct tokenizer *tok, int32_t id, size_t *len);
