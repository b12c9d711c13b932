#include "lib/compute/cpu/matmul.h"

#include "lib/base/macros.h"
#include "lib/compute/cpu/simd.h"

enum {
    TILE_ROWS = 6, /* 12 accumulators, two panel vectors and a broadcast: AVX2's registers */
    DOT_ROWS = 3,  /* likewise, against DOT_COLS rows of w */
    DOT_COLS = 4,
    PACK_FROM = 12,    /* with fewer rows of x, transposing w costs more than it saves */
    PACK_DEPTH = 1024, /* a packed panel stays in the second-level cache */
};

static inline struct floats offset(struct floats f, size_t row, size_t col) {
    return (struct floats){f.data + row * f.stride + col, f.stride};
}

INLINE void panel_tile(struct floats out, struct floats x, const int m, struct floats panel,
                       uint32_t k, bool accumulate) {
    f32x8 low[TILE_ROWS], high[TILE_ROWS];
    for (int i = 0; i < m; i++) {
        low[i] = accumulate ? load8(out.data + i * out.stride) : splat(0);
        high[i] = accumulate ? load8(out.data + i * out.stride + LANES) : splat(0);
    }
    for (size_t p = 0; p < k; p++) {
        f32x8 a = load8(panel.data + p * panel.stride);
        f32x8 b = load8(panel.data + p * panel.stride + LANES);
        for (int i = 0; i < m; i++) {
            float value = x.data[i * x.stride + p];
            low[i] += a * value;
            high[i] += b * value;
        }
    }
    for (int i = 0; i < m; i++) {
        store8(out.data + i * out.stride, low[i]);
        store8(out.data + i * out.stride + LANES, high[i]);
    }
}

VECTORISED void matmul_panel(struct floats out, struct floats x, uint32_t m, struct floats panel,
                             uint32_t k, bool accumulate) {
    uint32_t i = 0;
    for (; i + TILE_ROWS <= m; i += TILE_ROWS)
        panel_tile(offset(out, i, 0), offset(x, i, 0), TILE_ROWS, panel, k, accumulate);
    for (; i + 3 <= m; i += 3)
        panel_tile(offset(out, i, 0), offset(x, i, 0), 3, panel, k, accumulate);
    for (; i < m; i++)
        panel_tile(offset(out, i, 0), offset(x, i, 0), 1, panel, k, accumulate);
}

INLINE f32x8 load_weights(const struct panel_rows *w, const enum dtype type, size_t row,
                          size_t at) {
    if (type == DTYPE_F8)
        return load8_f8((const uint8_t *)w->data[row] + at) *
               w->scales[row][w->blocks ? at / SCALE_BLOCK : 0];
    return type == DTYPE_F32 ? load8((const float *)w->data[row] + at)
                             : load8_bf16((const uint16_t *)w->data[row] + at);
}

INLINE void dot_tile(struct floats out, struct floats x, const int m, const struct panel_rows *w,
                     const enum dtype type, size_t first, uint32_t k) {
    f32x8 sums[DOT_ROWS][DOT_COLS] = {{{0}}};
    for (size_t p = 0; p < k; p += LANES)
        for (int j = 0; j < DOT_COLS; j++) {
            f32x8 weights = load_weights(w, type, first + j, p);
            for (int i = 0; i < m; i++)
                sums[i][j] += weights * load8(x.data + i * x.stride + p);
        }
    for (int i = 0; i < m; i++)
        for (int j = 0; j < DOT_COLS; j++)
            out.data[i * out.stride + first + j] = sum8(sums[i][j]);
}

INLINE void dot_rows(struct floats out, struct floats x, uint32_t m, const struct panel_rows *w,
                     const enum dtype type, uint32_t k) {
    for (uint32_t j = 0; j < PANEL; j += DOT_COLS) {
        uint32_t i = 0;
        for (; i + DOT_ROWS <= m; i += DOT_ROWS)
            dot_tile(offset(out, i, 0), offset(x, i, 0), DOT_ROWS, w, type, j, k);
        for (; i < m; i++)
            dot_tile(offset(out, i, 0), offset(x, i, 0), 1, w, type, j, k);
    }
}

/* Three rounds of interleaving rows i and i + 4 transpose an 8 x 8 block. */
INLINE void transpose8(f32x8 v[LANES]) {
    for (int round = 0; round < 3; round++) {
        f32x8 next[LANES];
        for (size_t i = 0; i < 4; i++) {
            next[2 * i] = __builtin_shufflevector(v[i], v[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] = __builtin_shufflevector(v[i], v[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        for (int i = 0; i < LANES; i++)
            v[i] = next[i];
    }
}

INLINE void pack(float *panel, const struct panel_rows *w, const enum dtype type, size_t first,
                 size_t depth) {
    for (size_t j = 0; j < PANEL; j += LANES)
        for (size_t p = 0; p < depth; p += LANES) {
            f32x8 block[LANES];
            for (size_t i = 0; i < LANES; i++)
                block[i] = load_weights(w, type, j + i, first + p);
            transpose8(block);
            for (size_t i = 0; i < LANES; i++)
                store8(panel + (p + i) * PANEL + j, block[i]);
        }
}

INLINE void packed_rows(struct floats out, struct floats x, uint32_t m, const struct panel_rows *w,
                        const enum dtype type, uint32_t k) {
    _Alignas(64) float panel[PACK_DEPTH * PANEL];
    for (uint32_t first = 0; first < k; first += PACK_DEPTH) {
        uint32_t depth = MIN(k - first, (uint32_t)PACK_DEPTH);
        pack(panel, w, type, first, depth);
        matmul_panel(out, offset(x, 0, first), m, (struct floats){panel, PANEL}, depth, first > 0);
    }
}

INLINE void typed_rows(struct floats out, struct floats x, uint32_t m, const struct panel_rows *w,
                       const enum dtype type, uint32_t k, enum summation how) {
    if (how == SUM_IN_ORDER)
        packed_rows(out, x, m, w, type, k);
    else
        dot_rows(out, x, m, w, type, k);
}

VECTORISED void matmul_rows(struct floats out, struct floats x, uint32_t m,
                            const struct panel_rows *w, uint32_t k, enum summation how) {
    if (w->type == DTYPE_F32)
        typed_rows(out, x, m, w, DTYPE_F32, k, how);
    else if (w->type == DTYPE_F8)
        typed_rows(out, x, m, w, DTYPE_F8, k, how);
    else
        typed_rows(out, x, m, w, DTYPE_BF16, k, how);
}

enum summation matmul_summation(const struct device *d, uint32_t m) {
    return (d->deterministic ? d->decoding : m < PACK_FROM) ? SUM_IN_LANES : SUM_IN_ORDER;
}
