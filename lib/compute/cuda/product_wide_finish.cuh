/* product_wide_finish.cuh: what a wide product does with a tile's sums, straight from registers. */
#pragma once

#include "lib/compute/cuda/product_steps.cuh"

/* One group's part of the work. Its lines of weights come as two halves, so that gated, a thread
 * holds a gate and its up. */
struct Tile {
    RowTile rows;
    uint32_t y_row, output; /* the first of each */
    uint32_t lines[2];      /* where each half starts in an expert's weights */
    uint32_t begin, end;    /* steps */
    uint32_t own;           /* this thread's upper row. Its other one is eight lower. */
};

/* The first of the two lines behind a lane's sums [i, i + 4), or a line that exists. */
template <uint32_t N>
DEVICE uint32_t line_of(const linear_op &op, const Tile &t, uint32_t i) {
    const uint32_t half = i < N / 2 ? t.lines[0] : t.lines[1];
    return min(half + i % (N / 2) * 2 + threadIdx.x % 4 * 2, op.w.rows - 2);
}

template <uint32_t N>
DEVICE void scale_by_line(float (&sums)[N], const linear_op &op, const Tile &t) {
    const float *scales = op.w.scales + t.rows.expert * op.w.rows;
#pragma unroll
    for (uint32_t i = 0; i < N; i++)
        sums[i] = __fmul_rn(sums[i], scales[line_of<N>(op, t, i / 4 * 4) + i % 2]);
}

/* Afterwards lane t of every four has what each of them had as words[t]. */
DEVICE uint4 transpose_quad(uint4 w) {
    auto trade = [](uint32_t &low, uint32_t &high, uint32_t bit) {
        const bool upper = threadIdx.x & bit;
        (upper ? low : high) = __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
    };
    trade(w.x, w.y, 1);
    trade(w.z, w.w, 1);
    trade(w.x, w.z, 2);
    trade(w.y, w.w, 2);
    return w;
}

template <uint32_t N>
DEVICE void store_f32(const float (&sums)[N], const linear_op &op, const Tile &t) {
#pragma unroll
    for (uint32_t i = 0; i < N; i += 2) {
        const uint32_t row = t.own + i % 4 * 4;
        const uint32_t output = t.output + i / 4 * 8 + threadIdx.x % 4 * 2;
        auto *y = reinterpret_cast<float2 *>(row_of<float>(op.y, t.y_row + row) + output);
        if (row < t.rows.count && output < op.y.cols && op.accumulate)
            atomicAdd(y, float2{sums[i], sums[i + 1]}); /* which does not wait for the old value */
        else if (row < t.rows.count && output < op.y.cols)
            *y = {sums[i], sums[i + 1]};
    }
}

/* A lane's N sums become pieces of bf16. Piece i is eight of the outputs from i / 2 * 32 on, in its
 * upper row if i is even. */
template <uint32_t N>
constexpr uint32_t PIECES = CEIL_DIV(N, 16) * 2;

/* NULL past the edge of the tile or of y. */
template <uint32_t N>
DEVICE uint4 *piece_of(const linear_op &op, const Tile &t, uint32_t i) {
    const uint32_t row = t.own + i % 2 * 8, output = i / 2 * 32 + threadIdx.x % 4 * 8;
    bf16 *y = row_of<bf16>(op.y, t.y_row + row) + t.output + output;
    const bool inside = row < t.rows.count && output < 2 * N && t.output + output < op.y.cols;
    return inside ? reinterpret_cast<uint4 *>(y) : nullptr;
}

/* The sum that is value j of a piece, before the four lanes have traded. */
DEVICE uint32_t sum_of(uint32_t piece, uint32_t j) {
    return piece / 2 * 16 + piece % 2 * 2 + j / 2 * 4 + j % 2;
}

/* What is added to a thread's N sums. All blocks end their tiles together, and would wait for
 * memory together, so it is best loaded before the product. A warp shares the bias. */
