#include "router/api/long_integers.h"

#include <ctype.h>
#include <string.h>

#include "lib/base/buf.h"

#define GREATEST "9223372036854775807"

static bool is_long_integer(const char *number, size_t len) {
    size_t sign = *number == '-', n_digits = len - sign, most = strlen(GREATEST);
    for (size_t i = sign; i < len; i++)
        if (!isdigit((unsigned char)number[i]))
            return false;
    if (n_digits != most)
        return n_digits > most;
    return memcmp(number + sign, sign ? "9223372036854775808" : GREATEST, most) > 0;
}

/* Leaves `out` empty if there is nothing to change. */
static void respell(const char *text, size_t len, enum long_integers as, struct buf *out) {
    size_t copied = 0;
    bool in_string = false;
    for (size_t at = 0, end; at < len; at = end) {
        end = at + 1 + (in_string && text[at] == '\\');
        in_string ^= text[at] == '"';
        if (in_string || (text[at] != '-' && !isdigit((unsigned char)text[at])))
            continue;
        while (end < len && text[end] && strchr("0123456789.eE+-", text[end]))
            end++;
        if (!is_long_integer(text + at, end - at))
            continue;
        buf_append(out, text + copied, at - copied);
        buf_puts(out, as == LONG_INTEGERS_QUOTED ? "\"" : "");
        buf_append(out, text + at, end - at);
        buf_puts(out, as == LONG_INTEGERS_QUOTED ? "\"" : ".0");
        copied = end;
    }
    if (copied)
        buf_append(out, text + copied, len - copied);
}

enum status long_integers_parse(const char *what, const char *text, size_t len,
                                struct json_limits limits, enum long_integers as, json_t **out,
                                struct error *err) {
    struct error why;
    enum status status = json_body_parse(what, text, len, limits, out, &why);
    struct buf respelled = {0};
    if (status == ST_INVALID)
        respell(text, len, as, &respelled);
    if (respelled.len)
        status = json_body_parse(what, respelled.data, respelled.len, limits, out, &why);
    buf_free(&respelled);
    if (status != ST_OK)
        *err = why;
    return status;
}
