#include "lib/base/dtype.h"

#include <assert.h>

#include "lib/base/macros.h"
#include <math.h>

enum { RUN = 32 }; /* values converted at once: the compiler vectorises loops of a known length */

static float f16_to_f32(uint16_t half) {
    int exponent = half >> 10 & 31;
    int fraction = half & 1023;
    float size;
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        size = (float)fraction * 0x1p-24F;
    else
        size = (float)(fraction | 1024) * 0x1p-25F * (float)(1U << exponent);
    return half >> 15 ? -size : size;
}

float f8_to_f32(uint8_t byte) {
    int exponent = byte >> 3 & 15;
    int fraction = byte & 7;
    float size;
    if ((byte & 0x7F) == 0x7F)
        size = NAN;
    else if (exponent == 0)
        size = (float)fraction * 0x1p-9F;
    else
        size = (float)(fraction | 8) * 0x1p-10F * (float)(1U << exponent);
    return byte >> 7 ? -size : size;
}

uint8_t f32_to_f8(float value) {
    uint32_t sign = signbit(value) ? 0x80 : 0;
    if (isnan(value))
        return (uint8_t)(sign | 0x7F);
    float size = fminf(fabsf(value), F8_MAX);
    if (size < 0x1p-6F)
        return (uint8_t)(sign | (uint32_t)lrintf(size * 0x1p9F));
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    uint32_t rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    return (uint8_t)(sign | (rounded - ((127 - 7) << 3)));
}

static inline __attribute__((always_inline)) void widen(float *to, const char *from,
                                                        enum dtype type, size_t n) {
    uint16_t halves[RUN];
    if (type == DTYPE_F32) {
        memcpy(to, from, n * sizeof *to);
    } else if (type == DTYPE_F8) {
        for (size_t i = 0; i < n; i++)
            to[i] = f8_to_f32((uint8_t)from[i]);
    } else {
        memcpy(halves, from, n * sizeof *halves);
        if (type == DTYPE_BF16)
            for (size_t i = 0; i < n; i++)
                to[i] = bf16_to_f32(halves[i]);
        else
            for (size_t i = 0; i < n; i++)
                to[i] = f16_to_f32(halves[i]);
    }
}

static inline __attribute__((always_inline)) void
convert_run(char *to, enum dtype to_type, const char *from, enum dtype from_type, size_t n) {
    float values[RUN];
    uint16_t halves[RUN];
    widen(values, from, from_type, n);
    if (to_type == DTYPE_F32) {
        memcpy(to, values, n * sizeof *values);
    } else if (to_type == DTYPE_F8) {
        for (size_t i = 0; i < n; i++)
            to[i] = (char)f32_to_f8(values[i]);
    } else {
        for (size_t i = 0; i < n; i++)
            halves[i] = f32_to_bf16(values[i]);
        memcpy(to, halves, n * sizeof *halves);
    }
}

void dtype_convert(void *to, enum dtype to_type, const void *from, enum dtype from_type, size_t n) {
    size_t to_size = dtype_size(to_type), from_size = dtype_size(from_type), done = 0;
    if (to_type == from_type) {
        memcpy(to, from, n * to_size);
        return;
    }
    assert(to_type != DTYPE_F16);
    for (; done + RUN <= n; done += RUN)
        convert_run((char *)to + done * to_size, to_type, (const char *)from + done * from_size,
                    from_type, RUN);
    if (done < n)
        convert_run((char *)to + done * to_size, to_type, (const char *)from + done * from_size,
                    from_type, n - done);
}

/* With its sign set, NaN is the largest byte. */
bool f8_has_nan(const uint8_t *bytes, size_t n) {
    enum { LANES = 16, SPAN = 4 * LANES }; /* the compiler vectorises loops of a known length */
    uint8_t lanes[LANES] = {0}, top = 0;
    size_t done = 0;
    for (; done + SPAN <= n; done += SPAN)
#pragma GCC unroll 4
        for (size_t at = 0; at < SPAN; at += LANES)
            for (size_t i = 0; i < LANES; i++)
                lanes[i] = MAX(lanes[i], (uint8_t)(bytes[done + at + i] | 0x80));
    for (size_t i = 0; i < LANES; i++)
        top = MAX(top, lanes[i]);
    for (; done < n; done++)
        top = MAX(top, (uint8_t)(bytes[done] | 0x80));
    return top == 0xFF;
}
