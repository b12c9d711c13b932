/* effort.h: what one compilation may still spend, and its first failure. After a failure every
 * function that takes the effort returns at once, with a result that is safe and means nothing, so
 * callers check once, at the end. Memory is charged for as work, which bounds both. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

/* A unit is a few nanoseconds, or about a byte. */
enum { EFFORT_LIMIT = 40000000 };

struct effort {
    int64_t left;
    struct error err;
};

static inline bool effort_ok(const struct effort *e) {
    return e->err.code == ST_OK;
}

#define effort_fail(e, ...)                                                                        \
    (effort_ok(e) ? (void)error_set(&(e)->err, ST_INVALID, __VA_ARGS__) : (void)0)

/* False after any failure. */
static inline bool effort_spend(struct effort *e, uint64_t work) {
    if ((e->left -= (int64_t)work) < 0)
        effort_fail(e, "is too large or too complex to compile");
    return effort_ok(e);
}
