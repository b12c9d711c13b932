#include "router/api/form.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"
#include "lib/base/macros.h"

enum { NAME_BYTES = 64, BOUNDARY_BYTES = 71, PART_HEAD_BYTES = 8192 };

static bool has_prefix(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

bool form_is_form(const char *content_type, const char *body, size_t len) {
    return has_prefix(content_type, "multipart/form-data") ||
           (has_prefix(content_type, "application/x-www-form-urlencoded") &&
            (len == 0 || body[0] != '{'));
}

/* Copies the value of `key` from the header's line, which reads `value; key=word; key="text"`. */
static bool header_parameter(const char *line, const char *key, char *out, size_t size) {
    const char *at = line + strcspn(line, ";\r");
    while (*at == ';') {
        at += 1 + strspn(at + 1, " \t");
        bool found = has_prefix(at, key) && at[strlen(key)] == '=';
        at += strcspn(at, "=;\r");
        at += *at == '=';
        bool quoted = *at == '"';
        at += quoted;
        size_t len = strcspn(at, quoted ? "\"\r" : "; \t\r");
        if (found) {
            snprintf(out, size, "%.*s", (int)len, at);
            return true;
        }
        at += len + strcspn(at + len, ";\r");
    }
    return false;
}

/* A part begins with the line break that ends its boundary. */
static enum status read_part(const char *part, size_t len, form_field_handler *handle,
                             void *context, struct error *err) {
    char head[PART_HEAD_BYTES], name[NAME_BYTES];
    const char *blank = memmem(part, MIN(len, sizeof head), "\r\n\r\n", 4);
    if (!blank)
        return error_set(err, ST_INVALID, "a part of the form has no blank line after its headers");
    size_t head_len = (size_t)(blank - part);
    memcpy(head, part, head_len);
    head[head_len] = '\0';
    const char *line = strcasestr(head, "\r\ncontent-disposition:");
    if (!line || !header_parameter(line + 2, "name", name, sizeof name))
        return error_set(err, ST_INVALID, "a part of the form has no Content-Disposition name");
    char file[NAME_BYTES];
    bool names_file = header_parameter(line + 2, "filename", file, sizeof file) && *file;
    size_t value_len = len - head_len - 4;
    return value_len || names_file ? handle(context, name, blank + 4, value_len, err) : ST_OK;
}

static enum status read_multipart(const char *content_type, const char *body, size_t len,
                                  form_field_handler *handle, void *context, struct error *err) {
    char delimiter[4 + BOUNDARY_BYTES] = "\r\n--";
    if (!header_parameter(content_type, "boundary", delimiter + 4, BOUNDARY_BYTES) || !delimiter[4])
        return error_set(err, ST_INVALID, "Content-Type is multipart but names no boundary");
    size_t n = strlen(delimiter);
    const char *end = body + len;
    /* The first has no line before it. */
    const char *at = memmem(body, len, delimiter + 2, n - 2);
    if (!at)
        return error_set(err, ST_INVALID,
                         "the form does not hold the boundary of its Content-Type");
    for (at += n - 2; end - at < 2 || memcmp(at, "--", 2) != 0;) {
        const char *next = memmem(at, (size_t)(end - at), delimiter, n);
        if (!next)
            return error_set(err, ST_INVALID, "the form ends before its closing boundary");
        TRY(read_part(at, (size_t)(next - at), handle, context, err));
        at = next + n;
    }
    return ST_OK;
}

/* As in browsers, a percent sign with no two digits after it is itself. */
static void unescape(const char *at, const char *end, struct buf *out) {
    out->len = 0;
    char *begin = buf_reserve(out, (size_t)(end - at)), *to = begin;
    for (; at < end; at++) {
        if (*at == '%' && end - at > 2 && isxdigit((unsigned char)at[1]) &&
            isxdigit((unsigned char)at[2])) {
            *to++ = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else {
            *to++ = (char)(*at == '+' ? ' ' : *at);
        }
    }
    buf_commit(out, (size_t)(to - begin));
}

static const char *find_or_end(const char *at, const char *end, char c) {
    const char *found = memchr(at, c, (size_t)(end - at));
    return found ? found : end;
}

static enum status read_urlencoded(const char *body, size_t len, form_field_handler *handle,
                                   void *context, struct error *err) {
    struct buf name = {0}, value = {0};
    enum status status = ST_OK;
    for (const char *at = body, *end = body + len; at < end && status == ST_OK;) {
        const char *stop = find_or_end(at, end, '&'), *equals = find_or_end(at, stop, '=');
        unescape(at, MIN(equals, at + MIN(stop - at, NAME_BYTES - 1)), &name);
        unescape(equals + (equals < stop), stop, &value);
        if (value.len)
            status = handle(context, name.data, value.data, value.len, err);
        at = stop + (stop < end);
    }
    buf_free(&name);
    buf_free(&value);
    return status;
}

enum status form_read(const char *content_type, const char *body, size_t len,
                      form_field_handler *handle, void *context, struct error *err) {
    if (has_prefix(content_type, "multipart/"))
        return read_multipart(content_type, body, len, handle, context, err);
    return read_urlencoded(body, len, handle, context, err);
}
