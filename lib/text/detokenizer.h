/* detokenizer.h: ids to text, a token at a time. What it writes is always valid UTF-8: the start
 * of a character is held back until the rest comes, and bytes that can never be one become U+FFFD,
 * as in the `tokenizers` library. (With byte fallback, that library also replaces whole characters
 * earlier in the same run of byte tokens; here they have been sent already.)
 * Owns no memory and borrows its tokenizer. One thread at a time. */
#pragma once

#include "lib/base/buf.h"
#include "lib/text/tokenizer.h"

/* Set the first three fields and leave the rest zero. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special_tokens;
    /* The ids continue a prompt, so SentencePiece's leading space is text and is kept. */
    bool mid_text;

    bool broken_run;
    uint8_t n_held;
    char held[4];
};

/* Appends the text that this token completes, perhaps none. An id with no token adds nothing. */
void detokenizer_push(struct detokenizer *d, int32_t id, struct buf *out);
/* At the end: appends the replacement for a character that was never completed. */
void detokenizer_finish(struct detokenizer *d, struct buf *out);
