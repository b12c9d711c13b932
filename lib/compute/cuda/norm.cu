/* norm: a narrow row gets one warp, and then needs no barrier. Bound: memory; for a few rows, the
 * wait for it. */
#include "lib/compute/cuda/norm.cuh"

namespace {

constexpr uint32_t NARROW = 5, WIDE = 4, WARP_ROWS = 4, FEW_ROWS = 64, LONG_STEP_ROWS = 512;
static_assert(NORM_MAX_COLS / (WIDE * 8) <= 512, "a block's registers must fit");

template <class In, uint32_t HELD, bool ONE_WARP, bool FEW>
__global__ void norm_kernel(const __grid_constant__ norm_op op, volatile uint32_t *progress,
                            uint32_t mark) {
    const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
    const RowNorm<HELD, ONE_WARP> norm{op.norm, op.y.cols};
    release_next();
    Eight gains[HELD];
#pragma unroll
    for (uint32_t h = 0; FEW && h < HELD; h++)
        gains[h] = norm.gains(h);
    for (uint32_t c = threadIdx.x * 32; !FEW && row < 2 && c < op.y.cols; c += blockDim.x * 32)
        prefetch(row_of<float>(row && op.norm.bias.data ? op.norm.bias : op.norm.gain, 0) + c);
    await_inputs();
    if (row >= op.y.rows)
        return;
    if (progress && row == 0 && threadIdx.x == 0)
        *progress = mark;
    norm.run(
        row_of<In>(op.x, op.index ? op.index[row] : row),
        [&](uint32_t h) { return FEW ? gains[h] : norm.gains(h); },
        [&](uint32_t column, const Eight &y) { store8(row_of<bf16>(op.y, row) + column, y); });
}

template <class In>
void run_norm(device *d, const norm_op &op) {
    volatile uint32_t *progress = op.y.rows > LONG_STEP_ROWS ? cuda(d)->progress : nullptr;
    const uint32_t mark = ++cuda(d)->marks, rows = op.y.rows, cols = op.y.cols;
    if ((d->deterministic ? d->decoding : rows <= FEW_ROWS) && cols <= WIDE * 8 * NORM_THREADS)
        launch(d, {"norm", rows, NORM_THREADS, 0, EARLY}, norm_kernel<In, WIDE, false, true>, op,
               progress, mark);
    else if (cols <= NARROW * 8 * 32)
        launch(d, {"norm", CEIL_DIV(rows, WARP_ROWS), {32, WARP_ROWS}, 0, EARLY},
               norm_kernel<In, NARROW, true, false>, op, progress, mark);
    else
        launch(d, {"norm", rows, CEIL_DIV(cols, WIDE * 8 * 32) * 32, 0, EARLY},
               norm_kernel<In, WIDE, false, false>, op, progress, mark);
}

} // namespace

void cuda_norm(device *d, const norm_op *op) {
    (op->x.type == DTYPE_F32 ? run_norm<float> : run_norm<bf16>)(d, *op);
}
