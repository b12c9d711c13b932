/* grouped: y = x w^T or SwiGLU of it, where each tile of up to 128 rows has its own expert's w.
 * Shapes: w [N, K] or [2N, K] an expert; K % 8 == 0, N % 8 == 0.
 * Work:   a block takes one tile by 128 rows of w, through three stages of 64 depths. Each warp
 *         has 32 rows of w (gated: 16 gate rows and their 16 up rows) and every other group of 16
 *         rows of x, so a tile that is partly empty saves all warps the same work.
 * Bound:  memory, 2*N*K bytes an expert, up to about 100 rows an expert; then the tensor cores. */
#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t THREADS = 256, STAGES = 3, DEPTH = 64, W_ROWS = 128;
constexpr uint32_t PASSES = 4, PASS_ROWS = THREADS / 8; /* eight threads copy a row of a stage */

struct Stage {
    bf16 x[GROUPED_ROWS * DEPTH], w[W_ROWS * DEPTH];
};

/* The 16-byte pieces of a row are permuted, so that eight rows never share a bank. */
DEVICE uint32_t swizzled(uint32_t row, uint32_t piece) {
    return row * DEPTH + (piece ^ row % 8) * 8;
}

DEVICE void multiply_stage(const Stage &s, uint32_t rows, float (&sums)[4][4][4]) {
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (uint32_t k = 0; k < DEPTH / 16; k++) {
        uint4 b[2];
#pragma unroll
        for (uint32_t n = 0; n < 2; n++)
            b[n] = load_matrices4(s.w + swizzled(warp % 4 * 32 + n * 16 + lane / 16 * 8 + lane % 8,
                                                 2 * k + lane / 8 % 2));
#pragma unroll
        for (uint32_t m = 0; m < 4; m++) {
            uint32_t first = (2 * m + warp / 4) * 16;
            if (first >= rows)
                break;
            uint4 a = load_matrices4(s.x + swizzled(first + lane % 16, 2 * k + lane / 16));
#pragma unroll
            for (uint32_t n = 0; n < 2; n++) {
                mma(sums[m][2 * n], a, b[n].x, b[n].y);
                mma(sums[m][2 * n + 1], a, b[n].z, b[n].w);
            }
        }
    }
}

template <bool GATED>
DEVICE void store_sums(const tensor &y, const RowTile &tile, const float (&sums)[4][4][4]) {
    constexpr uint32_t COLUMNS = GATED ? 16 : 32; /* of a warp */
    const uint32_t warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        uint32_t m = i / 2, c = i % 2 * 2, row = (2 * m + warp / 4) * 16 + i % 2 * 8 + g;
#pragma unroll
        for (uint32_t n = 0; n < COLUMNS / 8; n++) {
            uint32_t column = (blockIdx.x * 4 + warp % 4) * COLUMNS + n * 8 + 2 * t;
            float low = sums[m][n][c], high = sums[m][n][c + 1];
            if constexpr (GATED) {
                low = swiglu(low, sums[m][n + 2][c]);
                high = swiglu(high, sums[m][n + 2][c + 1]);
            }
            if (row < tile.count && column < y.cols)
                *reinterpret_cast<uint32_t *>(row_of<bf16>(y, tile.first + row) + column) =
                    pack(low, high);
        }
    }
}

template <bool GATED>
__global__ void __launch_bounds__(THREADS, 2) grouped_kernel(const Product p) {
    extern __shared__ uint4 memory[];
    Stage *stages = reinterpret_cast<Stage *>(memory);
    const linear_op &op = p.op;
    if (blockIdx.y >= *p.n_tiles)
        return;
    const RowTile tile = p.tiles[blockIdx.y];
    const uint32_t piece = threadIdx.x % 8;

    const bf16 *x[PASSES], *w[PASSES];
#pragma unroll
    for (uint32_t i = 0; i < PASSES; i++) {
        uint32_t row = i * PASS_ROWS + threadIdx.x / 8;
        uint32_t from = tile.first + min(row, tile.count - 1);
        x[i] = row_of<bf16>(op.x, p.x_rows ? p.x_rows[from] : from);
        uint32_t output = GATED ? blockIdx.x * (W_ROWS / 2) + row / 32 * 16 + row % 16
                                : blockIdx.x * W_ROWS + row;
        output = min(output, op.y.cols - 1) + (GATED && row % 32 >= 16 ? op.y.cols : 0);
        w[i] = row_of<bf16>(op.w, size_t(tile.expert) * op.w.rows + output);
    }
    const uint32_t steps = CEIL_DIV(op.x.cols, DEPTH);
    auto fetch = [&](uint32_t step, Stage &s) {
        bool real = step * DEPTH + piece * 8 < op.x.cols;
        uint32_t k = real ? step * DEPTH + piece * 8 : 0;
#pragma unroll
        for (uint32_t i = 0; i < PASSES && step < steps; i++) {
            uint32_t row = i * PASS_ROWS + threadIdx.x / 8;
            copy_async(s.w + swizzled(row, piece), w[i] + k, real);
            if (row < tile.count) /* the other rows' sums are never stored */
                copy_async(s.x + swizzled(row, piece), x[i] + k, real);
        }
        copies_commit();
    };

    float sums[4][4][4] = {};
    for (uint32_t step = 0; step < STAGES - 1; step++)
        fetch(step, stages[step]);
    for (uint32_t step = 0; step < steps; step++) {
        copies_wait<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1, stages[(step + STAGES - 1) % STAGES]);
        multiply_stage(stages[step % STAGES], tile.count, sums);
    }
    store_sums<GATED>(op.y, tile, sums);
}

} // namespace

void grouped_product(device *d, const Product &p) {
    bool gated = p.op.act == ACT_SWIGLU;
    uint32_t blocks = CEIL_DIV(p.op.y.cols, gated ? W_ROWS / 2 : W_ROWS);
    launch(d, {"grouped product", {blocks, p.max_tiles}, THREADS, STAGES * sizeof(Stage)},
           gated ? grouped_kernel<true> : grouped_kernel<false>, p);
}
