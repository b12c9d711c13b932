/* deltanet step: the whole op for one token a sequence, in one launch.
 * Work:  a block takes one value head. Its state is on its way while two warps do the
 *        convolution. S q is taken from the old state, so both sums run side by side.
 * Bound: memory, 128 KiB a head: the state is read and written once. */
#include "lib/compute/cuda/deltanet.cuh"

namespace {

constexpr uint32_t WARPS = 16, ROWS = DIM / WARPS; /* of the state, in a warp */

DEVICE float dot(const float4 &a, const float4 &b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

/* Sums 16 values over the warp at once: lane l gets the sum of value l / 2. */
DEVICE float warp_sums(float (&values)[16]) {
#pragma unroll
    for (uint32_t half = 8; half > 0; half /= 2) {
        const bool upper = threadIdx.x & half * 2;
#pragma unroll
        for (uint32_t i = 0; i < half; i++)
            values[i] = (upper ? values[i + half] : values[i]) +
                        __shfl_xor_sync(ALL_LANES, upper ? values[i] : values[i + half], half * 2);
    }
    return values[0] + __shfl_xor_sync(ALL_LANES, values[0], 1);
}

/* The first of the eight channels that a thread of the first two warps convolves. */
DEVICE uint32_t own_channel(const deltanet &net) {
    const uint32_t part = min(threadIdx.x / HEAD_LANES, 2U);
    const uint32_t head = part == 2 ? blockIdx.x : blockIdx.x / (net.v_heads / net.k_heads);
    return (part * net.k_heads + head) * DIM + threadIdx.x % HEAD_LANES * 8;
}

/* Streaming the weights has pushed all of these out of the cache since the last token. */
DEVICE void prefetch_head(const deltanet_op &op, const deltanet_seq &seq) {
    if (seq.n_past)
        prefetch(state_of(op, seq, blockIdx.x) + threadIdx.x * 32);
    if (threadIdx.x >= 3 * HEAD_LANES)
        return;
    const uint32_t channel = own_channel(op.net);
    prefetch(row_of<float>(op.net.taps, 0) + channel * TAPS);
    for (uint32_t i = 0; i < TAPS; i++)
        prefetch(recent_row(op, seq, i) + channel);
    prefetch(row_of<float>(op.net.norm.gain, 0) + channel % DIM);
    prefetch(row_of<float>(threadIdx.x % 2 ? op.net.a_log : op.net.dt_bias, 0) + blockIdx.x);
}

DEVICE void convolve(const deltanet_op &op, const deltanet_seq &seq, float (&qkv)[3][DIM]) {
    const uint32_t channel = own_channel(op.net), part = threadIdx.x / HEAD_LANES;
    Convolution conv(op, seq, channel, 0);
    const Eight x = conv.input(0), y = conv.next(x);
    if (part < 3)
        store8(qkv[part] + channel % DIM, y);
    if (part == 2 || (part < 2 && blockIdx.x % (op.net.v_heads / op.net.k_heads) == 0))
        store8(recent_row(op, seq, seq.n_past) + channel, x);
}

__global__ void __launch_bounds__(WARPS * 32, 2)
    step_kernel(const __grid_constant__ deltanet_op op) {
    __shared__ __align__(16) float qkv[3][DIM], out[DIM], gains[DIM];
    __shared__ float decay, beta;
    release_next();
    const deltanet_seq seq = op.seqs[blockIdx.y];
    if (seq.n)
        prefetch_head(op, seq);
    await_inputs();
    if (!seq.n)
        return;
    const uint32_t head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint32_t at = lane % HEAD_LANES * 8;
    if (warp < 2) {
        convolve(op, seq, qkv);
    } else if (warp == 2 && lane < HEAD_LANES) {
        store8(gains + at, output_gains(op, seq.start, head * DIM + at));
    } else if (threadIdx.x == 96) {
        const Gates gates = gates_of(op, seq.start, head);
        decay = __expf(gates.log_decay);
        beta = gates.beta;
    }
    float4 *state = reinterpret_cast<float4 *>(state_of(op, seq, head) + warp * ROWS * DIM) + lane;
    float4 s[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++)
        s[r] = seq.n_past ? state[r * 32] : float4{};
    __syncthreads();

    const float4 q = reinterpret_cast<float4 *>(qkv[0])[lane];
    const float4 k = reinterpret_cast<float4 *>(qkv[1])[lane];
    const float overlap = warp_reduce(dot(k, q), Sum{}), retained = decay;
    float dots[2 * ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        dots[r] = dot(s[r], k);
        dots[ROWS + r] = dot(s[r], q);
    }
    /* The lower half of the warp now has S k of each row, and the upper half S q. */
    const float sum = retained * warp_sums(dots);
    const uint32_t own = warp * ROWS + lane / 2 % ROWS;
    const float delta = __shfl_sync(ALL_LANES, beta * (qkv[2][own] - sum), lane % 16);
    if (lane >= 16 && lane % 2)
        out[own] = sum + delta * overlap;
    __syncthreads();
    if (warp == 0) {
        Eight y = finish_output(op, load8(out + at), load8(gains + at));
        if (lane < HEAD_LANES)
            store8(row_of<bf16>(op.y, seq.start) + head * DIM + at, y);
    }
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        const float written = __shfl_sync(ALL_LANES, delta, 2 * r);
        state[r * 32] = {s[r].x * retained + k.x * written, s[r].y * retained + k.y * written,
                         s[r].z * retained + k.z * written, s[r].w * retained + k.w * written};
    }
}

} // namespace

void cuda_deltanet(device *d, const deltanet_op *op) {
    if (op->max_len > 1 || (d->deterministic && !d->decoding))
        deltanet_chunked(d, *op);
    else
        launch(d, {"deltanet step", {op->net.v_heads, op->n_seqs}, WARPS * 32, 0, EARLY},
               step_kernel, *op);
}
