/* limits.h: bounds on what one picture becomes, which mean the same for every family.
 * Pure functions. */
#pragma once

#include "lib/base/json.h"

/* 0 leaves a bound to the model's own settings. */
struct picture_limits {
    uint32_t min_pixels, max_pixels; /* in the resized picture */
    uint32_t max_tiles;              /* not counting the overview */
    bool low_detail;                 /* one tile, or for a model with no set tile, 512x512's area */
};

/* Lays the numbers that `f` holds over `limits`. */
void picture_limits_read(const struct fields *f, struct picture_limits *limits);
