/* data_url.h: the bytes of a data URL, as carelessly as clients write one. Pure functions. */
#pragma once

#include <stdint.h>

#include "lib/base/base64.h"
#include "lib/base/error.h"

struct data_url {
    const char *payload; /* borrowed */
    size_t len;
    bool base64; /* the URL says so; the payload may be that even if not */
};

/* False unless the text is a data URL, or else nothing but a picture in base64. The media type is
 * not read. */
bool data_url_parse(const char *text, size_t len, struct data_url *out);

static inline size_t data_url_room(const struct data_url *url) {
    return url->base64 ? base64_decoded_room(url->len) : url->len + 3;
}

/* A failure's text follows the name of a field. */
enum status data_url_decode(const struct data_url *url, uint8_t *out, size_t *size,
                            struct error *err);
