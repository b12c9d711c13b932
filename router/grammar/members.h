/* members.h: which properties an object is to be written with, and the ways through them. Declared
 * ones come in the schema's order. Others follow only where the schema declares none, or asks for
 * them with `additionalProperties`. One thread at a time. */
#pragma once

#include "router/grammar/builder.h"
#include "router/grammar/shapes.h"

struct member {
    struct dfa_text name;
    uint32_t choice;
    bool required;
};

struct members {
    struct member *at;
    size_t n, capacity;
    json_t *places; /* each name's index */
    bool may_be_empty;
    /* Properties that are not declared. */
    uint32_t most_others, other_choice;
    struct dfa other_names;
};

/* The caller frees the result, after a failure too. */
struct members members_plan(struct shapes *s, const struct shape *shape);
void members_free(struct members *m);

/* Each adds a way from `from`, and returns where it ends. */
struct member_syntax {
    uint32_t (*member)(void *context, const struct member *member, uint32_t from);
    uint32_t (*other)(void *context, struct members *members, uint32_t from);
    uint32_t separator; /* a rule */
};

/* Adds the ways from `from` through one member or more, and returns where they end. */
uint32_t members_write(struct builder *b, struct members *m, const struct member_syntax *syntax,
                       void *context, uint32_t from);
/* A rule that reads and counts one `item` or more, with `separator` between. Both are rules. */
uint32_t members_list(struct builder *b, uint32_t item, uint32_t separator);
