/* rope.h: the rotary frequencies that a text config asks for. */
#pragma once

#include "lib/base/json.h"

/* Writes dim / 2 frequencies. A kind of scaling that is not supported fails the reader. */
void rope_frequencies(const struct fields *text, uint32_t dim, float *out);
