/* skinny: y = act(x w^T) for at most 16 rows of x a tile, which is what decoding multiplies.
 * Shapes: w [N, K] or [2N, K] when gated, K % 8 == 0; any N.
 * Work:   a block takes 16 outputs, and its warps share K. Weights go from memory straight into
 *         tensor-core fragments, 16 bytes a load. A row's sum does not depend on the other rows.
 *         All of a sweep's loads are issued together, so that a warp waits for memory once a sweep.
 * Bound:  memory, 2*N*K bytes a tile. */
#include "lib/compute/cuda/primitives.cuh"
#include "lib/compute/cuda/product.cuh"

namespace {

constexpr uint32_t WARPS = 8, OUTPUTS = 16, STEP = 32 /* depths that a warp loads at once */;

DEVICE float gelu_tanh(float x) {
    return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x));
}

/* The row of w that holds part 0 (plain, or the gate) or part 1 (up) of an output. */
DEVICE uint32_t weight_row(const linear_op &op, uint32_t output, int part) {
    return output + (op.act == (part ? ACT_SWIGLU : ACT_SWIGLU_GATE_LAST) ? op.y.cols : 0);
}

template <class T>
DEVICE void emit(const linear_op &op, uint32_t row, uint32_t output, float value) {
    T *y = row_of<T>(op.y, row) + output;
    *y = T(op.accumulate ? float(*y) + value : value);
}

template <int PARTS>
DEVICE void finish(const linear_op &op, uint32_t row, uint32_t output, float (&sums)[PARTS]) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        sums[part] *= op.scale != 0 ? op.scale : 1;
        if (op.bias.data)
            sums[part] += float(row_of<bf16>(op.bias, 0)[weight_row(op, output, part)]);
    }
    float value = PARTS == 2                ? swiglu(sums[0], sums[PARTS - 1])
                  : op.act == ACT_GELU_TANH ? gelu_tanh(sums[0])
                  : op.act == ACT_GELU      ? gelu(sums[0])
                                            : sums[0];
    if (op.y.type == DTYPE_F32)
        emit<float>(op, row, output, value);
    else
        emit<bf16>(op, row, output, value);
}

template <int OCTETS /* of rows */, int PARTS>
__global__ void __launch_bounds__(WARPS * 32, 2) skinny_kernel(const Product p) {
    constexpr int AHEAD =
        PARTS * OCTETS < 4 ? 4 : 2; /* as many loads in flight as registers allow */
    const linear_op &op = p.op;
    if (p.tiles && blockIdx.y >= *p.n_tiles)
        return;
    const RowTile tile = p.tiles ? p.tiles[blockIdx.y] : RowTile{0, 0, op.y.rows};
    const uint32_t warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

    const bf16 *w[PARTS][2], *x[OCTETS];
#pragma unroll
    for (int i = 0; i < PARTS * 2; i++) {
        uint32_t output = min(blockIdx.x * OUTPUTS + g + i % 2 * 8, op.y.cols - 1);
        w[i / 2][i % 2] =
            row_of<bf16>(op.w, size_t(tile.expert) * op.w.rows + weight_row(op, output, i / 2));
    }
#pragma unroll
    for (int o = 0; o < OCTETS; o++) {
        uint32_t row = tile.first + min(o * 8 + g, tile.count - 1);
        x[o] = row_of<bf16>(op.x, p.x_rows ? p.x_rows[row] : row);
    }

    uint4 weights[AHEAD][PARTS][2], inputs[AHEAD][OCTETS];
    auto load = [&](uint32_t base) {
#pragma unroll
        for (int i = 0; i < AHEAD * PARTS * 2; i++) {
            uint32_t a = i % AHEAD, row = i / AHEAD, k = base + a * STEP + t * 8;
            weights[a][row / 2][row % 2] =
                k < op.x.cols ? load_streaming(w[row / 2][row % 2] + k) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < AHEAD * OCTETS; i++) {
            uint32_t k = base + i / OCTETS * STEP + t * 8;
            inputs[i / OCTETS][i % OCTETS] = k < op.x.cols ? load_now(x[i % OCTETS] + k) : uint4{};
        }
    };
    constexpr uint32_t SWEEP = WARPS * AHEAD * STEP;
    float sums[PARTS][OCTETS][4] = {};
    load(warp * AHEAD * STEP);
    for (uint32_t base = warp * AHEAD * STEP; base < op.x.cols; base += SWEEP) {
#pragma unroll
        for (int a = 0; a < AHEAD; a++)
#pragma unroll
            for (int i = 0; i < PARTS * OCTETS; i++)
                mma_as_loaded(sums[i / OCTETS][i % OCTETS], weights[a][i / OCTETS][0],
                              weights[a][i / OCTETS][1], inputs[a][i % OCTETS]);
        load(base + SWEEP);
    }

    __shared__ float partial[WARPS][PARTS][OCTETS * 8][OUTPUTS + 4];
#pragma unroll
    for (int i = 0; i < PARTS * OCTETS; i++)
#pragma unroll
        for (int c = 0; c < 4; c++)
            partial[warp][i / OCTETS][i % OCTETS * 8 + 2 * t + c % 2][g + c / 2 * 8] =
                sums[i / OCTETS][i % OCTETS][c];
    __syncthreads();

    uint32_t row = threadIdx.x / OUTPUTS, column = threadIdx.x % OUTPUTS;
    uint32_t output = blockIdx.x * OUTPUTS + column;
    if (row >= tile.count || output >= op.y.cols)
        return;
    float totals[PARTS] = {};
#pragma unroll
    for (uint32_t i = 0; i < WARPS * PARTS; i++)
        totals[i % PARTS] += partial[i / PARTS][i % PARTS][row][column];
    finish(op, tile.first + row, output, totals);
}

} // namespace

void skinny_product(device *d, const Product &p, uint32_t rows) {
    bool gated = activation_is_gated(p.op.act);
    auto kernel = rows <= 8 ? (gated ? skinny_kernel<1, 2> : skinny_kernel<1, 1>)
                            : (gated ? skinny_kernel<2, 2> : skinny_kernel<2, 1>);
    launch(d, {"skinny product", {CEIL_DIV(p.op.y.cols, OUTPUTS), p.max_tiles}, WARPS * 32}, kernel,
           p);
}
