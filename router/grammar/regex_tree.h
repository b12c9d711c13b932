/* regex_tree.h: the syntax tree of a regular expression, in ECMAScript's dialect with Python's
 * spellings of anchors and group names. Where the two read a class such as \d or \W differently,
 * the tree matches only what both do. */
#pragma once

#include "router/grammar/charset.h"
#include "router/grammar/dfa.h"

enum regex_kind {
    REGEX_SET,
    REGEX_EITHER, /* `inner`, or else the REGEX_EITHER at `other` */
    REGEX_REPEAT,
    REGEX_START,
    REGEX_END,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
};

#define REGEX_ANY_NUMBER UINT32_MAX

/* Nodes name each other by index, and 0 is none. A sequence is named by its first node. */
struct regex_node {
    enum regex_kind kind;
    uint32_t next, inner, other;
    uint32_t least, most;
    struct words set; /* tidy */
};

struct regex_tree {
    struct regex_node *nodes;
    size_t n_nodes, capacity;
    uint32_t root;
};

/* The tree matches from the start of a text: all of it if `whole`, and otherwise as a search does.
 * The caller frees it, after a failure too. */
struct regex_tree regex_tree_parse(struct effort *e, struct dfa_text text, bool whole);
void regex_tree_free(struct regex_tree *p);
