/* The weights are the left operand, which the units take row by row, as it is stored. So x is the
 * one to be transposed, once for all of a matrix's panels, and the sums are transposed back. */
#include "lib/compute/cpu/amx.h"

#include <stdlib.h>

#include "lib/compute/cpu/simd.h"

enum {
    SIDE = 16,  /* a tile is this many rows of this many floats, or of pairs of bfloat16 */
    STEP = 32,  /* values of k in one tile */
    STEPS = 64, /* of the weights that are gathered at once */
    ROW_BYTES = 64,
};

/* One step of a group. A tile has a row for each pair of values, and a column for each row of x. */
struct split_step {
    float tiles[2 /* nearest, rest */][AMX_GROUP / SIDE][SIDE][SIDE];
};

size_t amx_group_bytes(uint32_t k) {
    return CEIL_DIV(k, STEP) * sizeof(struct split_step);
}

INLINE f32x8 nearest_bf16(f32x8 v) {
    u32x8 bits = (u32x8)v;
    return (f32x8)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

INLINE f32x8 pair_up(f32x8 even, f32x8 odd) {
    return (f32x8)((u32x8)nearest_bf16(even) >> 16 | (u32x8)nearest_bf16(odd));
}

/* Sixteen values from `col` on, of eight rows from `row` on. */
INLINE void split_block(struct split_step *steps, struct floats x, uint32_t m, uint32_t k,
                        size_t row, size_t col) {
    f32x8 terms[2][LANES];
    for (size_t i = 0; i < LANES; i++) {
        f32x8 halves[2];
        for (size_t h = 0, at = col; h < 2; h++, at += LANES)
            halves[h] =
                row + i < m && at < k ? load8(x.data + (row + i) * x.stride + at) : splat(0);
        f32x8 even = __builtin_shufflevector(halves[0], halves[1], 0, 2, 4, 6, 8, 10, 12, 14);
        f32x8 odd = __builtin_shufflevector(halves[0], halves[1], 1, 3, 5, 7, 9, 11, 13, 15);
        terms[0][i] = pair_up(even, odd);
        terms[1][i] = pair_up(even - nearest_bf16(even), odd - nearest_bf16(odd));
    }
    for (size_t term = 0; term < 2; term++) {
        transpose8(terms[term]);
        for (size_t i = 0; i < LANES; i++)
            store8(&steps[col / STEP].tiles[term][row / SIDE][col % STEP / 2 + i][row % SIDE],
                   terms[term][i]);
    }
}

VECTORISED void amx_split(void *group, struct floats x, uint32_t m, uint32_t k) {
    for (size_t col = 0; col < ROUND_UP((size_t)k, STEP); col += STEP / 2)
        for (size_t row = 0; row < AMX_GROUP; row += LANES)
            split_block(group, x, m, k, row, col);
}

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TILED __attribute__((target("avx512f,amx-tile,amx-bf16")))
/* GCC's intrinsics do not say that they read and write memory. */
#define SETTLE_MEMORY() __asm__ volatile("" ::: "memory")

bool amx_enable(void) {
    const unsigned amx_bf16_and_tile = 1U << 22 | 1U << 24;
    const long request_permission = 0x1023, tile_data = 18;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & amx_bf16_and_tile) == amx_bf16_and_tile && has_wide_vectors() &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

static const struct {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} eight_whole_tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

struct gathered {
    _Alignas(64) uint16_t steps[STEPS][PANEL][STEP];
};

INLINE void gather(struct gathered *to, const struct panel_rows *w, size_t first, size_t k) {
    for (size_t j = 0; j < PANEL; j++)
        for (size_t s = 0, at = first; s < STEPS && at < k; s++, at += STEP) {
            const uint16_t *from = (const uint16_t *)w->data[j] + at;
            if (at + STEP <= k)
                memcpy(to->steps[s][j], from, ROW_BYTES);
            else
                memcpy(memset(to->steps[s][j], 0, ROW_BYTES), from, (k - at) * sizeof *from);
            prefetch(from, sizeof *from * STEPS * STEP);
        }
}

/* Tiles 0 to 3 are the sums, 4 and 5 the weights, and 6 and 7 a term of x. */
TILED static void multiply(float sums[PANEL][AMX_GROUP], const struct gathered *w,
                           const struct split_step *x, size_t steps) {
    SETTLE_MEMORY();
    _tile_loadd(0, &sums[0][0], sizeof *sums);
    _tile_loadd(1, &sums[0][SIDE], sizeof *sums);
    _tile_loadd(2, &sums[SIDE][0], sizeof *sums);
    _tile_loadd(3, &sums[SIDE][SIDE], sizeof *sums);
    for (size_t s = 0; s < steps; s++) {
        _tile_loadd(4, w->steps[s][0], ROW_BYTES);
        _tile_loadd(5, w->steps[s][SIDE], ROW_BYTES);
        for (size_t term = 0; term < 2; term++) {
            _tile_loadd(6, x[s].tiles[term][0], ROW_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(2, 5, 6);
            _tile_loadd(7, x[s].tiles[term][1], ROW_BYTES);
            _tile_dpbf16ps(1, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, &sums[0][0], sizeof *sums);
    _tile_stored(1, &sums[0][SIDE], sizeof *sums);
    _tile_stored(2, &sums[SIDE][0], sizeof *sums);
    _tile_stored(3, &sums[SIDE][SIDE], sizeof *sums);
    SETTLE_MEMORY();
}

TILED void amx_rows(struct floats out, const void *groups, uint32_t m, const struct panel_rows *w,
                    uint32_t k) {
    size_t n_groups = CEIL_DIV(m, AMX_GROUP), steps = CEIL_DIV(k, STEP);
    _Alignas(64) float sums[AMX_MAX_ROWS / AMX_GROUP][PANEL][AMX_GROUP];
    struct gathered weights;
    memset(sums, 0, n_groups * sizeof *sums);
    _tile_loadconfig(&eight_whole_tiles);
    for (size_t first = 0; first < steps; first += STEPS) {
        gather(&weights, w, first * STEP, k);
        for (size_t g = 0; g < n_groups; g++)
            multiply(sums[g], &weights, (const struct split_step *)groups + g * steps + first,
                     MIN(steps - first, (size_t)STEPS));
    }
    _tile_release();
    for (size_t row = 0; row < m; row += LANES)
        for (size_t col = 0; col < PANEL; col += LANES) {
            f32x8 block[LANES];
            for (size_t i = 0; i < LANES; i++)
                block[i] = load8(&sums[row / AMX_GROUP][col + i][row % AMX_GROUP]);
            transpose8(block);
            for (size_t i = 0; i < LANES; i++)
                store8(out.data + (row + i) * out.stride + col, block[i]);
        }
}

#else

bool amx_enable(void) {
    return false;
}

void amx_rows(struct floats out, const void *groups, uint32_t m, const struct panel_rows *w,
              uint32_t k) {
    (void)out, (void)groups, (void)m, (void)w, (void)k;
    abort();
}

#endif
