/* Chooses a dense product's kernel. */
#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t THREADS = 256;

/* swiglu: y = silu(gate) * up. Bound: memory, 6 bytes an output. */
__global__ void swiglu_kernel(const tensor y, const tensor gate, const tensor up) {
    release_next();
    await_inputs();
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

/* cuBLASLt has no epilogue for a gate. */
void gated_linear(device *d, const linear_op &op) {
    linear_op both = op;
    both.y = {op.scratch, DTYPE_BF16, op.y.rows, op.w.rows, op.w.rows};
    both.act = ACT_NONE;
    blas_linear(d, both);
    uint32_t n = op.y.cols, gate = op.act == ACT_SWIGLU ? 0 : n;
    launch(d, {"swiglu", {op.y.rows, CEIL_DIV(n, THREADS * 8)}, THREADS, 0, EARLY}, swiglu_kernel,
           op.y, tensor_cols(both.y, gate, n), tensor_cols(both.y, n - gate, n));
}

/* FP8 weights need x as FP8 too, in as many rows at a time as the workspace holds. */
void wide_linear(device *d, const linear_op &op) {
    Carver one{};
    wide_inputs_room(one, DTYPE_F8, TILED_ROWS, op.x.cols);
    const uint32_t most =
        op.w.type == DTYPE_F8 ? WORKSPACE_BYTES / one.bytes * TILED_ROWS : op.y.rows;
    for (uint32_t row = 0; row < op.y.rows; row += most) {
        Product p{op};
        p.op.y = tensor_rows(op.y, row, MIN(most, op.y.rows - row));
        p.op.x = tensor_rows(op.x, row, p.op.y.rows);
        wide_product(d, p, false, cuda(d)->workspace);
    }
}

/* For rows so few that the outputs may not fill the card, which blocks then make up for by sharing
 * the depth. With `exact` it gives the bits of stream_product. */
void sliced_linear(device *d, const linear_op &op, bool exact) {
    const bool f8 = op.w.type == DTYPE_F8, wide = wide_takes(d, op) && !(exact && f8);
    const uint32_t blocks = CEIL_DIV(op.w.rows, 128) * CEIL_DIV(op.y.rows, SLICED_ROWS);
    const bool narrows = wide && !f8; /* such a kernel makes more blocks of the same outputs */
    const bool shared = blocks * (narrows ? 7 : 5) <= cuda(d)->multiprocessors * 2;
    Carver room{cuda(d)->workspace};
    const Product p =
        shared ? parts_of(op, exact ? SLICES : MIN(cuda(d)->multiprocessors / blocks, SLICES), room)
               : Product{op};
    if (wide)
        wide_product(d, p, true, room.array<char>(0));
    else
        tiled_product(d, p, true);
    if (shared)
        gather_parts(d, op, p);
}

void many_rows_linear(device *d, const linear_op &op) {
    if (wide_takes(d, op))
        wide_linear(d, op);
    else
        tiled_product(d, {op}, false);
}

/* cuBLASLt chooses its order of summation by the number of rows, so it has no part in this. */
void deterministic_linear(device *d, const linear_op &op) {
    if (!d->decoding)
        many_rows_linear(d, op);
    else if (op.y.rows > STREAM_ROWS)
        sliced_linear(d, op, true);
    else
        stream_product(d, {op}, op.y.rows);
}

void quickest_linear(device *d, const linear_op &op) {
    constexpr uint32_t FUSED_GATE_ROWS = 512; /* from where it beats cuBLASLt and a second pass */
    const uint32_t rows = op.y.rows;
    const bool f8 = op.w.type == DTYPE_F8, gated = activation_is_gated(op.act);
    if (rows <= STREAM_ROWS)
        stream_product(d, {op}, rows);
    else if (f8 && rows <= TILED_ROWS)
        sliced_linear(d, op, false);
    else if (f8 || (gated && rows >= FUSED_GATE_ROWS && wide_takes(d, op)))
        many_rows_linear(d, op);
    else if (gated)
        gated_linear(d, op);
    else
        blas_linear(d, op);
}

} // namespace

void cuda_linear(device *d, const linear_op *op) {
    linear_op product = *op;
    product.act = op->act == ACT_GELU ? ACT_NONE : op->act;
    (d->deterministic ? deterministic_linear : quickest_linear)(d, product);
    if (op->act == ACT_GELU)
        launch(d, {"gelu", {op->y.rows, CEIL_DIV(op->y.cols, THREADS * 8)}, THREADS}, gelu_kernel,
               op->y);
}

void cuda_norm_linear(device *d, const norm_op *norm, const linear_op *op) {
    if (op->y.rows == 1 && (d->decoding || !d->deterministic) && op->act != ACT_GELU &&
        op->x.cols <= STREAM_NORM_COLS && norm->x.type == DTYPE_F32 && !norm->index)
        return stream_normed_product(d, *norm, *op);
    cuda_norm(d, norm);
    cuda_linear(d, op);
}
