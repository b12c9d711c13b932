/* alphabet.h: the sets of characters that most tokens are spelt in. Where a grammar treats all of
 * an alphabet alike, as a string does, its tokens are allowed by their length alone. Constant. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An alphabet comes before any that contains it. */
enum { ALPHABET_COUNT = 8, ALPHABET_MAX_FORMS = 16 };

/* The characters whose bytes each lie in a range. */
struct char_form {
    uint8_t len;
    struct {
        uint8_t low, high;
    } bytes[4];
};

struct alphabet {
    unsigned contains; /* a bit for each alphabet, itself too */
    bool spaced;       /* its tokens begin with a space, which counts as a character */
    struct char_form forms[ALPHABET_MAX_FORMS]; /* ends with one of no length */
};

extern const struct alphabet ALPHABETS[ALPHABET_COUNT];

/* How many of the alphabet's characters the bytes are; 0 if they are anything else. */
size_t alphabet_length(const struct alphabet *a, const uint8_t *bytes, size_t len);
