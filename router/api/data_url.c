#include "router/api/data_url.h"

#include <ctype.h>
#include <curl/curl.h>
#include <string.h>
#include <strings.h>

#include "lib/base/macros.h"
#include "router/image/image.h"

enum { MAX_HEADER_BYTES = 256, MAX_HEADERS = 2, SNIFFED_DIGITS = 32 };

static void skip(struct data_url *url, size_t n) {
    url->payload += n;
    url->len -= n;
}

static void trim(struct data_url *url) {
    while (url->len > 0 && isspace((unsigned char)*url->payload))
        skip(url, 1);
    /* What a Python format string makes of base64 that was left as bytes. */
    if (url->len >= 3 && memcmp(url->payload, "b'", 2) == 0 && url->payload[url->len - 1] == '\'') {
        skip(url, 2);
        url->len--;
    }
}

static bool skip_header(struct data_url *url) {
    const char *comma = memchr(url->payload, ',', MIN(url->len, MAX_HEADER_BYTES));
    if (!comma || strncasecmp(url->payload, "data:", 5) != 0)
        return false;
    for (const char *at = url->payload; at + 6 <= comma; at++)
        url->base64 |= strncasecmp(at, "base64", 6) == 0;
    skip(url, (size_t)(comma + 1 - url->payload));
    trim(url);
    return true;
}

static bool is_bare_picture(const struct data_url *url) {
    uint8_t opening[SNIFFED_DIGITS];
    struct image_file file = {.data = opening};
    return url->len >= SNIFFED_DIGITS &&
           base64_decode(url->payload, SNIFFED_DIGITS, opening, &file.len) &&
           image_format_name(file);
}

bool data_url_parse(const char *text, size_t len, struct data_url *out) {
    *out = (struct data_url){.payload = text, .len = len};
    trim(out);
    int headers = 0; /* a library may put its own before its caller's */
    while (headers < MAX_HEADERS && skip_header(out))
        headers++;
    out->base64 |= headers == 0;
    return headers > 0 || is_bare_picture(out);
}

static enum status decode_plain(const char *text, size_t len, bool base64, uint8_t *out,
                                size_t *size, struct error *err) {
    if (base64_decode(text, len, out, size))
        return ST_OK;
    if (base64 && *size == len)
        return error_set(err, ST_INVALID, "is not valid base64: it is cut short");
    if (base64)
        return error_set(err, ST_INVALID, "is not valid base64: see character %zu after the comma",
                         *size + 1);
    memcpy(out, text, len);
    *size = len;
    return ST_OK;
}

enum status data_url_decode(const struct data_url *url, uint8_t *out, size_t *size,
                            struct error *err) {
    if (!memchr(url->payload, '%', url->len))
        return decode_plain(url->payload, url->len, url->base64, out, size, err);
    int len;
    char *text = curl_easy_unescape(NULL, url->payload, (int)url->len, &len);
    enum status status = text ? decode_plain(text, (size_t)len, url->base64, out, size, err)
                              : error_set(err, ST_NO_MEMORY, "does not fit in memory");
    curl_free(text);
    return status;
}
