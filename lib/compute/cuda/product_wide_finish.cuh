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

/* Calls change(sum, value) on every sum, with the value that `of_lines` has for its line. */
template <uint32_t N, class Of, class Change>
DEVICE void by_line(float (&sums)[N], const linear_op &op, const Tile &t, Of of_lines,
                    Change change) {
#pragma unroll
    for (uint32_t i = 0; i < N; i += 4) {
        const uint32_t line = t.lines[i / (N / 2)] + i % (N / 2) * 2 + threadIdx.x % 4 * 2;
        const float2 pair = of_lines(min(line, op.w.rows - 2));
#pragma unroll
        for (uint32_t j = 0; j < 4; j++)
            sums[i + j] = change(sums[i + j], j % 2 ? pair.y : pair.x);
    }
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

template <uint32_t N>
DEVICE void add_old(float (&sums)[N], const linear_op &op, const Tile &t) {
#pragma unroll
    for (uint32_t i = 0; i < N; i += 2) {
        const bf16 *y = row_of<bf16>(op.y, t.y_row + min(t.own + i % 4 * 4, t.rows.count - 1));
        const uint32_t output = min(t.output + i / 4 * 8 + threadIdx.x % 4 * 2, op.y.cols - 2);
        const float2 old = unpack(*reinterpret_cast<const uint32_t *>(y + output));
        sums[i] = __fadd_rn(sums[i], old.x);
        sums[i + 1] = __fadd_rn(sums[i + 1], old.y);
    }
}

template <uint32_t USED, uint32_t N>
DEVICE void store_bf16(const float (&sums)[N], const linear_op &op, const Tile &t) {
#pragma unroll
    for (uint32_t i = 0; i < USED / 8; i++) {
        const float *s = sums + i / 2 * 16 + i % 2 * 2;
        const uint4 piece = transpose_quad(
            {pack(s[0], s[1]), pack(s[4], s[5]), pack(s[8], s[9]), pack(s[12], s[13])});
        const uint32_t row = t.own + i % 2 * 8;
        const uint32_t output = t.output + i / 2 * 32 + threadIdx.x % 4 * 8;
        if (row < t.rows.count && output < op.y.cols)
            *reinterpret_cast<uint4 *>(row_of<bf16>(op.y, t.y_row + row) + output) = piece;
    }
}

template <bool F8, uint32_t N>
DEVICE void finish(float (&sums)[N], const linear_op &op, const Tile &t) {
    if (F8 && !op.w.scale_stride) {
        const float *scales = op.w.scales + t.rows.expert * op.w.rows;
        by_line(
            sums, op, t,
            [&](uint32_t line) {
                return float2{scales[line], scales[line + 1]};
            },
            [](float sum, float scale) { return __fmul_rn(sum, scale); });
    }
    if (op.scale != 0 && op.scale != 1) {
#pragma unroll
        for (float &sum : sums)
            sum = __fmul_rn(sum, op.scale);
    }
    if (op.bias.data)
        by_line(
            sums, op, t,
            [&](uint32_t line) { return unpack(row_of<uint32_t>(op.bias, 0)[line / 2]); },
            [](float sum, float bias) { return __fadd_rn(sum, bias); });
    if (is_gated(op)) {
#pragma unroll
        for (uint32_t i = 0; i < N / 2; i++)
            sums[i] = swiglu(sums[i], sums[N / 2 + i]);
        return store_bf16<N / 2>(sums, op, t);
    }
    if (op.y.type == DTYPE_F32)
        return store_f32(sums, op, t);
    if (op.act == ACT_GELU_TANH) {
#pragma unroll
        for (float &sum : sums)
            sum = gelu_tanh(sum);
    }
    if (op.accumulate)
        add_old(sums, op, t);
    store_bf16<N>(sums, op, t);
}

/* Otherwise every block would wait for memory at the same moment, at the end of its tile. */
template <uint32_t LINES>
DEVICE void prefetch_old(const linear_op &op, const Tile &t) {
    const uint32_t size = op.y.type == DTYPE_F32 ? 4 : 2,
                   row = t.own - threadIdx.x % 32 / 4 + threadIdx.x % 32 / 2;
    const char *y = static_cast<char *>(op.y.data) + (t.y_row + row) * op.y.stride * size;
    const uint32_t end = row < t.rows.count ? min(t.output + LINES, op.y.cols) * size : 0;
    for (uint32_t byte = t.output * size + threadIdx.x % 2 * 128; byte < end; byte += 256)
        prefetch(y + byte);
}
