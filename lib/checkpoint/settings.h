/* settings.h: reads the kinds of setting that every model's config.json has. Failures are kept in
 * the reader, as in lib/base/json.h. */
#pragma once

#include "lib/base/json.h"

enum { SETTING_MAX_WIDTH = 1 << 18 };

/* A count from 1 to max. */
uint32_t setting_count(const struct fields *f, const char *key, uint32_t max, uint32_t fallback);
/* The width of a matrix: a multiple of 8, at most max. */
uint32_t setting_width(const struct fields *f, const char *key, uint32_t max, uint32_t fallback);
/* The index of the value among `choices`, which end with NULL. The first is the default. */
int setting_choice(const struct fields *f, const char *key, const char *const *choices);
/* The same for one entry of a list, with `fallback` if there is no list. */
int setting_entry(const struct fields *f, const char *key, uint32_t index,
                  const char *const *choices, int fallback);
/* An entry of a list of strings; empty if it is anything else. */
const char *setting_name(const struct fields *f, const char *key, size_t index);
/* Refuses any other value than this one. */
void setting_only(const struct fields *f, const char *key, const char *supported);
/* Refuses the setting if it is true. */
void setting_off(const struct fields *f, const char *key);
/* Refuses the setting unless it is absent, null, false or empty. */
void setting_unset(const struct fields *f, const char *key);
