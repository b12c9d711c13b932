/* normalizer.h: the "normalizer" of a tokenizer.json: the four Unicode forms, Prepend, and Replace
 * with a string. Starts as {0}; read-only once loaded, and borrows strings from the JSON. */
#pragma once

#include "lib/text/span.h"
#include "lib/text/tokenizer/steps.h"

struct normalizer {
    struct normalizer_step {
        enum { NORMALIZE_UNICODE, NORMALIZE_PREPEND, NORMALIZE_REPLACE } kind;
        int form; /* utf8proc's options */
        struct span pattern, content;
    } steps[MAX_STEPS];
    size_t n_steps;
};

void normalizer_load(struct normalizer *n, const struct fields *root);
/* The result lives in one of `scratch`, or is `text` itself. Marks follow their bytes. */
struct span normalizer_apply(const struct normalizer *n, struct span text,
                             struct marked scratch[2]);
/* Appends `text` with each `pattern`, which is not empty, replaced by `content`. */
void replace_all(struct span text, struct span pattern, struct span content, struct marked *out);
