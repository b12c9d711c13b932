/* long_integers.h: JSON with integers past 64 bits, which is valid and which jansson refuses.
 * Any thread. */
#pragma once

#include "router/api/json_body.h"

enum long_integers {
    LONG_INTEGERS_ROUNDED, /* as for a bound in a schema */
    LONG_INTEGERS_QUOTED,  /* as for a name whose every digit matters */
};

/* json_body_parse, with any such integer made a real number or a string. */
enum status long_integers_parse(const char *what, const char *text, size_t len,
                                struct json_limits limits, enum long_integers as, json_t **out,
                                struct error *err);
