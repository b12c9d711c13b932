/* steps.h: the normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json are each
 * null, one typed object, or a Sequence of them. This walks any of the three. */
#pragma once

#include "lib/base/json.h"

enum { MAX_STEPS = 16 };

/* Returns false for a type that it does not know. */
typedef bool step_reader(void *target, const char *type, const struct fields *step);

/* Reads the steps under `key`, whose Sequence lists them under `list`. An unknown type, or more
 * than MAX_STEPS, is an error in the reader's `fields`. */
void steps_read(const struct fields *root, const char *key, const char *list, step_reader *read,
                void *target);
