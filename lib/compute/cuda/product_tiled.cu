/* tiled: y = act(x w^T) in blocks of 128 lines of weights by 64 or 128 rows of x.
 * Shapes: w [N, K] or [2N, K] when gated, for each expert if there are tiles; any N.
 * Work:   a warp has 32 lines and every octet of rows, or every other, so a tile that is partly
 *         empty saves all warps the same work. Sliced, a block sums the slices one after another.
 * Bound:  memory, up to about 100 rows; then the tensor cores. */
#include "lib/compute/cuda/product_steps.cuh"

namespace {

constexpr uint32_t LINES = 128, OCTETS = 8 /* of a warp */, PITCH = LINES + 4;

/* Offsets in a stage, which starts with the weights. */
template <uint32_t ROWS, bool F8>
struct Stage {
    static constexpr uint32_t X = LINES * LINE_BYTES,
                              SCALES = X + Step<F8>::X_LINES * ROWS * LINE_BYTES;
    static constexpr uint32_t BYTES = SCALES + (F8 ? LINES * sizeof(float) : 0),
                              COUNT = (99 << 10) / BYTES;
};

using Sums = float[2][OCTETS][4];

DEVICE RowTile tile_of(const Product &p, uint32_t rows) {
    return p.tiles ? p.tiles[blockIdx.y]
                   : RowTile{0, blockIdx.y * rows, min(p.op.y.rows - blockIdx.y * rows, rows)};
}

DEVICE uint32_t first_output(const linear_op &op) {
    return blockIdx.x * output_of_line(op, LINES);
}

/* The first row of one of this warp's octets. */
template <uint32_t ROWS>
DEVICE uint32_t octet_row(uint32_t o) {
    return ROWS == 64 ? o * 8 : (2 * o + threadIdx.x / 128) * 8;
}

template <uint32_t ROWS, bool F8>
DEVICE void multiply(Sums &sums, uint32_t stage, uint32_t rows) {
    const uint32_t line = threadIdx.x / 32 % 4 * 32,
                   w = stage + line * LINE_BYTES + Step<F8>::weight_lane();
    const uint32_t scale =
        stage + Stage<ROWS, F8>::SCALES + (line + threadIdx.x % 32 / 4) * sizeof(float);
    const uint32_t x = stage + Stage<ROWS, F8>::X + Step<F8>::input_lane(ROWS);
    const WeightStep<F8> upper(w, scale), lower(w + 16 * LINE_BYTES, scale + 16 * sizeof(float));
#pragma unroll
    for (uint32_t c = 0; c < Step<F8>::CHUNKS; c++) {
        const WeightChunk a = upper.chunk(c), b = lower.chunk(c);
#pragma unroll
        for (uint32_t o = 0; o < OCTETS; o++) {
            if (o == OCTETS / 2 && octet_row<ROWS>(o) >= rows)
                break;
            const uint4 inputs =
                Step<F8>::template inputs<ROWS>(x + octet_row<ROWS>(o) * LINE_BYTES, c);
            a.multiply(sums[0][o], inputs);
            b.multiply(sums[1][o], inputs);
        }
    }
}

template <uint32_t ROWS, bool F8, bool SLICED>
__global__ void __launch_bounds__(ROWS * 2, 2) tiled_kernel(const __grid_constant__ Product p) {
    using S = Stage<ROWS, F8>;
    constexpr uint32_t THREADS = ROWS * 2, PASS = THREADS / 8, RING = S::COUNT;
    extern __shared__ __align__(LINE_BYTES) uint4 memory[];
    const uint32_t stages = kept(shared_address(memory)), copied = threadIdx.x / 8,
                   piece = threadIdx.x % 8;
    const linear_op &op = p.op;
    release_next();
    if (p.tiles) {
        await_inputs();
        if (blockIdx.y >= *p.n_tiles)
            return;
    }
    const RowTile tile = tile_of(p, ROWS);
    const uint32_t slice_steps = MIN(steps_of(op.w, SLICES), p.part_steps);
    const uint32_t begin = blockIdx.z * p.part_steps,
                   end = min(steps_of(op.w), begin + p.part_steps);

    auto row_at = [&](uint32_t line) {
        uint32_t output = min(first_output(op) + output_of_line(op, line), op.y.cols - 1);
        return row_of_line(op, tile.expert, output, line);
    };
    uint32_t w_rows[LINES / PASS], x_rows[ROWS / PASS];
#pragma unroll
    for (uint32_t i = 0; i < LINES / PASS; i++)
        w_rows[i] = row_at(i * PASS + copied);
#pragma unroll
    for (uint32_t i = 0; i < ROWS / PASS; i++) {
        uint32_t row = tile.first + min(i * PASS + copied, tile.count - 1);
        x_rows[i] = p.x_rows ? p.x_rows[row] : row;
    }
    const float *scale = F8 ? tensor_scale(op.w, row_at(threadIdx.x % LINES), 0) : nullptr;
    const uint32_t w_pitch = op.w.stride * Step<F8>::WEIGHT_BYTES;
    auto stage_of = [&](uint32_t step) { return stages + (step - begin) % RING * S::BYTES; };
    auto fetch_weights = [&](uint32_t step) {
        const uint32_t byte = step * LINE_BYTES + piece * 16;
        const bool real = step < end && byte < op.w.cols * Step<F8>::WEIGHT_BYTES;
#pragma unroll
        for (uint32_t i = 0; i < LINES / PASS; i++)
            copy_async(stage_of(step) + Step<F8>::weight_place(copied, piece) +
                           i * PASS * LINE_BYTES,
                       static_cast<char *>(op.w.data) + byte + size_t(w_rows[i]) * w_pitch, real);
        if (F8 && threadIdx.x < LINES)
            copy_async4(stage_of(step) + S::SCALES + threadIdx.x * sizeof(float),
                        scale + (op.w.scale_stride ? step : 0), step < end);
    };
    auto fetch_inputs = [&](uint32_t step) {
#pragma unroll
        for (uint32_t i = 0; i < Step<F8>::X_LINES * ROWS / PASS; i++) {
            const uint32_t k = step * Step<F8>::DEPTHS + i * PASS / ROWS * 64 + piece * 8;
            copy_async(stage_of(step) + S::X + Step<F8>::input_place(copied, piece) +
                           i * PASS * LINE_BYTES,
                       row_of<bf16>(op.x, x_rows[i % (ROWS / PASS)]) + k,
                       step < end && k < op.x.cols && i * PASS % ROWS + copied < tile.count);
        }
        copies_commit();
    };

    for (uint32_t i = 0; i < RING - 1; i++)
        fetch_weights(begin + i);
    await_inputs();
    for (uint32_t i = 0; i < RING - 1; i++)
        fetch_inputs(begin + i);
    Sums sums = {}, totals = {};
    for (uint32_t step = begin, left = slice_steps; step < end; step++) {
        copies_wait<RING - 2>();
        __syncthreads();
        fetch_weights(step + RING - 1);
        fetch_inputs(step + RING - 1);
        multiply<ROWS, F8>(sums, stage_of(step), tile.count);
        if (SLICED && (--left == 0 || step + 1 == end)) {
            left = slice_steps;
#pragma unroll
            for (uint32_t i = 0; i < 2 * OCTETS * 4; i++) {
                totals[i / 32][i / 4 % OCTETS][i % 4] += sums[i / 32][i / 4 % OCTETS][i % 4];
                sums[i / 32][i / 4 % OCTETS][i % 4] = 0;
            }
        }
    }

    auto *results = reinterpret_cast<float(*)[PITCH]>(memory);
    copies_wait<0>();
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < 2 * OCTETS * 4; i++) {
        uint32_t row = octet_row<ROWS>(i / 4 % OCTETS) + threadIdx.x % 4 * 2 + i % 2;
        uint32_t line = threadIdx.x / 32 % 4 * 32 + i / 32 * 16 + i % 4 / 2 * 8;
        results[row][line + threadIdx.x % 32 / 4] =
            (SLICED ? totals : sums)[i / 32][i / 4 % OCTETS][i % 4];
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < tile.count * (LINES / 8); i += THREADS) {
        uint32_t row = i / (LINES / 8), line = i % (LINES / 8) * 8;
        uint32_t output = first_output(op) + output_of_line(op, line);
        if (output < op.y.cols && !(activation_is_gated(op.act) && line % 16))
            finish8(op, blockIdx.z * op.y.rows + tile.first + row, output,
                    load8(&results[row][line]), load8(&results[row][line | 8]));
    }
}

template <uint32_t ROWS, bool F8, bool SLICED>
void run(device *d, const Product &p) {
    constexpr size_t BYTES = Stage<ROWS, F8>::COUNT * Stage<ROWS, F8>::BYTES;
    static_assert(BYTES >= ROWS * PITCH * sizeof(float), "the results reuse the stages");
    const dim3 grid{CEIL_DIV(p.op.w.rows, LINES),
                    p.tiles ? p.max_tiles : CEIL_DIV(p.op.y.rows, ROWS), p.parts};
    launch(d, {"tiled product", grid, ROWS * 2, BYTES, EARLY}, tiled_kernel<ROWS, F8, SLICED>, p);
}

} // namespace

void tiled_product(device *d, const Product &p, bool sliced) {
    const bool f8 = p.op.w.type == DTYPE_F8;
    if (sliced)
        (f8 ? run<SLICED_ROWS, true, true> : run<SLICED_ROWS, false, true>)(d, p);
    else
        (f8 ? run<TILED_ROWS, true, false> : run<TILED_ROWS, false, false>)(d, p);
}
