/* simd.h: eight floats at a time, in the compiler's portable vector types. */
#pragma once

#include <stdint.h>
#include <string.h>

/* A VECTORISED function is compiled twice, and the AVX2 one is chosen at load where it can run.
 * Its helpers must be INLINE, or they would be compiled only for the oldest processor. */
#if defined(__x86_64__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif
/* A WIDE function works on sixteen floats at a time, and is called only if has_wide_vectors. */
#ifdef __x86_64__
#define WIDE __attribute__((target("avx512f")))
#define has_wide_vectors() __builtin_cpu_supports("avx512f")
#else
#define WIDE
#define has_wide_vectors() 0
#endif
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 8 };

typedef float f32x8 __attribute__((vector_size(32)));
typedef float f32x16 __attribute__((vector_size(64)));
typedef f32x8 f32x8_anywhere __attribute__((aligned(4), may_alias));
typedef f32x16 f32x16_anywhere __attribute__((aligned(4), may_alias));
typedef int32_t i32x8 __attribute__((vector_size(32)));
typedef uint32_t u32x8 __attribute__((vector_size(32)));

INLINE f32x8 splat(float x) {
    return (f32x8){x, x, x, x, x, x, x, x};
}

INLINE f32x8 load8(const float *from) {
    f32x8 v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE f32x8 load8_bf16(const uint16_t *from) {
    u32x8 wide = {from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
    return (f32x8)(wide << 16);
}

INLINE void store8(float *to, f32x8 v) {
    memcpy(to, &v, sizeof v);
}

INLINE float sum8(f32x8 v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

INLINE f32x8 select8(i32x8 mask, f32x8 yes, f32x8 no) {
    return (f32x8)(((i32x8)yes & mask) | ((i32x8)no & ~mask));
}

/* Moves e4m3's fields to a float's. What then lies under 2^-6 was subnormal, and has gained a
 * leading one that is taken off again. NaN reads as 480. */
INLINE f32x8 load8_f8(const uint8_t *from) {
    u32x8 wide = {from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
    f32x8 size = (f32x8)(((wide & 0x7F) << 20) + (120U << 23));
    size = select8(size < splat(0x1p-6F), size * 2 - 0x1p-6F, size);
    return (f32x8)((u32x8)size | (wide & 0x80) << 24);
}

/* e^x within 3e-7 of its value: 2^n times a Taylor series of the remainder. Gives 0 below -87,
 * saturates above 88, and keeps NaN. */
INLINE f32x8 exp8(f32x8 x) {
    const f32x8 rounder = splat(12582912.0F); /* adding 1.5 * 2^23 leaves n in the low bits */
    i32x8 vanishes = x < splat(-87);
    x = select8(x > splat(88), splat(88), select8(vanishes, splat(0), x));
    f32x8 shifted = x * 1.44269504F + rounder;
    f32x8 n = shifted - rounder;
    f32x8 r = x - n * 0.693359375F + n * 2.12194440e-4F; /* ln 2 in two parts */
    f32x8 p = r * (1.0F / 720) + 1.0F / 120;
    p = ((((p * r + 1.0F / 24) * r + 1.0F / 6) * r + 0.5F) * r + 1.0F) * r + 1.0F;
    f32x8 power = (f32x8)(((u32x8)shifted + 127) << 23);
    return select8(vanishes, splat(0), p * power);
}

/* x times the sigmoid of z. */
INLINE f32x8 gate8(f32x8 x, f32x8 z) {
    return x / (exp8(-z) + 1.0F);
}

/* Interleaves within halves twice, which is cheap, and then exchanges the halves. */
INLINE void transpose8(f32x8 v[LANES]) {
    for (int round = 0; round < 2; round++) {
        f32x8 next[LANES];
        for (size_t i = 0; i < 4; i++) {
            size_t from = i / 2 * 4 + i % 2;
            next[2 * i] = __builtin_shufflevector(v[from], v[from + 2], 0, 8, 1, 9, 4, 12, 5, 13);
            next[2 * i + 1] =
                __builtin_shufflevector(v[from], v[from + 2], 2, 10, 3, 11, 6, 14, 7, 15);
        }
        for (int i = 0; i < LANES; i++)
            v[i] = next[i];
    }
    for (size_t i = 0; i < 4; i++) {
        f32x8 low = v[i], high = v[i + 4];
        v[i] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* Into the second-level cache. The address need not be valid. */
INLINE void prefetch(const void *from, size_t bytes_on) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
    __builtin_prefetch((const void *)((uintptr_t)from + bytes_on), 0, 2);
}
