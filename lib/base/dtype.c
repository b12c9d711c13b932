#include "lib/base/dtype.h"

#include <assert.h>
#include <math.h>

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

static inline float load(const char *from, enum dtype type, size_t i) {
    if (type == DTYPE_F8)
        return f8_to_f32((uint8_t)from[i]);
    if (type == DTYPE_F32) {
        float value;
        memcpy(&value, from + i * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, from + i * sizeof half, sizeof half);
    return type == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}

void dtype_convert(void *to, enum dtype to_type, const void *from, enum dtype from_type, size_t n) {
    if (to_type == from_type) {
        memcpy(to, from, n * dtype_size(to_type));
    } else if (to_type == DTYPE_F32) {
        for (size_t i = 0; i < n; i++) {
            float value = load(from, from_type, i);
            memcpy((char *)to + i * sizeof value, &value, sizeof value);
        }
    } else if (to_type == DTYPE_F8) {
        for (size_t i = 0; i < n; i++)
            ((uint8_t *)to)[i] = f32_to_f8(load(from, from_type, i));
    } else {
        assert(to_type == DTYPE_BF16);
        for (size_t i = 0; i < n; i++) {
            uint16_t half = f32_to_bf16(load(from, from_type, i));
            memcpy((char *)to + i * sizeof half, &half, sizeof half);
        }
    }
}
