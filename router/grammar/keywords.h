/* keywords.h: the vocabulary of JSON Schema: which keywords are honoured, what they may hold, and
 * where a reference leads. Pure functions. */
#pragma once

#include <jansson.h>

#include "lib/base/buf.h"
#include "router/grammar/effort.h"

/* Sets of these are JSON Schema's types. */
enum kind {
    KIND_NULL = 1,
    KIND_BOOLEAN = 2,
    KIND_INTEGER = 4,
    KIND_FRACTION = 8,
    KIND_STRING = 16,
    KIND_ARRAY = 32,
    KIND_OBJECT = 64,
    KIND_NUMBER = KIND_INTEGER | KIND_FRACTION,
    KIND_ANY = 127,
};

enum kind keywords_kind_of(const json_t *value);
/* What `type` allows; 0 if it names no type. */
unsigned keywords_type(const json_t *type);

/* Fails for a keyword of this schema, but not of those inside it, that is malformed or constrains
 * and is not honoured. Returns the kinds that its keywords say something of. */
unsigned keywords_check(struct effort *e, const json_t *schema);

/* NULL on failure. */
const json_t *keywords_resolve(struct effort *e, const json_t *root, const json_t *reference);
/* Appends the JSON pointer of a part of the schema; false if it is none. */
bool keywords_locate(const json_t *root, const json_t *part, struct buf *out);
