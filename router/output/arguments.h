/* arguments.h: gives an argument that a model wrote as bare text the type that its tool's schema
 * asks for. Any schema is taken, and the work for one argument is bounded. Pure functions. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "lib/base/buf.h"

enum {
    TYPE_STRING = 1,
    TYPE_INTEGER = 2,
    TYPE_FRACTION = 4, /* a number that is not whole */
    TYPE_BOOLEAN = 8,
    TYPE_NULL = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

/* The types that the argument may have; TYPE_ANY if the tools, in OpenAI's form, do not say. */
unsigned arguments_types(const json_t *tools, const char *tool, const char *key, size_t key_len);
/* Appends the text as JSON: itself if it is JSON of one of the types, and otherwise a string.
 * Templates show models Python's True, False and None, so those count too, unless the text is
 * `exact` and may be a string. */
void arguments_write(struct buf *out, const char *text, size_t len, unsigned types, bool exact);
