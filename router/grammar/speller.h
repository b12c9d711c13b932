/* speller.h: turns a set of texts into a rule of a grammar, which reads their bytes and counts
 * their characters. One thread at a time. */
#pragma once

#include "router/grammar/builder.h"
#include "router/grammar/dfa.h"

/* Set `builder` and leave the rest zero. */
struct speller {
    struct builder *builder;
    struct interner sets; /* of characters that take several bytes */
    struct words rules;   /* for each of them */
    uint32_t tails[4];    /* states that read that many more bytes of a character */
};

void speller_free(struct speller *s);
/* As UTF-8, and if `escaped`, as the inside of a JSON string. */
uint32_t speller_rule(struct speller *s, const struct dfa *texts, bool escaped);
