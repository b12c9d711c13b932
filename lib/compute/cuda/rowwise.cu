/* The ops that treat each row on its own. All are bound by memory: each value moves once. */
#include <cuda_fp8.h>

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
        for (uint32_t c = threadIdx.x; c < op.y.cols; c += THREADS) {
            float value = rng_uniform(op.seed, op.first + row * op.pitch + c, op.mean, op.std);
            row_of<T>(op.y, row)[c] = T(op.y.scales ? value / *tensor_scale(op.y, row, c) : value);
        }
}

__global__ void embed_kernel(const __grid_constant__ embed_op op) {
    release_next();
    await_inputs();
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

} // namespace

void cuda_copy_blocks(device *d, blocks b, copy_list list) {
    dim3 grid{list.n, uint32_t(CEIL_DIV(b.bytes, sizeof(uint4) * COPY_PIECES * THREADS)), b.layers};
    if (list.n)
        launch(d, {"block copy", grid, THREADS}, copy_blocks_kernel, b, list);
}

void cuda_fill_random(device *d, const random_op *op) {
    launch(d, {"fill", MIN(op->y.rows, 8 * cuda(d)->multiprocessors), THREADS},
           op->y.type == DTYPE_F32  ? fill_random_kernel<float>
           : op->y.type == DTYPE_F8 ? fill_random_kernel<__nv_fp8_e4m3>
                                    : fill_random_kernel<bf16>,
           *op);
}

void cuda_embed(device *d, const embed_op *op) {
    launch(d, {"embed", op->y.rows, THREADS, 0, EARLY}, embed_kernel, *op);
}

void cuda_patchify(device *d, const patchify_op *op) {
    launch(d, {"patchify", op->values.rows, THREADS}, patchify_kernel, *op);
}

void cuda_pool(device *d, const pool_op *op) {
    launch(d, {"pool", op->y.rows, THREADS}, pool_kernel, *op);
}
