/* norm.cuh: one row's norm, for its own kernels and for the product that does it on the way. */
#pragma once

#include "lib/compute/cuda/primitives.cuh"

/* For a few rows, a block of this many threads takes each. */
constexpr uint32_t NORM_THREADS = 256;

/* The row stays in registers, HELD times eight values in each thread of blockDim.x. The order of
 * the sums follows from the number of threads alone. */
template <uint32_t HELD, bool ONE_WARP>
struct RowNorm {
    const struct norm &how;
    const uint32_t n;

    static DEVICE uint32_t column(uint32_t h) {
        return (h * blockDim.x + threadIdx.x) * 8;
    }

    template <class T>
    DEVICE Eight load(const T *row, uint32_t h) const {
        return column(h) < n ? load8(row + column(h)) : Eight{};
    }

    DEVICE Eight gains(uint32_t h) const {
        return load(row_of<float>(how.gain, 0), h);
    }

    DEVICE float mean_of(float sum) const {
        return (ONE_WARP ? warp_reduce(sum, Sum{}) : block_reduce(sum, Sum{})) / float(n);
    }

    /* Takes gains from gain(h), and gives results to emit(column, values). */
    template <class In, class Gain, class Emit>
    DEVICE void run(const In *x, Gain gain, Emit emit) const {
        Eight held[HELD];
        float sum = 0, squares = 0;
#pragma unroll
        for (uint32_t h = 0; h < HELD; h++)
            held[h] = load(x, h);
#pragma unroll
        for (uint32_t i = 0; i < HELD * 8; i++)
            sum += held[i / 8].v[i % 8];
        const float mean = how.kind == NORM_LAYER ? mean_of(sum) : 0;
#pragma unroll
        for (uint32_t i = 0; i < HELD * 8; i++) {
            float &value = held[i / 8].v[i % 8];
            value = column(i / 8) < n ? __fsub_rn(value, mean) : 0;
            squares = fmaf(value, value, squares);
        }
        const float scale = rsqrtf(__fadd_rn(mean_of(squares), how.eps));
#pragma unroll
        for (uint32_t h = 0; h < HELD; h++) {
            if (column(h) >= n)
                break;
            const Eight gains = gain(h);
            Eight y = how.bias.data ? load(row_of<float>(how.bias, 0), h) : Eight{};
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                y.v[i] = fmaf(held[h].v[i] * scale, gains.v[i], y.v[i]);
            emit(column(h), y);
        }
    }
};
