/* What a wide product reads in place of x: its rows in the order of y's, and for FP8 weights as
 * FP8. Bound: memory, 3 or 4 bytes a value. */
#include <cuda_fp8.h>

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t THREADS = 128, HELD = 4; /* times eight values */

/* Each SCALE_BLOCK values of a row get a power of two, which itself rounds nothing. */
DEVICE void store_f8(const WideInputs &to, uint32_t row, uint32_t column, const Eight &e) {
    float largest = 0x1p-64F;
#pragma unroll
    for (float value : e.v)
        largest = fmaxf(largest, fabsf(value));
    largest = warp_reduce<SCALE_BLOCK / 8>(largest, Max{});
    /* The largest e4m3 is 1.75 * 2^8. */
    const uint32_t exponent = ((__float_as_uint(largest) + 0x1FFFFF) >> 23) - 8;
    const float shrink = __uint_as_float((254 - exponent) << 23);
    if (column >= to.x.cols)
        return;
    uint32_t words[2];
#pragma unroll
    for (uint32_t i = 0; i < 2; i++)
        words[i] = __nv_fp8x4_e4m3(float4{e.v[4 * i] * shrink, e.v[4 * i + 1] * shrink,
                                          e.v[4 * i + 2] * shrink, e.v[4 * i + 3] * shrink})
                       .__x;
    *reinterpret_cast<uint2 *>(row_of<uint8_t>(to.x, row) + column) = {words[0], words[1]};
    if (column % SCALE_BLOCK == 0)
        to.scales[size_t(column / SCALE_BLOCK) * to.x.rows + row] = __uint_as_float(exponent << 23);
}

template <bool F8>
__global__ void __launch_bounds__(THREADS)
    inputs_kernel(const WideInputs to, const tensor x, const uint32_t *x_rows) {
    release_next();
    await_inputs();
    const uint32_t row = blockIdx.x, first = (blockIdx.y * HELD * THREADS + threadIdx.x) * 8;
    /* Past the last tile, x_rows holds what an earlier op left. */
    const bf16 *from = row_of<bf16>(x, x_rows ? min(x_rows[row], x.rows - 1) : row);
    uint4 held[HELD];
#pragma unroll
    for (uint32_t i = 0, column = first; i < HELD; i++, column += THREADS * 8)
        held[i] = column < x.cols ? *reinterpret_cast<const uint4 *>(from + column) : uint4{};
#pragma unroll
    for (uint32_t i = 0, column = first; i < HELD; i++, column += THREADS * 8) {
        if (F8 && column - threadIdx.x % 32 * 8 < x.cols)
            store_f8(to, row, column, widen(held[i]));
        if (!F8 && column < x.cols)
            *reinterpret_cast<uint4 *>(row_of<bf16>(to.x, row) + column) = held[i];
    }
}

} // namespace

WideInputs wide_inputs_room(Carver &carver, dtype type, uint32_t rows, uint32_t cols) {
    WideInputs room{carver.matrix(type, rows, cols)};
    if (type == DTYPE_F8)
        room.scales = carver.array<float>(size_t(rows) * CEIL_DIV(cols, SCALE_BLOCK));
    return room;
}

void wide_inputs_fill(device *d, const WideInputs &to, const Product &p) {
    launch(
        d,
        {"product inputs", {to.x.rows, CEIL_DIV(to.x.cols, THREADS * HELD * 8)}, THREADS, 0, EARLY},
        to.x.type == DTYPE_F8 ? inputs_kernel<true> : inputs_kernel<false>, to, p.op.x, p.x_rows);
}
