/* The ops that treat each row on its own. All are bound by memory: each value moves once. */
#include "lib/base/rng.h"
#include "lib/compute/cuda/primitives.cuh"

namespace {

constexpr uint32_t THREADS = 256;

constexpr uint32_t COPY_PIECES = 4; /* of 16 bytes, for a thread */

__global__ void copy_blocks_kernel(const blocks b, const copy_list list) {
    const size_t pieces = b.bytes / sizeof(uint4);
    const block_copy copy = list.items[blockIdx.x];
    uint4 *layer = static_cast<uint4 *>(b.data) + size_t(blockIdx.z) * b.count * pieces;
    const uint32_t first = blockIdx.y * COPY_PIECES * THREADS + threadIdx.x;
    uint4 held[COPY_PIECES];
#pragma unroll
    for (uint32_t i = 0; i < COPY_PIECES; i++)
        held[i] = first + i * THREADS < pieces ? layer[copy.from * pieces + first + i * THREADS]
                                               : uint4{};
#pragma unroll
    for (uint32_t i = 0; i < COPY_PIECES; i++)
        if (first + i * THREADS < pieces)
            layer[copy.to * pieces + first + i * THREADS] = held[i];
}

template <class T>
__global__ void fill_random_kernel(const random_op op) {
    for (uint32_t row = blockIdx.x; row < op.y.rows; row += gridDim.x)
        for (uint32_t c = threadIdx.x; c < op.y.cols; c += THREADS)
            row_of<T>(op.y, row)[c] =
                T(rng_uniform(op.seed, op.first + row * op.pitch + c, op.mean, op.std));
}

__global__ void embed_kernel(const __grid_constant__ embed_op op) {
    int32_t given = op.row_of[blockIdx.x];
    const tensor &from = given >= 0 ? op.rows : op.table;
    uint32_t index = given >= 0 ? given : op.ids[blockIdx.x] - op.first_id;
    for (uint32_t c = threadIdx.x * 8; c < op.y.cols; c += THREADS * 8)
        store8(row_of<float>(op.y, blockIdx.x) + c,
               index < from.rows ? load8(row_of<bf16>(from, index) + c) : Eight{});
}

DEVICE void add_scaled(Eight &sum, const bf16 *from, float share) {
    Eight part = load8(from);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        sum.v[i] += share * part.v[i];
}

__global__ void patchify_kernel(const __grid_constant__ patchify_op op) {
    const patch p = op.patches[blockIdx.x];
    const uint32_t area = op.size * op.size, used = 3 * op.frames * area;
    bf16 *values = row_of<bf16>(op.values, blockIdx.x);
    for (uint32_t i = threadIdx.x; i < area; i += THREADS) {
        const uint8_t *pixel = op.pixels + p.offset + i / op.size * p.pitch + i % op.size * 3;
#pragma unroll
        for (uint32_t c = 0; c < 3; c++)
            for (uint32_t frame = 0; frame < op.frames; frame++)
                values[(c * op.frames + frame) * area + i] =
                    bf16((float(pixel[c]) - op.mean[c]) / op.std[c]);
    }
    if (used + threadIdx.x < op.values.cols)
        values[used + threadIdx.x] = bf16(0.0F);

    for (uint32_t c = threadIdx.x * 8; c < op.places.cols; c += THREADS * 8) {
        Eight place{};
#pragma unroll
        for (uint32_t corner = 0; corner < 4; corner++) {
            uint32_t y = uint32_t(p.table_y) + corner / 2, x = uint32_t(p.table_x) + corner % 2;
            float share = (1 - fabsf(p.table_y - float(y))) * (1 - fabsf(p.table_x - float(x)));
            uint32_t entry = min(y, op.side - 1) * op.side + min(x, op.side - 1);
            if (share != 0)
                add_scaled(place, row_of<bf16>(op.table, entry) + c, share);
        }
        store8(row_of<bf16>(op.places, blockIdx.x) + c, place);
    }
}

__global__ void pool_kernel(const pool_op op) {
    const uint32_t run = op.x.rows / op.y.rows;
    for (uint32_t c = threadIdx.x * 8; c < op.y.cols; c += THREADS * 8) {
        Eight mean{};
        for (uint32_t i = 0; i < run; i++)
            add_scaled(mean, row_of<bf16>(op.x, blockIdx.x * run + i) + c, 1 / float(run));
        store8(row_of<bf16>(op.y, blockIdx.x) + c, mean);
    }
}

constexpr uint32_t FEW_ROWS = 16; /* so few that the wait for the gains shows */

/* norm: the row stays in registers, HELD times eight values a thread, and its sums have a fixed
 * order. A narrow row gets one warp, and then needs no barrier. */
template <class In, uint32_t HELD, bool ONE_WARP>
__global__ void norm_kernel(const norm_op op, volatile uint32_t *progress, uint32_t mark) {
    const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y, n = op.y.cols;
    for (uint32_t c = threadIdx.x * 32; op.y.rows <= FEW_ROWS && c < n; c += blockDim.x * 32)
        prefetch(row_of<float>(op.norm.gain, 0) + c);
    if (row >= op.y.rows)
        return;
    if (progress && row == 0 && threadIdx.x == 0)
        *progress = mark;
    const In *x = row_of<In>(op.x, op.index ? op.index[row] : row);
    auto column = [](uint32_t h) { return (h * blockDim.x + threadIdx.x) * 8; };
    auto mean_of = [n](float sum) {
        return (ONE_WARP ? warp_reduce(sum, Sum{}) : block_reduce(sum, Sum{})) / float(n);
    };

    Eight held[HELD];
    float sum = 0, squares = 0;
#pragma unroll
    for (uint32_t h = 0; h < HELD; h++)
        held[h] = column(h) < n ? load8(x + column(h)) : Eight{};
#pragma unroll
    for (uint32_t i = 0; i < HELD * 8; i++)
        sum += held[i / 8].v[i % 8];
    const float mean = op.norm.kind == NORM_LAYER ? mean_of(sum) : 0;
#pragma unroll
    for (uint32_t i = 0; i < HELD * 8; i++) {
        float &value = held[i / 8].v[i % 8];
        value = column(i / 8) < n ? value - mean : 0;
        squares += value * value;
    }
    const float scale = rsqrtf(mean_of(squares) + op.norm.eps);
#pragma unroll
    for (uint32_t h = 0; h < HELD; h++) {
        if (column(h) >= n)
            break;
        Eight gain = load8(row_of<float>(op.norm.gain, 0) + column(h));
        Eight y = op.norm.bias.data ? load8(row_of<float>(op.norm.bias, 0) + column(h)) : Eight{};
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            y.v[i] += held[h].v[i] * scale * gain.v[i];
        store8(row_of<bf16>(op.y, row) + column(h), y);
    }
}

template <class In>
void run_norm(device *d, const norm_op &op) {
    constexpr uint32_t NARROW = 5, WIDE = 4, WARP_ROWS = 4, LONG_STEP_ROWS = 512;
    static_assert(NORM_MAX_COLS / (WIDE * 8) <= 512, "a block's registers must fit");
    volatile uint32_t *progress = op.y.rows > LONG_STEP_ROWS ? cuda(d)->progress : nullptr;
    uint32_t mark = ++cuda(d)->marks;
    if (op.y.cols <= NARROW * 8 * 32)
        launch(d, {"norm", CEIL_DIV(op.y.rows, WARP_ROWS), {32, WARP_ROWS}},
               norm_kernel<In, NARROW, true>, op, progress, mark);
    else
        launch(d, {"norm", op.y.rows, CEIL_DIV(op.y.cols, WIDE * 8 * 32) * 32},
               norm_kernel<In, WIDE, false>, op, progress, mark);
}

} // namespace

