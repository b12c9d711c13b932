#include "router/image/rows.h"

#include <string.h>

#include "lib/base/macros.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* In these loops, a last block that would overrun is moved back to overlap the one before it. */

/* Two rows at a time: their bytes are interleaved, so that one multiply-add weighs both. */
AVX2 static void blend_avx2(uint8_t *out, const uint8_t *in, size_t stride, size_t len,
                            struct taps taps) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i half = _mm256_set1_epi32(1 << (taps.precision - 1));
    const __m256i shift = _mm256_set1_epi32((int)taps.precision);
    for (size_t next = 0; next < len; next += ROWS_BLOCK) {
        size_t x = MIN(next, len - ROWS_BLOCK);
        __m256i s0 = half, s1 = half, s2 = half, s3 = half;
        const uint8_t *row = in + x;
        for (size_t t = 0; t < taps.count; t += 2) {
            int32_t pair;
            memcpy(&pair, taps.weights + t, sizeof pair);
            __m256i w = _mm256_set1_epi32(pair);
            __m256i a = _mm256_loadu_si256((const void *)(row + t * stride));
            __m256i b = t + 1 < taps.count
                            ? _mm256_loadu_si256((const void *)(row + (t + 1) * stride))
                            : zero;
            __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
            s0 = _mm256_add_epi32(s0, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), w));
            s1 = _mm256_add_epi32(s1, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), w));
            s2 = _mm256_add_epi32(s2, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), w));
            s3 = _mm256_add_epi32(s3, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), w));
        }
        __m256i low =
            _mm256_packs_epi32(_mm256_srav_epi32(s0, shift), _mm256_srav_epi32(s1, shift));
        __m256i high =
            _mm256_packs_epi32(_mm256_srav_epi32(s2, shift), _mm256_srav_epi32(s3, shift));
        _mm256_storeu_si256((void *)(out + x), _mm256_packus_epi16(low, high));
    }
}

/* 32 rows of 16 bytes, as a 16x16 square in each half of the registers. Interleaving row i with
 * row i + 8, four times over, transposes a square. */
AVX2 static void transpose_block(uint8_t *out, size_t out_stride, const uint8_t *in,
                                 size_t in_stride) {
    __m256i v[2][16];
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; i++)
        v[0][i] = _mm256_loadu2_m128i((const void *)(in + (i + 16) * in_stride),
                                      (const void *)(in + i * in_stride));
#pragma GCC unroll 4
    for (size_t round = 0; round < 4; round++) {
        const __m256i *from = v[round % 2];
        __m256i *to = v[1 - round % 2];
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++) {
            to[2 * i] = _mm256_unpacklo_epi8(from[i], from[i + 8]);
            to[2 * i + 1] = _mm256_unpackhi_epi8(from[i], from[i + 8]);
        }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; i++)
        _mm256_storeu_si256((void *)(out + i * out_stride), v[0][i]);
}

AVX2 static void transpose_avx2(uint8_t *out, size_t out_stride, const uint8_t *in,
                                size_t in_stride, size_t rows, size_t columns) {
    for (size_t top = 0; top < rows; top += ROWS_BLOCK) {
        size_t y = MIN(top, rows - ROWS_BLOCK);
        for (size_t next = 0; next < columns; next += 16) {
            size_t x = MIN(next, columns - 16);
            transpose_block(out + x * out_stride + y, out_stride, in + y * in_stride + x,
                            in_stride);
        }
    }
}
#endif

void rows_blend(uint8_t *out, const uint8_t *in, size_t stride, size_t len, struct taps taps) {
#ifdef __x86_64__
    if (len >= ROWS_BLOCK && __builtin_cpu_supports("avx2")) {
        blend_avx2(out, in, stride, len, taps);
        return;
    }
#endif
    for (size_t x = 0; x < len; x++) {
        int32_t sum = 1 << (taps.precision - 1);
        for (size_t t = 0; t < taps.count; t++)
            sum += taps.weights[t] * in[t * stride + x];
        out[x] = (uint8_t)MIN(MAX(sum, 0) >> taps.precision, 255);
    }
}

void rows_transpose(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                    size_t rows, size_t columns) {
#ifdef __x86_64__
    if (rows >= ROWS_BLOCK && columns >= 16 && __builtin_cpu_supports("avx2")) {
        transpose_avx2(out, out_stride, in, in_stride, rows, columns);
        return;
    }
#endif
    for (size_t y = 0; y < rows; y++)
        for (size_t x = 0; x < columns; x++)
            out[x * out_stride + y] = in[y * in_stride + x];
}
