/* json_body.h: parses JSON from a client, within limits. Any thread. */
#pragma once

#include "lib/base/json.h"

struct json_limits {
    int64_t depth, values;
};

/* The text must hold an object, which the caller releases. `what` names the text in messages.
 * ST_INVALID says where it is broken; ST_TOO_LARGE names the flag of the limit that it passed. */
enum status json_body_parse(const char *what, const char *text, size_t len,
                            struct json_limits limits, json_t **out, struct error *err);
