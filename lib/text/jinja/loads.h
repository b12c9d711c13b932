/* loads.h: Python's json.loads, in its two steps. Each ends the job on failure, as pyjson.h
 * describes, and its result may point into its input. */
#pragma once

#include "lib/text/jinja/value.h"
#include "lib/text/pyjson.h"

/* Finds the encoding, which is UTF-8, UTF-16 or UTF-32, and gives UTF-8 with no byte order mark.
 * With `strict` it only checks that the bytes are UTF-8. */
struct span decode_json(struct vm *vm, const char *bytes, size_t len, bool strict);
struct value read_json(struct vm *vm, struct span text, const struct pyjson_rules *rules);

static inline bool is_surrogate(uint32_t c) {
    return c >= 0xD800 && c < 0xE000;
}

/* The character of a surrogate pair, or 0 if these are not one. */
static inline uint32_t join_surrogates(uint32_t high, uint32_t low) {
    bool pair = high >> 10 == 0xD800 >> 10 && low >> 10 == 0xDC00 >> 10;
    return pair ? 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF)) : 0;
}
