#include "router/output/json_out.h"

#include <string.h>

#include "lib/base/utf8.h"

void json_out_escaped(struct buf *out, char c) {
    static const char plain[] = "\"\\\n\r\t", escaped[] = "\"\\nrt";
    const char *special = memchr(plain, c, sizeof plain - 1);
    if (special)
        buf_append(out, (char[]){'\\', escaped[special - plain]}, 2);
    else if ((unsigned char)c < ' ')
        buf_printf(out, "\\u%04x", c);
    else
        buf_putc(out, c);
}

size_t json_out_bytes(struct buf *out, const char *bytes, size_t len) {
    size_t characters = 0;
    buf_putc(out, '"');
    for (size_t at = 0; at < len; characters++) {
        uint32_t c;
        int n = utf8_decode(bytes + at, len - at, &c);
        if (n <= 0)
            buf_puts(out, "\xEF\xBF\xBD");
        else if (n == 1)
            json_out_escaped(out, bytes[at]);
        else if (c == 0x85 || c == 0x2028 || c == 0x2029) /* some clients split lines at these */
            buf_printf(out, "\\u%04x", c);
        else
            buf_append(out, bytes + at, (size_t)n);
        at = n ? at + (size_t)(n < 0 ? -n : n) : len;
    }
    buf_putc(out, '"');
    return characters;
}

void json_out_string(struct buf *out, const char *text) {
    if (text)
        json_out_bytes(out, text, strlen(text));
    else
        buf_puts(out, "null");
}

void json_out_logprob(struct buf *out, float logprob) {
    if (logprob > -9999 && logprob < 9999)
        buf_printf(out, "%.9g", (double)logprob);
    else
        buf_puts(out, "-9999.0");
}

void json_out_comma(struct buf *out) {
    char last = out->data[out->len - 1];
    if (last != '[' && last != '{')
        buf_putc(out, ',');
}

void json_out_ids(struct buf *out, const uint32_t *ids, size_t count) {
    buf_putc(out, '[');
    for (size_t i = 0; i < count; i++)
        buf_printf(out, i ? ",%u" : "%u", ids[i]);
    buf_putc(out, ']');
}
