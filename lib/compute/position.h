/* position.h: where a token is, for rotary embeddings. Not its index in the cache. */
#pragma once

#include <stdint.h>

enum { PLANE_TIME, PLANE_HEIGHT, PLANE_WIDTH, POSITION_PLANES };

/* Text has the same value in every plane. */
struct position {
    uint32_t plane[POSITION_PLANES];
};
