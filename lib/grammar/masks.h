/* masks.h: which tokens a place of an automaton allows. Each answer is kept with its place. One
 * thread at a time. */
#pragma once

#include "lib/grammar/automaton.h"

/* Writes CEIL_DIV(v->n_tokens, 32) words, using v->n_words of `scratch`. False if no token is
 * allowed or the automaton's work ran out. */
bool masks_write(struct automaton *a, const struct vocabulary *v, uint32_t place, uint32_t *scratch,
                 uint32_t *mask);
