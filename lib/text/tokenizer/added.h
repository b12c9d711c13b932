/* added.h: finds "added_tokens" in text, leftmost and longest first, before it is cut into words.
 * A set starts as {0} and is read-only once filled. */
#pragma once

#include "lib/text/span.h"

struct added_token {
    int32_t id;
    bool special, single_word, lstrip, rstrip;
};

struct added_set {
    struct trie_node *nodes;
    size_t n_nodes, capacity;
    uint32_t roots[256]; /* by first byte */
};

/* Starts as {0}, for one text. */
struct added_match {
    int32_t id;
    size_t begin, end; /* with the white space that the token strips */
    size_t resume;
};

void added_insert(struct added_set *set, struct span spelling, struct added_token token);
/* Moves to the next token, passing over special ones that the text's marks forbid. */
bool added_next(const struct added_set *set, struct span text, struct added_match *match);
void added_free(struct added_set *set);
