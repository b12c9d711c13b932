/* readout: a warp for each logit, so the order of a sum follows from the width alone.
 * Bound: the launch. */
#include "lib/compute/cuda/primitives.cuh"

namespace {

constexpr uint32_t WARPS = 4;

template <class Weight>
__global__ void __launch_bounds__(WARPS * 32) readout_kernel(const readout_op op) {
    const readout_seq seq = op.seqs[blockIdx.y];
    const uint32_t k = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (k >= op.y.cols)
        return;
    const uint32_t row = k < seq.n ? op.ids[seq.first + k] - op.first_id : UINT32_MAX;
    float sum = 0;
    for (uint32_t c = lane * 8; row < op.table.rows && c < op.x.cols; c += 32 * 8) {
        Eight x = load8(row_of<bf16>(op.x, blockIdx.y) + c);
        Eight w = load8(row_of<Weight>(op.table, row) + c);
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            sum += x.v[i] * w.v[i];
    }
    sum = warp_reduce(sum, Sum{});
    if (lane == 0)
        row_of<float>(op.y, blockIdx.y)[k] = sum;
}

} // namespace

void cuda_readout(device *d, const readout_op *op) {
    launch(d, {"readout", {CEIL_DIV(op->y.cols, WARPS), op->y.rows}, WARPS * 32},
           op->table.type == DTYPE_F32 ? readout_kernel<float> : readout_kernel<bf16>, *op);
}
