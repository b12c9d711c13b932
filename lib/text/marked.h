/* marked.h: text that remembers which of its bytes a user wrote. A template renders into it and
 * the tokenizer reads it, so that a user who spells a special token gets plain text, even when the
 * spelling is only completed by joining, trimming or replacing. Starts as {0}. One thread at a
 * time. Growth follows mem.h: callers bound what they append. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/buf.h"

struct marked {
    struct buf text;  /* ordinary UTF-8 */
    struct buf marks; /* as long as the text: 1 under each byte that a user wrote, else 0 */
};

/* Whether bytes [begin, end) may stand for a special token: the user wrote neither end. A template
 * can so still build a token around a role's name. NULL marks mark nothing. */
static inline bool marks_allow_token(const char *marks, size_t begin, size_t end) {
    return !marks || !(marks[begin] || marks[end - 1]);
}

void marked_append(struct marked *m, const char *text, size_t len, bool from_user);
/* Appends bytes [begin, end) of another text, with their marks. */
void marked_copy(struct marked *m, const struct marked *from, size_t begin, size_t end);
/* The offset of the first `spelling` at or after `from` that may stand for a special token, such
 * as an image placeholder; the text's length if there is none. */
size_t marked_find_token(const struct marked *m, size_t from, const char *spelling);
/* Keeps the first `len` bytes. */
void marked_truncate(struct marked *m, size_t len);
void marked_free(struct marked *m);
