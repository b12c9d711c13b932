/* charset.h: a set of code points, as a list of words: the first and the last of each range. It is
 * *tidy* if the ranges ascend and do not touch. One thread at a time for each set. */
#pragma once

#include <stdbool.h>

#include "lib/grammar/interner.h"

enum { CHAR_MAX_CODE = 0x10FFFF, CHAR_FIRST_SURROGATE = 0xD800, CHAR_LAST_SURROGATE = 0xDFFF };

void charset_add(struct words *set, uint32_t low, uint32_t high);
/* Adds a general category of Unicode, such as "Lu", or all with one first letter. False if there is
 * none of that name. */
bool charset_add_category(struct words *set, const char *name);
void charset_tidy(struct words *set);
void charset_invert(struct words *set); /* leaves it tidy */

enum coverage { COVERS_NONE, COVERS_SOME, COVERS_ALL };
/* For a tidy set. */
enum coverage charset_covers(const struct words *set, uint32_t low, uint32_t high);
