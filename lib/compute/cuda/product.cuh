/* product.cuh: our own matrix products, for a few rows and for rows grouped by expert. */
#pragma once

#include "lib/compute/cuda/backend.cuh"

constexpr uint32_t SKINNY_ROWS = 16, GROUPED_ROWS = 128;

/* Rows [first, first + count) of y are multiplied by one expert's matrix. */
struct RowTile {
    uint32_t expert, first, count;
};

struct Product {
    linear_op op; /* op.w is the first expert's matrix, and the others follow it */
    /* Without tiles, all rows of y use op.w. */
    const RowTile *tiles;
    const uint32_t *n_tiles;
    uint32_t max_tiles;
    const uint32_t *x_rows; /* optional: the row of x behind each row of y */
};

/* Tiles of at most `rows` <= SKINNY_ROWS rows. Takes all that linear_op can ask. */
void skinny_product(device *d, const Product &p, uint32_t rows);
/* Tiles of at most GROUPED_ROWS rows. Takes bf16 output, plain or with ACT_SWIGLU. */
void grouped_product(device *d, const Product &p);
