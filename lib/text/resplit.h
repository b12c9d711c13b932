/* resplit.h: a tokenizer that finds its words by another pattern than its file's, as some classes
 * of transformers do. It borrows the rest, and is used like any other. */
#pragma once

#include "lib/text/tokenizer.h"

/* For a byte-level tokenizer, which must outlive the result. NULL on failure. */
struct tokenizer *resplit_new(const struct tokenizer *tok, const char *pattern, struct error *err);
void resplit_free(struct tokenizer *tok); /* accepts NULL */
