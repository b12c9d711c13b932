/* position.h: where a token is, for rotary embeddings. Not its index in the cache. */
#pragma once

#include <stdint.h>

enum { PLANE_TIME, PLANE_HEIGHT, PLANE_WIDTH, POSITION_PLANES };

/* Text has the same value in every plane. */
struct position {
    uint32_t plane[POSITION_PLANES];
};

/* Of a sequence's index-th token. `given` holds those of its prompt, after which they go on from
 * `next`; or it is NULL, and a token's position is its index. */
static inline struct position position_at(const struct position *given, uint32_t n_prompt,
                                          uint32_t next, uint32_t index) {
    if (given && index < n_prompt)
        return given[index];
    uint32_t p = given ? next + index - n_prompt : index;
    struct position text = {{p, p, p}};
    return text;
}
