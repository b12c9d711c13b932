#include "lib/grammar/alphabet.h"

/* clang-format off */
#define ASCII(low, high) {1, {{low, high}}}
#define TAIL {0x80, 0xBF}
/* What is printable, but for what ends or escapes a JSON string or opens a tag. */
#define PLAIN ASCII(' ', '!'), ASCII('#', ';'), ASCII('=', '['), ASCII(']', '~')

#define LETTERS ASCII('a', 'z'), ASCII('A', 'Z')
/* The blocks of the most used scripts, where they hold no space or digit. */
#define SCRIPTS                                                                                    \
    {2, {{0xC3, 0xD8}, TAIL}},                       /* Latin, Greek, Cyrillic, Hebrew, Arabic */  \
    {2, {{0xD9, 0xD9}, {0x80, 0x9F}}},               /* more Arabic */                             \
    {3, {{0xE0, 0xE0}, {0xB8, 0xB8}, TAIL}},         /* Thai */                                    \
    {3, {{0xE0, 0xE0}, {0xB9, 0xB9}, {0x80, 0x8F}}},                                               \
    {3, {{0xE1, 0xE1}, {0xB8, 0xBB}, TAIL}},         /* Vietnamese */                              \
    {3, {{0xE3, 0xE3}, {0x81, 0xBF}, TAIL}},         /* kana */                                    \
    {3, {{0xE4, 0xE9}, TAIL, TAIL}},                 /* Han */                                     \
    {3, {{0xEA, 0xEA}, {0xB0, 0xBF}, TAIL}},         /* Hangul */                                  \
    {3, {{0xEB, 0xEC}, TAIL, TAIL}},                                                               \
    {3, {{0xED, 0xED}, {0x80, 0x9F}, TAIL}}

const struct alphabet ALPHABETS[ALPHABET_COUNT] = {
    {0x01, false, {ASCII('a', 'z')}},
    {0x03, false, {LETTERS}},
    {0x07, false, {LETTERS, SCRIPTS}},
    {0x08, true, {ASCII('a', 'z')}},
    {0x18, true, {LETTERS}},
    {0x38, true, {LETTERS, SCRIPTS}},
    {0x5B, false, {PLAIN}},
    /* And all beyond ASCII but U+2028 and U+2029, which a pattern's dot does not match. */
    {0xFF, false, {
            PLAIN,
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
    size_t count = a->spaced;
    if (a->spaced && (len == 0 || bytes[0] != ' '))
        return 0;
    for (size_t at = count, n; at < len; at += n, count++)
        if ((n = char_bytes(a, bytes + at, len - at)) == 0)
            return 0;
    return count;
}
