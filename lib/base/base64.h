/* base64.h: RFC 4648 encoding, and a decoder for what clients really send. Pure functions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/buf.h"

/* Appends the standard alphabet's encoding, padded. */
void base64_encode(struct buf *out, const void *data, size_t len);

/* The room that decoding `len` characters needs. */
static inline size_t base64_decoded_room(size_t len) {
    return len / 4 * 3 + 3;
}

/* Takes the standard and URL-safe alphabets, with or without padding, and skips white space.
 * On true *size is the number of bytes written; on false, the offset of the bad character, or
 * `len` if the text stops in the middle of a byte. */
bool base64_decode(const char *text, size_t len, void *out, size_t *size);
