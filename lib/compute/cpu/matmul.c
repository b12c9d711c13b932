#include "lib/compute/cpu/matmul.h"

#include "lib/base/macros.h"
#include "lib/compute/cpu/simd.h"

enum {
    TILE_ROWS = 6, /* 12 accumulators, two panel vectors and a broadcast: AVX2's registers */
    DOT_ROWS = 3,  /* likewise, against DOT_COLS rows of w */
    DOT_COLS = 4,
    WIDE_TILE_ROWS = 8, /* more would crowd one set of the cache when x's rows are pages apart */
    PACK_FROM = 12,     /* with fewer rows of x, transposing w costs more than it saves */
    PACK_DEPTH = 256,   /* a packed panel stays in the first-level cache */
    LINE_BYTES = 64,
};

static inline struct floats offset(struct floats f, size_t row, size_t col) {
    return (struct floats){f.data + row * f.stride + col, f.stride};
}

/* Defines the product for two vectors' worth of columns, in tiles of `most` rows and then fewer. */
#define DEFINE_COLUMNS(name, vector, most)                                                         \
    INLINE void name##_tile(struct floats out, struct floats x, const int m, struct floats panel,  \
                            uint32_t k, bool accumulate) {                                         \
        const size_t lanes = sizeof(vector) / sizeof(float);                                       \
        vector low[most], high[most];                                                              \
        for (int i = 0; i < m; i++) {                                                              \
            low[i] = high[i] = (vector){0};                                                        \
            if (accumulate) {                                                                      \
                low[i] = *(vector##_anywhere *)(out.data + i * out.stride);                        \
                high[i] = *(vector##_anywhere *)(out.data + i * out.stride + lanes);               \
            }                                                                                      \
        }                                                                                          \
        _Pragma("GCC unroll 2") for (size_t p = 0; p < k; p++) {                                   \
            vector a = *(vector##_anywhere *)(panel.data + p * panel.stride);                      \
            vector b = *(vector##_anywhere *)(panel.data + p * panel.stride + lanes);              \
            for (int i = 0; i < m; i++) {                                                          \
                low[i] += a * x.data[i * x.stride + p];                                            \
                high[i] += b * x.data[i * x.stride + p];                                           \
            }                                                                                      \
        }                                                                                          \
        for (int i = 0; i < m; i++) {                                                              \
            *(vector##_anywhere *)(out.data + i * out.stride) = low[i];                            \
            *(vector##_anywhere *)(out.data + i * out.stride + lanes) = high[i];                   \
        }                                                                                          \
    }                                                                                              \
    INLINE void name(struct floats out, struct floats x, uint32_t m, struct floats panel,          \
                     uint32_t k, bool accumulate) {                                                \
        uint32_t i = 0;                                                                            \
        for (; i + (most) <= m; i += (most))                                                       \
            name##_tile(offset(out, i, 0), offset(x, i, 0), most, panel, k, accumulate);           \
        for (; i + 3 <= m; i += 3)                                                                 \
            name##_tile(offset(out, i, 0), offset(x, i, 0), 3, panel, k, accumulate);              \
        for (; i < m; i++)                                                                         \
            name##_tile(offset(out, i, 0), offset(x, i, 0), 1, panel, k, accumulate);              \
    }

DEFINE_COLUMNS(sixteen_columns, f32x8, TILE_ROWS)
DEFINE_COLUMNS(thirty_two_columns, f32x16, WIDE_TILE_ROWS)

VECTORISED static void half_panel(struct floats out, struct floats x, uint32_t m,
                                  struct floats panel, uint32_t k, bool accumulate) {
    sixteen_columns(out, x, m, panel, k, accumulate);
}

WIDE static void whole_panel(struct floats out, struct floats x, uint32_t m, struct floats panel,
                             uint32_t k, bool accumulate) {
    thirty_two_columns(out, x, m, panel, k, accumulate);
}

void matmul_panels(struct floats out, struct floats x, uint32_t m, struct floats panels, size_t n,
                   uint32_t k, bool accumulate) {
    size_t j = 0;
    for (; has_wide_vectors() && j + PANEL <= n; j += PANEL)
        whole_panel(offset(out, 0, j), x, m, offset(panels, 0, j), k, accumulate);
    for (; j < n; j += HALF_PANEL)
        half_panel(offset(out, 0, j), x, m, offset(panels, 0, j), k, accumulate);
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
    for (size_t p = 0; p < k; p += LANES) {
        /* The processor's own prefetching loses its way among short rows. */
        prefetch(w->data[first], DOT_COLS * (w->row_bytes + p * dtype_size(type)));
        for (int j = 0; j < DOT_COLS; j++) {
            f32x8 weights = load_weights(w, type, first + j, p);
            for (int i = 0; i < m; i++)
                sums[i][j] += weights * load8(x.data + i * x.stride + p);
        }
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

INLINE void pack(float *panel, const struct panel_rows *w, const enum dtype type, size_t first,
                 size_t depth) {
    for (size_t j = 0; j < PANEL; j += LANES)
        for (size_t p = 0; p < depth; p += LANES) {
            f32x8 block[LANES];
            for (size_t i = 0; p * dtype_size(type) % LINE_BYTES == 0 && i < LANES; i++)
                prefetch(w->data[j + i], (first + p + PACK_DEPTH) * dtype_size(type));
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
        matmul_panels(out, offset(x, 0, first), m, (struct floats){panel, PANEL}, PANEL, depth,
                      first > 0);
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
