#include "lib/base/buf.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

char *buf_reserve(struct buf *b, size_t extra) {
    b->data = xgrow(b->data, &b->capacity, b->len + extra + 1, 1);
    return b->data + b->len;
}

void buf_commit(struct buf *b, size_t written) {
    b->len += written;
    b->data[b->len] = '\0';
}

void buf_append(struct buf *b, const void *data, size_t len) {
    char *to = buf_reserve(b, len);
    if (len)
        memcpy(to, data, len);
    buf_commit(b, len);
}

void buf_puts(struct buf *b, const char *text) {
    buf_append(b, text, strlen(text));
}

void buf_putc(struct buf *b, char c) {
    buf_append(b, &c, 1);
}

void buf_printf(struct buf *b, const char *fmt, ...) {
    for (size_t room = 64;;) {
        va_list args;
        va_start(args, fmt);
        int len = vsnprintf(buf_reserve(b, room), room + 1, fmt, args);
        va_end(args);
        if (len < 0 || (size_t)len <= room) {
            buf_commit(b, len < 0 ? 0 : (size_t)len);
            return;
        }
        room = (size_t)len;
    }
}

void buf_drop(struct buf *b, size_t n) {
    if (n == 0)
        return;
    b->len -= n;
    memmove(b->data, b->data + n, b->len);
    b->data[b->len] = '\0';
}

char *buf_take(struct buf *b) {
    buf_append(b, "", 0);
    char *data = b->data;
    *b = (struct buf){0};
    return data;
}

void buf_free(struct buf *b) {
    free(b->data);
    *b = (struct buf){0};
}