void cuda_copy_blocks(device *d, blocks b, copy_list list) {
    dim3 grid{list.n, uint32_t(CEIL_DIV(b.bytes, sizeof(uint4) * COPY_PIECES * THREADS)), b.layers};
    if (list.n)
        launch(d, {"block copy", grid, THREADS}, copy_blocks_kernel, b, list);
}

void cuda_fill_random(device *d, const random_op *op) {
    launch(d, {"fill", MIN(op->y.rows, 8 * cuda(d)->multiprocessors), THREADS},
           op->y.type == DTYPE_F32 ? fill_random_kernel<float> : fill_random_kernel<bf16>, *op);
}

void cuda_embed(device *d, const embed_op *op) {
    launch(d, {"embed", op->y.rows, THREADS}, embed_kernel, *op);
}

void cuda_patchify(device *d, const patchify_op *op) {
    launch(d, {"patchify", op->values.rows, THREADS}, patchify_kernel, *op);
}

void cuda_pool(device *d, const pool_op *op) {
    launch(d, {"pool", op->y.rows, THREADS}, pool_kernel, *op);
}

void cuda_norm(device *d, const norm_op *op) {
    if (op->x.type == DTYPE_F32)
        run_norm<float>(d, *op);
    else
        run_norm<bf16>(d, *op);
}
