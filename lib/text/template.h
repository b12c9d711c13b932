/* template.h: chat templates, in the subset of Jinja that they use, rendered as transformers
 * renders them. Read-only once compiled, so any number of threads may share one. A rendering is
 * bounded in depth, steps and memory. */
#pragma once

#include <jansson.h>

#include "lib/base/error.h"
#include "lib/text/marked.h"

struct chat_template;

/* The source is not kept. NULL on failure: ST_INVALID, with the line and what is wrong or not
 * supported there. */
struct chat_template *template_compile(const char *source, size_t len, struct error *err);
void template_free(struct chat_template *tpl); /* accepts NULL */

/* The variables, as two objects that are only read; either may be NULL. transformers always
 * defines `tools` and `documents` (null if there are none) and `add_generation_prompt`. */
struct template_input {
    const json_t *own;  /* the server's: bos_token, eos_token, add_generation_prompt... */
    const json_t *user; /* the request's: messages, tools... Its names hide those of `own`, and
                         * whatever the output takes from its strings and keys is marked. */
    size_t max_bytes;   /* the longest that the output, or any string on the way, may be */
};

/* Appends to `out`, which the caller frees even after a failure. raise_exception gives ST_INVALID
 * with exactly the template's message; so does, with a line number, an operation that the values
 * do not allow. Passing a bound gives ST_TOO_LARGE. */
enum status template_render(const struct chat_template *tpl, const struct template_input *in,
                            struct marked *out, struct error *err);
