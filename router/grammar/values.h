/* values.h: the rules that read a schema's values as JSON. White space is a space, or a new line
 * with a bounded indent, so it cannot go on for ever. One thread at a time. */
#pragma once

#include "router/grammar/shapes.h"
#include "router/grammar/speller.h"

struct values {
    struct builder builder;
    struct speller speller;
    struct shapes shapes;
    uint32_t space, comma, colon; /* rules; the last two with their white space */

    struct words rules;   /* for each choice, or 0 */
    struct words waiting; /* choices whose rules are still empty */
    json_t *known;        /* the rules of strings and numbers, by what defines them */
};

/* It must not move afterwards. */
void values_init(struct values *v, struct effort *effort);
void values_free(struct values *v);

/* The rule for a choice. It is empty until values_complete, which must come before the shapes' root
 * changes. */
uint32_t values_rule(struct values *v, uint32_t choice);
void values_complete(struct values *v);

/* The kinds of value that a shape without a `listing` is written as. */
unsigned values_kinds(struct values *v, const struct shape *shape);
/* Adds ways from `from` to `to` through those of the shape's values that are of these kinds. */
void values_write(struct values *v, const struct shape *shape, unsigned kinds, uint32_t from,
                  uint32_t to);
/* Adds a way through one of the texts, which it frees, and returns where that ends. */
uint32_t values_text(struct values *v, struct dfa texts, bool escaped, uint32_t from);
/* The same for a string of the shape without quotes or escapes, that `barred` does not match. */
uint32_t values_bare_string(struct values *v, const struct shape *shape, const char *barred,
                            uint32_t from);
/* The same for a string, a colon and the white space after it. */
uint32_t values_key(struct values *v, struct dfa_text name, uint32_t from);