template <uint32_t N>
struct Addends {
    uint32_t biases[CEIL_DIV(N, 32)] = {};
    uint4 olds[PIECES<N>] = {};

    DEVICE Addends(const linear_op &op, const Tile &t) {
#pragma unroll
        for (uint32_t i = 0; i < CEIL_DIV(N, 32) && op.bias.data; i++) {
            const uint32_t line = line_of<N>(op, t, i * 32 + threadIdx.x % 32 / 4 * 4);
            biases[i] = row_of<uint32_t>(op.bias, 0)[line / 2];
        }
#pragma unroll
        for (uint32_t i = 0; i < PIECES<N> && op.accumulate && op.y.type != DTYPE_F32; i++)
            if (const uint4 *old = piece_of<N>(op, t, i))
                olds[i] = load_now(old);
    }

    DEVICE void add_biases(float (&sums)[N]) const {
#pragma unroll
        for (uint32_t i = 0; i < N; i += 4) {
            const float2 pair =
                unpack(__shfl_sync(ALL_LANES, biases[i / 32], i % 32 + threadIdx.x % 4));
#pragma unroll
            for (uint32_t j = 0; j < 4; j++)
                sums[i + j] = __fadd_rn(sums[i + j], j % 2 ? pair.y : pair.x);
        }
    }

    DEVICE void add_olds(float (&sums)[N]) const {
#pragma unroll
        for (uint32_t i = 0; i < PIECES<N>; i++) {
            const Eight old = widen(transpose_quad(olds[i]));
#pragma unroll
            for (uint32_t j = 0; j < 8 && sum_of(i, j) < N; j++)
                sums[sum_of(i, j)] = __fadd_rn(sums[sum_of(i, j)], old.v[j]);
        }
    }
};

/* Stores result(i) in the place of each of the first N sums. Working them out a piece at a time
 * lets the arithmetic go on while the stores leave. */
template <uint32_t N, class Result>
DEVICE void store_bf16(const linear_op &op, const Tile &t, Result result) {
#pragma unroll
    for (uint32_t i = 0; i < PIECES<N>; i++) {
        auto pair = [&](uint32_t j) {
            return sum_of(i, j) < N ? pack(result(sum_of(i, j)), result(sum_of(i, j + 1))) : 0;
        };
        const uint4 piece = transpose_quad({pair(0), pair(2), pair(4), pair(6)});
        if (uint4 *y = piece_of<N>(op, t, i))
            *y = piece;
    }
}

template <bool F8, uint32_t N>
DEVICE void finish(float (&sums)[N], const linear_op &op, const Tile &t,
                   const Addends<N> &addends) {
    if (F8 && !op.w.scale_stride)
        scale_by_line(sums, op, t);
    if (op.scale != 0 && op.scale != 1) {
#pragma unroll
        for (float &sum : sums)
            sum = __fmul_rn(sum, op.scale);
    }
    if (op.y.type == DTYPE_F32)
        return store_f32(sums, op, t);
    if (op.bias.data)
        addends.add_biases(sums);
    if (activation_is_gated(op.act))
        return store_bf16<N / 2>(op, t,
                                 [&](uint32_t i) { return swiglu(sums[i], sums[N / 2 + i]); });
    if (op.act == ACT_GELU_TANH)
        return store_bf16<N>(op, t, [&](uint32_t i) { return gelu_tanh(sums[i]); });
    if (op.accumulate)
        addends.add_olds(sums);
    store_bf16<N>(op, t, [&](uint32_t i) { return sums[i]; });
}

/* For an F32 y, whose sums are added in the cache. */
template <uint32_t LINES>
DEVICE void prefetch_old(const linear_op &op, const Tile &t) {
    const uint32_t row = t.own - threadIdx.x % 32 / 4 + threadIdx.x % 32 / 2;
    const uint32_t end = row < t.rows.count ? min(t.output + LINES, op.y.cols) : 0;
    for (uint32_t output = t.output + threadIdx.x % 2 * 32; output < end; output += 64)
        prefetch(row_of<float>(op.y, t.y_row + row) + output);
}
