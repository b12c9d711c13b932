/* regex.h: the texts that a regular expression matches. Any thread. */
#pragma once

#include "router/grammar/dfa.h"

/* With `whole` it must match all of a text; otherwise any part, as JSON Schema's `pattern` does.
 * regex_tree.h has the dialect. */
struct dfa regex_compile(struct effort *e, struct dfa_text pattern, bool whole);
/* The same for a whole text and one of our own patterns. */
struct dfa regex_match_all(struct effort *e, const char *pattern);
