/* dtype.h: the number formats of weights and embedding rows, and conversion on the host. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* F8 is e4m3: no infinities, one NaN of each sign, and F8_MAX at most. Only weights have it. */
enum dtype { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_F8 };

enum { F8_MAX = 448 };

static inline size_t dtype_size(enum dtype type) {
    return type == DTYPE_F32 ? 4 : type == DTYPE_F8 ? 1 : 2;
}

static inline float bf16_to_f32(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to nearest, ties to even; NaN stays NaN. */
static inline uint16_t f32_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7FFFFFFF) > 0x7F800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

float f8_to_f32(uint8_t byte);
/* Rounds to nearest, ties to even, and stops at F8_MAX; NaN stays NaN. */
uint8_t f32_to_f8(float value);

/* Copies n values, and knows nothing of scales. Neither side need be aligned. F16 is a target only
 * from F16. */
void dtype_convert(void *to, enum dtype to_type, const void *from, enum dtype from_type, size_t n);
bool f8_has_nan(const uint8_t *bytes, size_t n);
