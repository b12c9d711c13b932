#include "lib/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/utf8.h"

/* Messages quote client bytes and are cut anywhere, yet they end up in JSON strings. */
static void mask_bad_utf8(char *text) {
    size_t len = strlen(text);
    for (size_t at = utf8_valid_prefix(text, len); at < len;) {
        text[at] = '?';
        at += utf8_valid_prefix(text + at, len - at);
    }
}

enum status error_set(struct error *err, enum status code, const char *fmt, ...) {
    char text[sizeof err->text]; /* an argument may point into err */
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    mask_bad_utf8(text);
    memcpy(err->text, text, strlen(text) + 1);
    err->code = code;
    return code;
}

enum status error_prefix(struct error *err, const char *fmt, ...) {
    char context[sizeof err->text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(context, sizeof context, fmt, args);
    va_end(args);
    return error_set(err, err->code, "%s: %s", context, err->text);
}
