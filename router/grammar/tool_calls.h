/* tool_calls.h: the grammar of tool calls, in each family's syntax. One thread at a time. */
#pragma once

#include "router/grammar/constraint.h"
#include "router/grammar/values.h"

/* Adds the rule for one call of a tool, from its name to the end of its arguments, to `rule`.
 * `parameters` is NULL for a tool that takes none, and true for one that takes any. */
void tool_calls_add(struct values *v, enum call_syntax syntax, const json_t *name,
                    const json_t *parameters, uint32_t rule);
/* Adds a way from `from` through one such call, or several, with the markers. Returns its end. */
uint32_t tool_calls_write(struct values *v, const struct answer_frame *frame, uint32_t rule,
                          bool several, uint32_t from);
