/* tile.h: a rectangle that a tower encodes on its own. */
#pragma once

#include <stdint.h>

struct tile {
    uint32_t width, height;
    const uint8_t *pixels; /* RGB, row by row */
};
