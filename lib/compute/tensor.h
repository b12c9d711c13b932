/* tensor.h: a view of a matrix in a device's memory. Owns nothing; passed by value. */
#pragma once

#include "lib/base/dtype.h"
#include "lib/base/macros.h"

enum { SCALE_BLOCK = 128 };

struct tensor {
    void *data; /* NULL: no tensor */
    enum dtype type;
    uint32_t rows, cols;
    size_t stride; /* values from one row to the next */
    /* Only DTYPE_F8 has scales, by which its values are multiplied; its width and stride are
     * multiples of 16. With a scale_stride of 0 there is one a row. Otherwise there is one for each
     * square of SCALE_BLOCK, that many (a multiple of 4) from one row of squares to the next, and
     * views start at the corner of a square. */
    float *scales;
    uint32_t scale_stride;
};

static inline void *tensor_row(struct tensor t, size_t row) {
    return (char *)t.data + row * t.stride * dtype_size(t.type);
}

static inline HOST_AND_DEVICE float *tensor_scale(struct tensor t, size_t row, uint32_t col) {
    return t.scales +
           (t.scale_stride ? row / SCALE_BLOCK * t.scale_stride + col / SCALE_BLOCK : row);
}

static inline struct tensor tensor_rows(struct tensor t, uint32_t first, uint32_t n) {
    t.data = t.data ? tensor_row(t, first) : NULL;
    t.scales = t.scales ? tensor_scale(t, first, 0) : NULL;
    t.rows = n;
    return t;
}

static inline struct tensor tensor_cols(struct tensor t, uint32_t first, uint32_t n) {
    t.data = t.data ? (char *)t.data + first * dtype_size(t.type) : NULL;
    t.scales = t.scales ? tensor_scale(t, 0, first) : NULL;
    t.cols = n;
    return t;
}

/* The same memory as a dense matrix of another shape. */
static inline struct tensor tensor_reshape(struct tensor t, uint32_t rows, uint32_t cols) {
    t.rows = rows;
    t.stride = t.cols = cols;
    return t;
}

static inline size_t tensor_bytes(struct tensor t) {
    return t.rows * t.stride * dtype_size(t.type);
}
