/* product_steps.cuh: the arithmetic that our products share.
 *
 * Weights are the left side of the tensor cores, 16 rows at a time, and the rows of x the right, 8
 * at a time. A step is one line of 128 bytes of each weight row. */
#pragma once

#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

constexpr uint32_t LINE_BYTES = 128;

/* Kernels here address shared memory by number, from offsets that each lane works out once. A
 * line's eight pieces are in an order that keeps neighbouring lines off one another's banks. */
template <bool F8>
struct Step {
    static constexpr uint32_t X_LINES = F8 ? 2 : 1, DEPTHS = 64 * X_LINES;
    static constexpr uint32_t CHUNKS = DEPTHS / 32, WEIGHT_BYTES = F8 ? 1 : 2;

    static DEVICE uint32_t weight_place(uint32_t line, uint32_t piece) {
        return line * LINE_BYTES + (piece ^ line % 8) * 16;
    }

    static DEVICE uint32_t input_place(uint32_t line, uint32_t piece) {
        return F8 ? line * LINE_BYTES + (piece ^ line % 4 * 2) * 16 : weight_place(line, piece);
    }

    /* Where this lane starts to read 16 lines of weights, and an octet of `rows` rows of x. */
    static DEVICE uint32_t weight_lane() {
        return weight_place(threadIdx.x % 16, threadIdx.x % 32 / 16);
    }

    static DEVICE uint32_t input_lane(uint32_t rows) {
        const uint32_t lane = threadIdx.x % 32;
        return F8 ? input_place(lane / 4 % rows, lane % 4 / 2) + lane % 2 * 8
                  : input_place(lane % 8 % rows, lane / 8);
    }

    /* 32 depths of an octet, as the b of two mma. All ROWS rows have a line, and then their next. A
     * lane has four neighbouring depths of FP8 weights, and a product does not mind their order if
     * x has the same. */
    template <uint32_t ROWS>
    static DEVICE uint4 inputs(uint32_t at, uint32_t chunk) {
        if constexpr (F8) {
            const uint2 a =
                load_shared<uint2>((at ^ chunk % 2 * 64) + chunk / 2 * ROWS * LINE_BYTES);
            const uint2 b =
                load_shared<uint2>((at ^ (chunk % 2 * 64 + 32)) + chunk / 2 * ROWS * LINE_BYTES);
            return {a.x, a.y, b.x, b.y};
        } else {
            return load_matrices4(at ^ chunk * 64);
        }
    }
};

/* Two e4m3 values, picked by `bytes` with their signs spread over 16 bits, as bf16. Moved to the
 * low end of its exponent they are 2^120 too small, which the factor makes up for. */
DEVICE uint32_t widen_f8(uint32_t four, uint32_t bytes, __nv_bfloat162 factor) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "r"(bytes));
    pair = pair << 4 & 0x87F087F0;
    __nv_bfloat162 wide = __hmul2(*reinterpret_cast<__nv_bfloat162 *>(&pair), factor);
    return *reinterpret_cast<uint32_t *>(&wide);
}

/* 32 depths of 16 lines of weights, as the a of two mma. */
struct WeightChunk {
    uint4 halves[2];

    DEVICE void multiply(float (&sums)[4], const uint4 &inputs) const {
        mma(sums, halves[0], inputs.x, inputs.y);
        mma(sums, halves[1], inputs.z, inputs.w);
    }
};

/* One step of 16 lines, which has a scale for each line if it is FP8. */
template <bool F8>
struct WeightStep {
    uint4 held[4];
    __nv_bfloat162 top, bottom;

    /* `scale` is where that of line lane / 4 is. */
    DEVICE WeightStep(uint32_t at, uint32_t scale) {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            held[i] = load_matrices4(at ^ i * 32);
        if constexpr (F8) {
            top = __float2bfloat162_rn(load_shared<float>(scale) * 0x1p120F);
            bottom = __float2bfloat162_rn(load_shared<float>(scale + 8 * sizeof(float)) * 0x1p120F);
        }
    }

    DEVICE uint4 widened(uint32_t upper, uint32_t lower) const {
        return {widen_f8(upper, 0x9180, top), widen_f8(lower, 0x9180, bottom),
                widen_f8(upper, 0xB3A2, top), widen_f8(lower, 0xB3A2, bottom)};
    }

    DEVICE WeightChunk chunk(uint32_t c) const {
        if constexpr (F8)
            return {{widened(held[c].x, held[c].y), widened(held[c].z, held[c].w)}};
        else
            return {{held[2 * c], held[2 * c + 1]}};
    }
};

/* The row of w that holds part 0 (plain, or the gate) or part 1 (up) of an output. */
DEVICE uint32_t weight_row(const linear_op &op, uint32_t output, uint32_t part) {
    return output + (op.act == (part ? ACT_SWIGLU : ACT_SWIGLU_GATE_LAST) ? op.y.cols : 0);
}

/* Which output a line of weights makes. Gated, each 16 lines are 8 gates and then their 8 ups. */
DEVICE uint32_t output_of_line(const linear_op &op, uint32_t line) {
    return activation_is_gated(op.act) ? line / 16 * 8 + line % 8 : line;
}

DEVICE uint32_t row_of_line(const linear_op &op, uint32_t expert, uint32_t output, uint32_t line) {
    return expert * op.w.rows +
           weight_row(op, output, activation_is_gated(op.act) && line % 16 >= 8);
}

/* Every rounding is spelt out, so that no two kernels are compiled to different bits. */
DEVICE float scaled_sum(const linear_op &op, uint32_t output, uint32_t part, float sum) {
    sum = __fmul_rn(sum, op.scale != 0 ? op.scale : 1);
    return op.bias.data
               ? __fadd_rn(sum, float(row_of<bf16>(op.bias, 0)[weight_row(op, output, part)]))
               : sum;
}

DEVICE float activated(const linear_op &op, uint32_t output, float sum, float up) {
    const float x = scaled_sum(op, output, 0, sum);
    if (activation_is_gated(op.act))
        return swiglu(x, scaled_sum(op, output, 1, up));
    return op.act == ACT_GELU_TANH ? gelu_tanh(x) : x;
}

/* An atomic add does not wait for the old value. No other thread adds to this one. */
DEVICE void emit(const linear_op &op, uint32_t row, uint32_t output, float value) {
    if (op.y.type != DTYPE_F32) {
        bf16 *y = row_of<bf16>(op.y, row) + output;
        *y = bf16(op.accumulate ? __fadd_rn(float(*y), value) : value);
    } else if (op.accumulate) {
        atomicAdd(row_of<float>(op.y, row) + output, value);
    } else {
        row_of<float>(op.y, row)[output] = value;
    }
}

template <class T>
DEVICE void emit8(T *y, bool accumulate, Eight values) {
    if (accumulate) {
        const Eight old = load8(y);
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            values.v[i] = __fadd_rn(old.v[i], values.v[i]);
    }
    store8(y, values);
}

/* Finishes the outputs from `output` on, at most eight. */
DEVICE void finish8(const linear_op &op, uint32_t row, uint32_t output, Eight sums,
                    const Eight &ups) {
    const bool whole = output + 8 <= op.y.cols;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        sums.v[i] = activated(op, min(output + i, op.y.cols - 1), sums.v[i], ups.v[i]);
    if (whole && op.y.type == DTYPE_F32)
        emit8(row_of<float>(op.y, row) + output, op.accumulate, sums);
    else if (whole)
        emit8(row_of<bf16>(op.y, row) + output, op.accumulate, sums);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        if (!whole && output + i < op.y.cols)
            emit(op, row, output + i, sums.v[i]);
}
