/* shapes.h: schemas without their combinators. A *shape* is some schemas whose own keywords must
 * all hold; a *choice* is a list of shapes, of which one must. Both are numbered, so a recursive
 * schema comes round to a number that it has had. Borrows the schemas. One thread at a time. */
#pragma once

#include "lib/grammar/interner.h"
#include "router/grammar/keywords.h"
#include "router/grammar/numbers.h"

enum { CHOICE_NOTHING, CHOICE_ANYTHING };

struct count_range {
    uint32_t least, most; /* UINT32_MAX is no bound */
};

struct shape {
    const json_t **parts;
    size_t n_parts;
    struct words rivals; /* choices that it may not match: the other branches of a oneOf */

    unsigned kinds;     /* that it allows */
    unsigned mentioned; /* the kinds that some keyword constrains */
    bool typed;
    const json_t *listing; /* a part with `const` or `enum`, or NULL */
    struct number_range numbers;
    struct count_range length, items, properties;
    size_t n_prefix_items;
};

struct shapes {
    struct effort *effort;
    const json_t *root;    /* of references; may change between schemas that share no part */
    const json_t *culprit; /* the schema that failed, if one did */

    struct interner schemas, shapes, choices, pairs;
    struct words schema_choices, schema_kinds, pair_choices;
    struct shape **opened;
    size_t n_opened, opened_capacity;
    int depth;
    bool has_reference, has_inner_id;
};

void shapes_init(struct shapes *s, struct effort *effort);
void shapes_free(struct shapes *s);
/* After a failure, names this schema as its cause, unless one has been named. */
void shapes_blame(struct shapes *s, const json_t *schema);

uint32_t shapes_choice(struct shapes *s, const json_t *schema); /* NULL allows anything */
uint32_t shapes_both(struct shapes *s, uint32_t choice, uint32_t other);
/* The choice's shapes in turn, and then NULL, as after any failure. They last as long as `s`. */
const struct shape *shapes_at(struct shapes *s, uint32_t choice, size_t index);

/* What a property or an item must be. A NULL name is any that the shape does not declare. */
uint32_t shapes_property(struct shapes *s, const struct shape *shape, const char *name, size_t len);
uint32_t shapes_item(struct shapes *s, const struct shape *shape, size_t index);
/* What all of the parts' schemas under this keyword allow. */
uint32_t shapes_under(struct shapes *s, const struct shape *shape, const char *keyword);
/* Its patterns and formats, and not its lengths. */
struct dfa shapes_texts(struct shapes *s, const struct shape *shape);
/* The values of a part's `const`, or else of its `enum`, in turn, and then NULL. */
const json_t *shapes_listed(const json_t *part, size_t index);
long double shapes_number(const json_t *number);
