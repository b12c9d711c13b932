/* automaton.h: a grammar's deterministic automaton, built only where it is walked.
 *
 * A *thread* is a state of the grammar, its rule's counts, and the list of threads that go on when
 * the rule returns. Callers of one rule share its thread, so ambiguity does not multiply with
 * depth. A *place* is the list of threads that a text leads to. Both are interned, so a place is a
 * small number, and a byte that has been tried there is one look-up. One thread at a time. */
#pragma once

#include "lib/grammar/grammar.h"
#include "lib/grammar/interner.h"
#include "lib/grammar/vocabulary.h"

enum { PLACE_DEAD = 0, PLACE_UNKNOWN = UINT16_MAX };

struct place {
    uint32_t threads;
    bool reads_tokens;
    /* For masks.c, and PLACE_UNKNOWN or NULL until it fills them. */
    uint16_t likeness, after_char[ALPHABET_COUNT];
    uint32_t room;          /* set with the likeness: see automaton_unbound */
    struct kept_mask *mask; /* freed with the automaton */
};

struct call;

struct automaton {
    const struct grammar *grammar;
    /* Callers set this, in about the time of one look-up. Once it is negative, every new step leads
     * to PLACE_DEAD and is not remembered. */
    int64_t work_left;

    struct place *places;
    uint16_t (*next)[256];
    uint32_t n_places;
    size_t mask_bytes;

    struct interner nodes; /* threads and lists, each after those that it names */
    struct words notes;    /* for each node: a thread's last visit, or a list's place */
    struct words blurred;  /* for each list: what automaton_likeness made of it, or 0 */
    uint32_t visit;
    struct words pending, found, list;
    struct call *calls;
    size_t places_capacity, next_capacity, n_calls, calls_capacity;
};

/* Borrows the grammar. */
void automaton_init(struct automaton *a, const struct grammar *grammar);
void automaton_free(struct automaton *a);
size_t automaton_bytes(const struct automaton *a);
/* Forgets everything but these places, and gives them their new numbers. */
void automaton_compact(struct automaton *a, uint32_t *places, size_t n);

uint32_t automaton_start(struct automaton *a);
uint32_t automaton_learn(struct automaton *a, uint32_t place, uint8_t byte);
static inline uint32_t automaton_step(struct automaton *a, uint32_t place, uint8_t byte) {
    uint32_t next = a->next[place][byte];
    return next == PLACE_UNKNOWN ? automaton_learn(a, place, byte) : next;
}
uint32_t automaton_read(struct automaton *a, uint32_t place, struct token_text token);

/* Adds to the mask what the place's token edges allow. */
void automaton_allow_tokens(struct automaton *a, uint32_t place, uint32_t n_tokens, uint32_t *mask);
/* A place that no `horizon` bytes can tell from this one, without the counts that are far off.
 * The horizon must be the same in every call. */
uint32_t automaton_likeness(struct automaton *a, uint32_t place, uint32_t horizon);
/* If the place is nothing but a JSON string with some *room left, the same with no such bound.
 * Otherwise the place itself, and *room is GRAMMAR_UNBOUNDED. */
uint32_t automaton_unbound(struct automaton *a, uint32_t place, uint32_t *room);
