/* pyjson.h: JSON as Python 3.12 reads and writes it, for prompts that must equal a Python server's
 * byte for byte. Members keep their order, a repeated key keeps its first place and its last value,
 * and integers have any size. The values and the printer are the template engine's.
 *
 * A document is read-only once parsed, and its values live as long as it does. A function that
 * takes a value accepts NULL, which is an absent one. */
#pragma once

#include "lib/base/error.h"
#include "lib/text/span.h"

struct pyjson;
struct value;

struct pyjson_limit {
    int64_t most;
    const char *name; /* for the message */
};

struct pyjson_rules {
    struct pyjson_limit depth, values;
    /* Only UTF-8 with no byte order mark, no repeated key, no number that overflows, and no
     * nesting past 127. */
    bool strict;
};

/* Borrows the bytes for the document's life. NULL on failure: ST_INVALID, in Python's words, or
 * ST_TOO_LARGE for a limit. Unlike json.loads it refuses NaN, Infinity and lone surrogates. */
struct pyjson *pyjson_parse(const char *bytes, size_t len, const struct pyjson_rules *rules,
                            struct error *err);
void pyjson_free(struct pyjson *document); /* accepts NULL */
const struct value *pyjson_root(const struct pyjson *document);

enum pyjson_kind {
    PYJSON_NONE,   /* null or absent */
    PYJSON_SCALAR, /* a number or a boolean */
    PYJSON_STRING,
    PYJSON_LIST,
    PYJSON_OBJECT,
};

enum pyjson_kind pyjson_kind(const struct value *v);
bool pyjson_is_true(const struct value *v);
/* Empty unless it is a string. */
struct span pyjson_string(const struct value *v);
/* Of a list or an object, and otherwise 0. */
size_t pyjson_count(const struct value *v);
const struct value *pyjson_item(const struct value *v, size_t index);
struct span pyjson_key(const struct value *object, size_t index);
/* Looks at every member. NULL if there is no such one, or this is no object. */
const struct value *pyjson_get(const struct value *v, const char *key);
/* The first number in it that overflowed, or 0. */
double pyjson_find_infinity(const struct value *v);

enum pyjson_form {
    PYJSON_SPACED,    /* json.dumps(v, ensure_ascii=False) */
    PYJSON_COMPACT,   /* with no spaces */
    PYJSON_CANONICAL, /* and with keys sorted */
    PYJSON_REPR,      /* repr(v), for messages: a very long one ends early, in "..." */
};

/* Each appends, and grows as buf.h does. */
void pyjson_write(struct buf *out, const struct value *v, enum pyjson_form form);
void pyjson_write_string(struct buf *out, struct span text, enum pyjson_form form);
void pyjson_write_number(struct buf *out, double x);
/* Like pyjson_write, but a string is itself. */
void pyjson_show(struct buf *out, const struct value *v, enum pyjson_form form);
