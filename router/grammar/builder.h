/* builder.h: puts a grammar together, in any order. State 0 is the start. What leads nowhere is
 * dropped at the end, so a model is never led where it cannot finish. One thread at a time. */
#pragma once

#include "lib/grammar/grammar.h"
#include "lib/grammar/interner.h"
#include "router/grammar/effort.h"

struct builder {
    struct effort *effort;
    struct words reserves; /* of each state */
    struct words sources;  /* of each edge */
    struct grammar_edge *edges;
    size_t edges_capacity;
    uint32_t end; /* a state that only returns, for any rule to end in */
};

void builder_init(struct builder *b, struct effort *effort);
void builder_free(struct builder *b);

uint32_t builder_state(struct builder *b);
void builder_reserve(struct builder *b, uint32_t state, uint32_t reserve);
void builder_edge(struct builder *b, uint32_t from, struct grammar_edge edge);
void builder_skip(struct builder *b, uint32_t from, uint32_t to);
void builder_range(struct builder *b, uint32_t from, uint8_t low, uint8_t high, uint32_t to);

/* These add a way from `from` to a new state, and return that. */
uint32_t builder_text(struct builder *b, uint32_t from, const char *text);
uint32_t builder_token(struct builder *b, uint32_t from, uint32_t token);
uint32_t builder_call(struct builder *b, uint32_t from, uint32_t rule);
/* The rule must be able to count any number from its start's reserve up to `most`, or at least
 * `least` whichever way it goes. */
uint32_t builder_call_counted(struct builder *b, uint32_t from, uint32_t rule, uint32_t least,
                              uint32_t most);

/* Appends the packed grammar. Fails if no text leads from the start to a return. */
void builder_finish(struct builder *b, struct buf *out);
