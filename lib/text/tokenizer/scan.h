/* scan.h: a cursor over JSON text, for the vocabulary and the merges. They are nearly all of a
 * tokenizer.json, and building jansson values for them would be most of the router's start-up. */
#pragma once

#include "lib/text/span.h"

struct scan {
    const char *at, *end;
};

/* Moves past white space, and past `c` if it is next. */
bool scan_take(struct scan *s, char c);
/* Appends the next value, which must be a string, with its escapes undone. */
bool scan_string(struct scan *s, struct buf *out);
/* Reads a whole number from 0 to `max`. */
bool scan_index(struct scan *s, int32_t max, int32_t *out);
/* Sets *value to the text of the value under `key` in the object at the cursor. */
bool scan_member(struct scan object, const char *key, struct scan *value);
