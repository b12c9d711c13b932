/* mem.h: allocation that ends the process on failure, for bookkeeping whose size admission has
 * already bounded. Memory whose size a client picks (bodies, pixels, rows) uses plain malloc and
 * fails that one request instead. Any thread. Everything here is released with free. */
#pragma once

#include <stddef.h>

void *xmalloc(size_t bytes) __attribute__((returns_nonnull, malloc));
void *xcalloc(size_t count, size_t size) __attribute__((returns_nonnull, malloc));
void *xrealloc(void *old, size_t count, size_t size) __attribute__((returns_nonnull));
/* A copy of the bytes with a NUL after them. */
void *xmemdup(const void *data, size_t bytes) __attribute__((returns_nonnull, malloc));
char *xstrdup(const char *text) __attribute__((returns_nonnull, malloc));
char *xasprintf(const char *fmt, ...) __attribute__((returns_nonnull, format(printf, 1, 2)));
/* Returns the array with room for at least `need` items, doubling *capacity as required. */
void *xgrow(void *items, size_t *capacity, size_t need, size_t size)
    __attribute__((returns_nonnull));
