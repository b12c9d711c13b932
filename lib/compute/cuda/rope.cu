/* rope_store: normalises and rotates a token's queries and keys, and caches its keys and values.
 * Work:  a block takes as many whole heads of one token as it has threads for, eight values a
 *        thread. Heads pass through shared memory, where each value finds its partner.
 * Bound: memory: each value is read and written once, 16 bytes at a time. */
#include "lib/compute/cuda/rope.cuh"

namespace {

constexpr uint32_t THREADS = 256;

HOST_AND_DEVICE uint32_t heads_handled(const rope_store_op &op) {
    return op.heads.q + (op.k_cache.data ? 2 : 1) * op.heads.kv;
}

/* The whole block calls this. `first` is the thread that holds the head's first piece. */
DEVICE void normalise(Eight &x, const struct norm &n, uint32_t first, uint32_t pieces, bool live) {
    __shared__ float squares[THREADS];
    float sum = 0;
#pragma unroll
    for (float value : x.v)
        sum += value * value;
    squares[threadIdx.x] = sum;
    __syncthreads();
    if (!live)
        return;
    sum = 0;
    for (uint32_t p = 0; p < pieces; p++)
        sum += squares[first + p];
    float scale = rsqrtf(sum / float(pieces * 8) + n.eps);
    Eight gain = load8(row_of<float>(n.gain, 0) + (threadIdx.x - first) * 8);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        x.v[i] *= scale * gain.v[i];
}

__global__ void __launch_bounds__(THREADS)
    rope_store_kernel(const __grid_constant__ rope_store_op op) {
    __shared__ float2 turns[MAX_ROTATED_PAIRS];
    __shared__ float staged[8][THREADS];
    release_next();
    const uint32_t row = blockIdx.x, dim = op.heads.dim, pieces = dim / 8;
    const int32_t cache_row = op.k_cache.data ? op.cache_rows[row] : 0;
    await_inputs();
    if (cache_row < 0)
        return;
    const uint32_t keys = op.heads.q, values = keys + op.heads.kv, at = threadIdx.x % pieces * 8;
    const uint32_t first = threadIdx.x - at / 8;
    const uint32_t head = blockIdx.y * (THREADS / pieces) + threadIdx.x / pieces;
    const bool live = first + pieces <= THREADS && head < heads_handled(op);
    bf16 *to = row_of<bf16>(op.qkv, row) + head * dim + at;
    Eight x = live ? load8(to) : Eight{};

    if (threadIdx.x < op.rope.pairs)
        turns[threadIdx.x] = turn_of(op, row, threadIdx.x);
    if (op.q_norm.gain.data)
        normalise(x, head < keys ? op.q_norm : op.k_norm, first, pieces, live && head < values);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        staged[i][threadIdx.x] = x.v[i];
    __syncthreads();
    if (!live)
        return;

    if (head < values && at < 2 * op.rope.pairs)
        Rotor(op.rope, turns, at).rotate(x, [&](uint32_t i) {
            return staged[i % 8][first + i / 8];
        });
    if (op.k_cache.data && head >= keys)
        to = head < values ? row_of<bf16>(op.k_cache, cache_row) + (head - keys) * dim + at
                           : row_of<bf16>(op.v_cache, cache_row) + (head - values) * dim + at;
    store8(to, x);
}

} // namespace

void cuda_rope_store(device *d, const rope_store_op *op) {
    dim3 grid{op->qkv.rows, CEIL_DIV(heads_handled(*op), THREADS / (op->heads.dim / 8))};
    launch(d, {"rope", grid, THREADS, 0, EARLY}, rope_store_kernel, *op);
}
