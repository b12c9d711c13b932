#include "lib/base/mem.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"

static void *checked(void *memory) {
    if (!memory) {
        log_error("out of memory");
        abort();
    }
    return memory;
}

void *xmalloc(size_t bytes) {
    return checked(malloc(MAX(bytes, 1)));
}

void *xcalloc(size_t count, size_t size) {
    return checked(calloc(MAX(count, 1), size));
}

void *xrealloc(void *old, size_t count, size_t size) {
    return checked(reallocarray(old, MAX(count, 1), size));
}

void *xmemdup(const void *data, size_t bytes) {
    char *copy = xmalloc(bytes + 1);
    if (bytes)
        memcpy(copy, data, bytes);
    copy[bytes] = '\0';
    return copy;
}

char *xstrdup(const char *text) {
    return xmemdup(text, strlen(text));
}

char *xasprintf(const char *fmt, ...) {
    char *text;
    va_list args;
    va_start(args, fmt);
    int len = vasprintf(&text, fmt, args);
    va_end(args);
    return checked(len < 0 ? NULL : text);
}

void *xgrow(void *items, size_t *capacity, size_t need, size_t size) {
    if (items && need <= *capacity)
        return items;
    *capacity = MAX(need, MAX(*capacity * 2, 8));
    return xrealloc(items, *capacity, size);
}
