/* rows.h: the resampler's two inner loops, over rows of bytes. Each uses AVX2 where the processor
 * has it, and gives the same bytes without. Pure functions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Rows of this many bytes, and blocks of this many rows, are the least that run at full speed. */
enum { ROWS_BLOCK = 32 };

/* Fixed-point weights with `precision` fractional bits. An odd count is followed by a zero. */
struct taps {
    const int16_t *weights;
    uint32_t count, precision;
};

/* Sets out[0..len) to the weighted sum of taps.count rows that begin `stride` bytes apart from
 * `in`, rounded and clamped. */
void rows_blend(uint8_t *out, const uint8_t *in, size_t stride, size_t len, struct taps taps);

/* out[column * out_stride + row] = in[row * in_stride + column]. */
void rows_transpose(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                    size_t rows, size_t columns);
