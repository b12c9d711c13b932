/* grammar.h: a language of bytes and marker tokens, as the router sends it to a worker.
 *
 * It is a nondeterministic automaton that starts in state 0. An edge may call another part of it as
 * a rule, with bounds on how many counting edges that rule must take before it returns; lengths and
 * item counts so cost no states. Packed, it is the header, the states and the edges, as they lie in
 * memory on a little-endian machine. Read-only once unpacked. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

enum { GRAMMAR_MAX_STATES = 1 << 18, GRAMMAR_MAX_EDGES = 1 << 18, GRAMMAR_MAX_NAMED = 64 };
#define GRAMMAR_UNBOUNDED UINT32_MAX

enum edge_kind {
    EDGE_BYTES,       /* reads one from `low` to `high` */
    EDGE_TOKEN,       /* reads the token `value` */
    EDGE_OTHER_TOKEN, /* reads any token that no EDGE_TOKEN of the grammar names */
    EDGE_SKIP,        /* reads nothing */
    EDGE_CALL,        /* reads what the rule at state `value` does, counting `least` to `most` */
    EDGE_RETURN,      /* ends a rule that has counted enough; has no target */
};

/* As the `value` of an EDGE_RETURN, a promise that makes masks cheaper: the rule counts the
 * characters of a JSON string, is between two of them here, and has no state with a reserve. */
enum { RETURN_FROM_STRING = 1 };

struct grammar_edge {
    uint8_t kind, counts, low, high;
    uint32_t target, value, least, most;
};

struct grammar_state {
    uint32_t first_edge, n_edges;
    uint32_t reserve; /* it is entered only if the rule may still count this many */
};

struct grammar {
    struct grammar_state *states;
    struct grammar_edge *edges;
    uint32_t n_states, n_edges;

    /* Found by grammar_unpack. */
    uint32_t named[GRAMMAR_MAX_NAMED], n_named; /* the tokens of its EDGE_TOKENs */
    uint32_t max_reserve;
};

void grammar_pack(const struct grammar *g, struct buf *out);
/* Trusts nothing in the bytes, and keeps none of them. After a failure *g is {0}. */
enum status grammar_unpack(const void *packed, size_t len, uint32_t n_tokens, struct grammar *g,
                           struct error *err);
void grammar_free(struct grammar *g);
bool grammar_names(const struct grammar *g, uint32_t token);
