/* product.cuh: our own matrix products, dense or with rows grouped by expert, from bf16 or FP8
 * weights. None takes ACT_GELU. */
#pragma once

#include "lib/compute/cuda/backend.cuh"

constexpr uint32_t STREAM_ROWS = 16, STREAM_TILE_ROWS = 8, SLICED_ROWS = 64, TILED_ROWS = 128;
constexpr uint32_t STREAM_NORM_COLS = 6144;

/* For few rows the depth falls into this many runs of whole lines of 128 bytes, which are summed
 * apart and then in order. So warps or blocks can share a depth and still agree. */
constexpr uint32_t SLICES = 8;

/* Rows [first, first + count) of y are multiplied by one expert's matrix. */
struct RowTile {
    uint32_t expert, first, count;
};

struct Product {
    linear_op op; /* op.w is the first expert's matrix, and the others follow it */
    /* Without tiles, all rows of y use op.w. */
    const RowTile *tiles;
    const uint32_t *n_tiles;
    uint32_t max_tiles, n_experts;
    const uint32_t *x_rows; /* optional: the row of x behind each row of y */
    /* From parts_of: blocks share the depth, and each part's sums follow the last one's in y. */
    uint32_t parts = 1, part_steps = ~0U;
};

/* At most `rows` <= STREAM_ROWS rows, or tiles of that many. In slices. */
void stream_product(device *d, const Product &p, uint32_t rows);
/* One row of at most STREAM_NORM_COLS, which is the norm of one F32 row, with cuda_norm's bits. */
void stream_normed_product(device *d, const norm_op &norm, const linear_op &op);
/* Any number of rows, or tiles of at most TILED_ROWS. A row's bits do not depend on the others.
 * `sliced` takes no tiles, is quick up to SLICED_ROWS, and gives the bits of stream_product. */
void tiled_product(device *d, const Product &p, bool sliced);
/* The same on Hopper's tensor cores, where wide_takes it, and `sliced` takes tiles of SLICED_ROWS.
 * FP8 weights meet x as FP8, and so give other bits. That copy of x, or the one in the order of
 * x_rows, goes to `room`, which is as large as wide_inputs_room carves. */
bool wide_takes(device *d, const linear_op &op);
void wide_product(device *d, const Product &p, bool sliced, void *room);

/* The product of op's x and w in at most `parts` parts, with its sums carved from `room`; and then
 * the rest of op, from those sums. */
Product parts_of(const linear_op &op, uint32_t parts, Carver &room);
void gather_parts(device *d, const linear_op &op, const Product &parts);

/* The lines of 128 bytes in a row of weights, and how many of them each of `parts` parts has. */
inline HOST_AND_DEVICE uint32_t steps_of(const tensor &w, uint32_t parts = 1) {
    return CEIL_DIV(CEIL_DIV(w.cols, w.type == DTYPE_F8 ? 128 : 64), parts);
}

struct WideInputs {
    tensor x;
    float *scales; /* of FP8: for every SCALE_BLOCK columns in turn, one a row */
};

WideInputs wide_inputs_room(Carver &carver, dtype type, uint32_t rows, uint32_t cols);
void wide_inputs_fill(device *d, const WideInputs &to, const Product &p);
