/* The ops that treat each row on its own. All are bound by memory: each value moves once. */
#include "lib/base/rng.h"
#include "lib/compute/cuda/primitives.cuh"

namespace {

constexpr uint32_t THREADS = 256;

template <class T>
__global__ void fill_random_kernel(T *to, size_t n, uint64_t seed, float mean, float std) {
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < n; i += gridDim.x * THREADS)
        to[i] = T(rng_uniform(seed, i, mean, std));
}

template <class Out>
__global__ void embed_kernel(const embed_op op) {
    int32_t given = op.row_of ? op.row_of[blockIdx.x] : -1;
    const bf16 *from =
        given >= 0 ? row_of<bf16>(op.rows, given) : row_of<bf16>(op.table, op.ids[blockIdx.x]);
    for (uint32_t c = threadIdx.x * 8; c < op.y.cols; c += THREADS * 8)
        store8(row_of<Out>(op.y, blockIdx.x) + c, load8(from + c));
}

__global__ void patchify_kernel(const __grid_constant__ patchify_op op) {
    uint32_t across = op.width / op.patch, per_tile = across * (op.height / op.patch);
    uint32_t row = blockIdx.x, area = op.patch * op.patch;
    size_t top = size_t(row / per_tile) * op.height + row % per_tile / across * op.patch;
    const uint8_t *corner = op.pixels + (top * op.width + row % across * op.patch) * 3;
    bf16 *y = row_of<bf16>(op.y, row);
    for (uint32_t i = threadIdx.x; i < area; i += THREADS) {
        const uint8_t *pixel = corner + (i / op.patch * op.width + i % op.patch) * 3;
#pragma unroll
        for (uint32_t c = 0; c < 3; c++)
            y[c * area + i] = bf16((float(pixel[c]) - op.mean[c]) / op.std[c]);
    }
    if (3 * area + threadIdx.x < op.y.cols)
        y[3 * area + threadIdx.x] = bf16(0.0F);
}

/* norm: the row stays in registers, HELD times eight values a thread, and its sums have a fixed
 * order. A narrow row gets one warp, and then needs no barrier. */
template <class In, uint32_t HELD, bool ONE_WARP>
__global__ void norm_kernel(const norm_op op) {
    const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y, n = op.y.cols;
    if (row >= op.y.rows)
        return;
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
    constexpr uint32_t NARROW = 5, WIDE = 4, WARP_ROWS = 4;
    static_assert(NORM_MAX_COLS / (WIDE * 8) <= 512, "a block's registers must fit");
    if (op.y.cols <= NARROW * 8 * 32)
        launch(d, {"norm", CEIL_DIV(op.y.rows, WARP_ROWS), {32, WARP_ROWS}},
               norm_kernel<In, NARROW, true>, op);
    else
        launch(d, {"norm", op.y.rows, CEIL_DIV(op.y.cols, WIDE * 8 * 32) * 32},
               norm_kernel<In, WIDE, false>, op);
}

constexpr uint32_t ROPE_HEADS = 32, MAX_HALF = 128;

/* rope_store: a block takes 32 heads of one token, and a thread two pairs of values at a time. */
__global__ void rope_store_kernel(const rope_store_op op) {
    const uint32_t row = blockIdx.x, dim = op.heads.dim, half = dim / 2;
    const int32_t cache_row = op.cache_rows[row];
    if (cache_row < 0)
        return;
    __shared__ float cosines[MAX_HALF], sines[MAX_HALF];
    if (op.style != ROPE_NONE && threadIdx.x < half)
        sincosf(float(op.positions[row]) * op.frequencies[threadIdx.x], &sines[threadIdx.x],
                &cosines[threadIdx.x]);
    __syncthreads();

    const uint32_t keys = op.heads.q, values = keys + op.heads.kv, end = values + op.heads.kv;
    const bool pairs = op.style == ROPE_PAIRS;
    for (uint32_t i = threadIdx.x; i < ROPE_HEADS * dim / 4; i += THREADS) {
        uint32_t head = blockIdx.y * ROPE_HEADS + i / (dim / 4), f = i % (dim / 4) * 2;
        bool turned = head < values && op.style != ROPE_NONE;
        if (head >= end || (head < keys && !turned))
            continue;
        bf16 *from = row_of<bf16>(op.qkv, row) + head * dim;
        bf16 *to = head < keys     ? from
                   : head < values ? row_of<bf16>(op.k_cache, cache_row) + (head - keys) * dim
                                   : row_of<bf16>(op.v_cache, cache_row) + (head - values) * dim;
        uint32_t at_a = pairs ? 2 * f : f, at_b = pairs ? 2 * f + 2 : f + half;
        float2 a = unpack(*reinterpret_cast<uint32_t *>(from + at_a));
        float2 b = unpack(*reinterpret_cast<uint32_t *>(from + at_b));
        auto turn = [&](float &first, float &second, uint32_t frequency) {
            float c = cosines[frequency], s = sines[frequency], old = first;
            first = old * c - second * s;
            second = second * c + old * s;
        };
        if (turned && pairs) {
            turn(a.x, a.y, f);
            turn(b.x, b.y, f + 1);
        } else if (turned) {
            turn(a.x, b.x, f);
            turn(a.y, b.y, f + 1);
        }
        *reinterpret_cast<uint32_t *>(to + at_a) = pack(a.x, a.y);
        *reinterpret_cast<uint32_t *>(to + at_b) = pack(b.x, b.y);
    }
}

} // namespace

void cuda_fill_random(device *d, tensor t, uint64_t seed, float mean, float std) {
    size_t n = size_t(t.rows) * t.cols;
    Launch l{"fill", 8 * cuda(d)->multiprocessors, THREADS};
    if (t.type == DTYPE_F32)
        launch(d, l, fill_random_kernel<float>, static_cast<float *>(t.data), n, seed, mean, std);
    else
        launch(d, l, fill_random_kernel<bf16>, static_cast<bf16 *>(t.data), n, seed, mean, std);
}

void cuda_embed(device *d, const embed_op *op) {
    launch(d, {"embed", op->y.rows, THREADS},
           op->y.type == DTYPE_F32 ? embed_kernel<float> : embed_kernel<bf16>, *op);
}

void cuda_patchify(device *d, const patchify_op *op) {
    launch(d, {"patchify", op->y.rows, THREADS}, patchify_kernel, *op);
}

void cuda_norm(device *d, const norm_op *op) {
    if (op->x.type == DTYPE_F32)
        run_norm<float>(d, *op);
    else
        run_norm<bf16>(d, *op);
}

void cuda_rope_store(device *d, const rope_store_op *op) {
    dim3 grid{op->qkv.rows, CEIL_DIV(op->heads.q + 2 * op->heads.kv, ROPE_HEADS)};
    launch(d, {"rope", grid, THREADS}, rope_store_kernel, *op);
}
