/* patterns.h: a list of the regular expressions with which configs pick modules. As with Python's
 * re.match, each is held to the start of a name. A list starts zeroed. One thread. */
#pragma once

#include <stddef.h>

#include "lib/base/error.h"

struct patterns {
    void **compiled;
    size_t n, capacity;
};

/* Does nothing if `err` already holds a failure, and keeps its own there. */
void patterns_add(struct patterns *p, struct error *err, const char *fmt, ...)
    __attribute__((format(printf, 3, 4)));
/* The index of the first that matches, or -1. */
int patterns_find(const struct patterns *p, const char *name);
void patterns_free(struct patterns *p);
