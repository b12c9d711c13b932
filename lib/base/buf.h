/* buf.h: a growing run of bytes, always followed by a NUL once written to. Starts as {0}.
 * One thread at a time. Growth follows mem.h: callers bound what they append. */
#pragma once

#include <stddef.h>

struct buf {
    char *data;
    size_t len, capacity;
};

/* Makes room for `extra` more bytes and returns where they go; buf_commit counts them. */
char *buf_reserve(struct buf *b, size_t extra);
void buf_commit(struct buf *b, size_t written);
void buf_append(struct buf *b, const void *data, size_t len);
void buf_puts(struct buf *b, const char *text);
void buf_putc(struct buf *b, char c);
void buf_printf(struct buf *b, const char *fmt, ...) __attribute__((format(printf, 2, 3)));
/* Removes the first n bytes. */
void buf_drop(struct buf *b, size_t n);
/* Hands the bytes to the caller, who frees them, and leaves the buffer empty. Never NULL. */
char *buf_take(struct buf *b);
void buf_free(struct buf *b);
