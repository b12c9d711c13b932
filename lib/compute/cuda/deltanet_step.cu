/* deltanet step: the whole op for one token a sequence, in one launch.
 * Work:  a block takes one value head. Its state is on its way while two warps do the
 *        convolution. S q is taken from the old state, so both sums run side by side.
 * Bound: memory, 128 KiB a head: the state is read and written once. */
#include "lib/compute/cuda/deltanet.cuh"

namespace {

constexpr uint32_t WARPS = 16, ROWS = DIM / WARPS; /* of the state, in a warp */

DEVICE float dot(const float4 &a, const float4 &b) {
    return warp_reduce(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w, Sum{});
}

__global__ void __launch_bounds__(WARPS * 32, 2)
    step_kernel(const __grid_constant__ deltanet_op op) {
    __shared__ __align__(16) float qkv[3][DIM], out[DIM];
    const deltanet_seq seq = op.seqs[blockIdx.y];
    if (!seq.n)
        return;
    const uint32_t head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint32_t sharers = op.net.v_heads / op.net.k_heads, at = lane % HEAD_LANES * 8;
    float4 *state = reinterpret_cast<float4 *>(state_of(op, seq, head) + warp * ROWS * DIM) + lane;
    if (seq.n_past)
        prefetch(state - lane + lane * 8);

    if (warp < 2) {
        uint32_t part = min(threadIdx.x / HEAD_LANES, 2U);
        uint32_t channel = (part * op.net.k_heads + (part == 2 ? head : head / sharers)) * DIM + at;
        Convolution conv(op, seq, channel, 0);
        Eight x = conv.input(0), y = conv.next(x);
        if (threadIdx.x < 3 * HEAD_LANES)
            store8(qkv[part] + at, y);
        if (threadIdx.x < 3 * HEAD_LANES && (part == 2 || head % sharers == 0))
            store8(recent_row(op, seq, seq.n_past) + channel, x);
    }
    float4 s[ROWS];
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++)
        s[r] = seq.n_past ? state[r * 32] : float4{};
    const Gates gates = gates_of(op, seq.start, head);
    const float decay = __expf(gates.log_decay);
    __syncthreads();

    const float4 q = reinterpret_cast<float4 *>(qkv[0])[lane];
    const float4 k = reinterpret_cast<float4 *>(qkv[1])[lane];
    const float overlap = dot(k, q);
#pragma unroll
    for (uint32_t r = 0; r < ROWS; r++) {
        float delta = gates.beta * (qkv[2][warp * ROWS + r] - decay * dot(s[r], k));
        float o = decay * dot(s[r], q) + delta * overlap;
        state[r * 32] = {s[r].x * decay + k.x * delta, s[r].y * decay + k.y * delta,
                         s[r].z * decay + k.z * delta, s[r].w * decay + k.w * delta};
        if (lane == 0)
            out[warp * ROWS + r] = o;
    }
    __syncthreads();
    if (warp == 0) {
        Eight y = finish_output(op, seq.start, head * DIM + at, load8(out + at));
        if (lane < HEAD_LANES)
            store8(row_of<bf16>(op.y, seq.start) + head * DIM + at, y);
    }
}

} // namespace

void cuda_deltanet(device *d, const deltanet_op *op) {
    if (op->max_len > 1)
        deltanet_chunked(d, *op);
    else
        launch(d, {"deltanet step", {op->net.v_heads, op->n_seqs}, WARPS * 32}, step_kernel, *op);
}
