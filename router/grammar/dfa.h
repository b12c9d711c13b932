/* dfa.h: a set of texts, as a deterministic automaton over code points. State 0 is the start, and
 * every state can get to an end; the empty set has no states, and is what a failure gives. Whoever
 * is given one frees it. */
#pragma once

#include <stddef.h>

#include "router/grammar/effort.h"

struct dfa_move {
    uint32_t low, high, target;
};

struct dfa_state {
    uint32_t first_move, n_moves; /* which ascend, and hold no surrogate */
    uint32_t distance;            /* the fewest characters to an end, so 0 if it is one */
};

struct dfa {
    struct dfa_state *states;
    struct dfa_move *moves;
    uint32_t n_states, n_moves;
};

/* Whatever tells one state from another. */
struct dfa_key {
    uint32_t words[3];
};

struct dfa_maker;
/* Calls dfa_add_move for each move from the state, lowest first, and says whether it is an end. */
typedef bool dfa_expand(void *context, struct dfa_key state, struct dfa_maker *maker);
void dfa_add_move(struct dfa_maker *maker, uint32_t low, uint32_t high, struct dfa_key target);
struct dfa dfa_explore(struct effort *e, struct dfa_key start, dfa_expand *expand, void *context);
void dfa_free(struct dfa *d);

struct dfa_text {
    const char *bytes; /* UTF-8 */
    size_t len;
};

/* Sorts them. */
struct dfa dfa_of_texts(struct effort *e, struct dfa_text *texts, size_t n);
/* Every text of at least this many characters. */
struct dfa dfa_of_length(struct effort *e, uint32_t least);
/* Both of these change `d`, and free `other`. */
void dfa_intersect(struct effort *e, struct dfa *d, struct dfa other);
void dfa_subtract(struct effort *e, struct dfa *d, struct dfa other);

bool dfa_holds(const struct dfa *d, struct dfa_text text);
/* Whether every text that it holds is still held with some character added. */
bool dfa_stretches(const struct dfa *d);
