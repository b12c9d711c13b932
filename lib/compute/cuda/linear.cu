/* Sends a dense product to the skinny kernel or to cuBLASLt, which has no epilogue for a gate
 * or for the exact GELU. */
#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t THREADS = 256;

/* swiglu: y = silu(gate) * up. Bound: memory, 6 bytes an output. */
__global__ void swiglu_kernel(const tensor y, const tensor gate, const tensor up) {
    uint32_t column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (column >= y.cols)
        return;
    Eight a = load8(row_of<bf16>(gate, blockIdx.x) + column);
    Eight b = load8(row_of<bf16>(up, blockIdx.x) + column);
#pragma unroll
    for (int i = 0; i < 8; i++)
        a.v[i] = swiglu(a.v[i], b.v[i]);
    store8(row_of<bf16>(y, blockIdx.x) + column, a);
}

/* gelu: in place. Bound: memory, 4 bytes a value. */
__global__ void gelu_kernel(const tensor y) {
    uint32_t column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (column >= y.cols)
        return;
    Eight a = load8(row_of<bf16>(y, blockIdx.x) + column);
#pragma unroll
    for (float &value : a.v)
        value = gelu(value);
    store8(row_of<bf16>(y, blockIdx.x) + column, a);
}

void gelu_linear(device *d, linear_op op) {
    op.act = ACT_NONE;
    blas_linear(d, op);
    launch(d, {"gelu", {op.y.rows, CEIL_DIV(op.y.cols, THREADS * 8)}, THREADS}, gelu_kernel, op.y);
}

void gated_linear(device *d, const linear_op &op) {
    linear_op both = op;
    both.y = {op.scratch, DTYPE_BF16, op.y.rows, op.w.rows, op.w.rows};
    both.act = ACT_NONE;
    blas_linear(d, both);
    uint32_t n = op.y.cols, gate = op.act == ACT_SWIGLU ? 0 : n;
    launch(d, {"swiglu", {op.y.rows, CEIL_DIV(n, THREADS * 8)}, THREADS}, swiglu_kernel, op.y,
           tensor_cols(both.y, gate, n), tensor_cols(both.y, n - gate, n));
}

} // namespace

void cuda_linear(device *d, const linear_op *op) {
    if (op->y.rows <= SKINNY_ROWS)
        skinny_product(d, {*op, nullptr, nullptr, 1, nullptr}, op->y.rows);
    else if (activation_is_gated(op->act))
        gated_linear(d, *op);
    else if (op->act == ACT_GELU)
        gelu_linear(d, *op);
    else
        blas_linear(d, *op);
}
