/* tensor.h: a view of a matrix in a device's memory. Owns nothing; passed by value. */
#pragma once

#include "lib/base/dtype.h"

struct tensor {
    void *data; /* NULL: no tensor */
    enum dtype type;
    uint32_t rows, cols;
    size_t stride; /* values from one row to the next */
};

static inline void *tensor_row(struct tensor t, size_t row) {
    return (char *)t.data + row * t.stride * dtype_size(t.type);
}

static inline struct tensor tensor_rows(struct tensor t, uint32_t first, uint32_t n) {
    t.data = t.data ? tensor_row(t, first) : NULL;
    t.rows = n;
    return t;
}

static inline struct tensor tensor_cols(struct tensor t, uint32_t first, uint32_t n) {
    t.data = t.data ? (char *)t.data + first * dtype_size(t.type) : NULL;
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
