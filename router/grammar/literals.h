/* literals.h: given values held against shapes: what an `enum` leaves beside other keywords, and
 * whether the branches of a `oneOf` can be told apart. One thread at a time. */
#pragma once

#include "router/grammar/shapes.h"

/* A new array of the values that a shape with a `listing` allows. */
json_t *literals_allowed(struct shapes *s, const struct shape *shape);
/* The texts that the shape's list allows: strings as they are, or any of these kinds as JSON. */
struct dfa literals_strings(struct shapes *s, const json_t *allowed);
struct dfa literals_json(struct shapes *s, const json_t *allowed, unsigned kinds);

/* Whether it is certain that no value of the choice matches the other. */
bool literals_apart(struct shapes *s, uint32_t choice, uint32_t other);
void literals_refuse_overlap(struct shapes *s);
