/* blocks.h: device memory cut into equal numbered blocks, such as KV pages. Owns nothing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Layer after layer, each with `count` blocks. A block's size is a multiple of 16. */
struct blocks {
    void *data;
    size_t bytes;
    uint32_t count, layers;
};

struct block_copy {
    uint32_t from, to;
};

/* No block that one of these writes is read or written by another. */
struct copy_list {
    struct block_copy *items;
    uint32_t n;
};
