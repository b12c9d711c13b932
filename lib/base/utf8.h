/* utf8.h: strict UTF-8 (no overlong forms, no surrogates). Pure functions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Reads the character at s[0..len) and returns its length in bytes. Returns 0 if the bytes end
 * before it does, and -n if the first n bytes can never become a character. */
int utf8_decode(const char *s, size_t len, uint32_t *code_point);
/* Writes one code point and returns its length. */
int utf8_encode(uint32_t code_point, char out[4]);
/* The length of the longest prefix made of whole, valid characters. */
size_t utf8_valid_prefix(const char *s, size_t len);
