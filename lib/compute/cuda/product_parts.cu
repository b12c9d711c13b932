/* A product with too few outputs to fill the card is cut along its depth, and gathered here. */
#include "lib/compute/cuda/product_steps.cuh"

namespace {

constexpr uint32_t THREADS = 128;

__global__ void __launch_bounds__(THREADS)
    gather_kernel(const __grid_constant__ linear_op op, const tensor sums, uint32_t parts) {
    release_next();
    await_inputs();
    const uint32_t row = blockIdx.x, output = (blockIdx.y * THREADS + threadIdx.x) * 8;
    auto total = [&](uint32_t column) {
        Eight each[SLICES], sum{};
#pragma unroll
        for (uint32_t part = 0; part < SLICES; part++)
            each[part] = part < parts ? load8(row_of<float>(sums, part * op.y.rows + row) + column)
                                      : Eight{};
#pragma unroll
        for (uint32_t i = 0; i < SLICES * 8; i++)
            sum.v[i % 8] += each[i / 8].v[i % 8];
        return sum;
    };
    if (output < op.y.cols)
        finish8(op, row, output, total(weight_row(op, output, 0)),
                activation_is_gated(op.act) ? total(weight_row(op, output, 1)) : Eight{});
}

} // namespace

Product parts_of(const linear_op &op, uint32_t parts, Carver &room) {
    Product p{};
    p.part_steps = steps_of(op.w, parts);
    p.parts = CEIL_DIV(steps_of(op.w), p.part_steps);
    p.op.y = tensor_rows(room.matrix(DTYPE_F32, p.parts * op.y.rows, op.w.rows), 0, op.y.rows);
    p.op.x = op.x;
    p.op.w = op.w;
    return p;
}

void gather_parts(device *d, const linear_op &op, const Product &parts) {
    launch(d, {"gathering parts", {op.y.rows, CEIL_DIV(op.y.cols, THREADS * 8)}, THREADS, 0, EARLY},
           gather_kernel, op, parts.op.y, parts.parts);
}
