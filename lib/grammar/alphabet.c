#include "lib/grammar/alphabet.h"

/* clang-format off */
#define ASCII(low, high) {1, {{low, high}}}
#define TAIL {0x80, 0xBF}
/* What is printable, but for what ends or escapes a JSON string or opens a tag. */
#define PLAIN ASCII(' ', '!'), ASCII('#', ';'), ASCII('=', '['), ASCII(']', '~')

const struct alphabet ALPHABETS[ALPHABET_COUNT] = {
    {0x01, {ASCII('a', 'z')}},
    {0x03, {ASCII('a', 'z'), ASCII(' ', ' ')}},
    {0x05, {ASCII('a', 'z'), ASCII('A', 'Z')}},
    {0x0F, {ASCII('a', 'z'), ASCII('A', 'Z'), ASCII(' ', ' ')}},
    {0x1F, {PLAIN}},
    /* And all beyond ASCII but U+2028 and U+2029, which a pattern's dot does not match. */
    {0x3F, {PLAIN,
            {2, {{0xC2, 0xDF}, TAIL}},
            {3, {{0xE3, 0xEC}, TAIL, TAIL}},
            {3, {{0xE0, 0xE0}, {0xA0, 0xBF}, TAIL}},
            {3, {{0xE1, 0xE1}, TAIL, TAIL}},
            {3, {{0xE2, 0xE2}, {0x80, 0x80}, {0x80, 0xA7}}},
            {3, {{0xE2, 0xE2}, {0x80, 0x80}, {0xAA, 0xBF}}},
            {3, {{0xE2, 0xE2}, {0x81, 0xBF}, TAIL}},
            {3, {{0xED, 0xED}, {0x80, 0x9F}, TAIL}},
            {3, {{0xEE, 0xEF}, TAIL, TAIL}},
            {4, {{0xF0, 0xF0}, {0x90, 0xBF}, TAIL, TAIL}}}},
};
/* clang-format on */

static size_t char_bytes(const struct alphabet *a, const uint8_t *bytes, size_t len) {
    for (const struct char_form *form = a->forms; form->len; form++) {
        size_t n = 0;
        while (n < form->len && n < len && bytes[n] >= form->bytes[n].low &&
               bytes[n] <= form->bytes[n].high)
            n++;
        if (n == form->len)
            return n;
    }
    return 0;
}

size_t alphabet_length(const struct alphabet *a, const uint8_t *bytes, size_t len) {
    size_t count = 0;
    for (size_t at = 0, n; at < len; at += n, count++)
        if ((n = char_bytes(a, bytes + at, len - at)) == 0)
            return 0;
    return count;
}
