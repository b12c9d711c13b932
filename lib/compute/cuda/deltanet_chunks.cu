/* DeltaNet's prefill on the tensor cores, 32 tokens at a time.
 *
 * Within a chunk, let g_t be the sum of the log decays up to token t, S the state before it, and
 * d_t = beta_t (v_t - S_t k_t) what token t writes. Then, with sums over earlier tokens j:
 *     d_t + sum beta_t e^(g_t - g_j) (k_t . k_j) d_j = beta_t (v_t - e^g_t S k_t)     a triangle
 *     o_t = e^g_t S q_t + sum e^(g_t - g_j) (q_t . k_j) d_j                           j = t too
 *     S'  = e^g_last S + sum e^(g_last - g_j) d_j k_j^T
 * The triangle's inverse and the weights of the second line do not depend on S, so `prepare` makes
 * them for all chunks at once, and only three small products a chunk are left to run in order. */
#include "lib/compute/cuda/deltanet.cuh"

namespace {

Prepared lay_out(const deltanet &net, uint32_t rows, Carver &carver) {
    Prepared s;
    s.qkv = carver.matrix(DTYPE_BF16, rows, deltanet_channels(&net));
    s.solve = carver.matrix(DTYPE_BF16, rows, net.v_heads * CHUNK);
    s.mix = carver.matrix(DTYPE_BF16, rows, net.v_heads * CHUNK);
    s.decays = carver.array<Decays>(size_t(rows) * net.v_heads);
    return s;
}

constexpr uint32_t ROW_THREADS = 128;

/* convolve: a thread takes eight channels through a few tokens. Bound: memory. */
template <uint32_t CONV_TOKENS>
__global__ void __launch_bounds__(ROW_THREADS)
    convolve_kernel(const __grid_constant__ deltanet_op op, const Prepared s) {
    release_next();
    const deltanet_seq seq = op.seqs[blockIdx.z];
    const uint32_t first = blockIdx.x * CONV_TOKENS;
    const uint32_t channel = (blockIdx.y * ROW_THREADS + threadIdx.x) * 8;
    if (first == 0 && channel < s.qkv.cols) {
        prefetch(row_of<float>(op.net.taps, 0) + channel * TAPS);
        prefetch(row_of<float>(op.net.norm.gain, 0) + channel % DIM);
        prefetch(row_of<float>(threadIdx.x % 2 ? op.net.a_log : op.net.dt_bias, 0) +
                 min(channel / 8, op.net.v_heads - 1));
    }
    await_inputs();
    if (first >= seq.n)
        return;
    Convolution conv(op, seq, channel % s.qkv.cols, first);
    uint4 inputs[CONV_TOKENS];
#pragma unroll
    for (uint32_t i = 0; i < CONV_TOKENS; i++)
        inputs[i] = *reinterpret_cast<const uint4 *>(
            row_of<bf16>(op.x, seq.start + min(first + i, seq.n - 1)) + conv.channel);
#pragma unroll
    for (uint32_t i = 0; i < CONV_TOKENS; i++) {
        Eight y = conv.next(widen(inputs[i]));
        if (first + i < seq.n && channel < s.qkv.cols)
            store8(row_of<bf16>(s.qkv, seq.start + first + i) + channel, y);
    }
}

using Square = float[2][OCTETS][4]; /* CHUNK x CHUNK, as mma's results */

/* The depths come straight from memory, in an order that both sides share. */
DEVICE void multiply_keys(const tensor &qkv, uint32_t row, uint32_t n, uint32_t k_heads,
                          uint32_t head, Square &kk, Square &qk) {
    const uint32_t g = threadIdx.x / 4, t = threadIdx.x % 4;
#pragma unroll
    for (uint32_t at = 0; at < DIM; at += 32) {
        uint4 q[OCTETS], k[OCTETS];
#pragma unroll
        for (uint32_t o = 0; o < OCTETS; o++) {
            const bf16 *from =
                row_of<bf16>(qkv, row + min(o * 8 + g, n - 1)) + head * DIM + at + t * 8;
            q[o] = *reinterpret_cast<const uint4 *>(from);
            k[o] = *reinterpret_cast<const uint4 *>(from + k_heads * DIM);
        }
#pragma unroll
        for (uint32_t m = 0; m < 2; m++)
#pragma unroll
            for (uint32_t o = 0; o < 2 * m + 2; o++) { /* the rest is above the diagonal */
                mma_as_loaded(kk[m][o], k[2 * m], k[2 * m + 1], k[o]);
                mma_as_loaded(qk[m][o], q[2 * m], q[2 * m + 1], k[o]);
            }
    }
}

/* Column `lane` of the inverse of one plus a strict lower triangle, given transposed. */
DEVICE void invert(float (&column)[CHUNK], const float (&triangle)[CHUNK][CHUNK + 4]) {
#pragma unroll
    for (uint32_t i = 0; i < CHUNK; i++)
        column[i] = i == threadIdx.x ? 1 : 0;
#pragma unroll
    for (uint32_t j = 0; j < CHUNK; j++)
#pragma unroll
        for (uint32_t i = j + 1; i < CHUNK; i++)
            column[i] -= triangle[j][i] * column[j];
}

/* prepare: a warp takes one chunk of one value head. A lane is a token for the gates, and a column
 * for the inverse, which it finds by substitution in fp32 and multiplies by its beta. */
__global__ void __launch_bounds__(32)
    prepare_kernel(const __grid_constant__ deltanet_op op, const Prepared s) {
    __shared__ __align__(16) float triangle[CHUNK][CHUNK + 4];
    __shared__ __align__(16) bf16 matrices[2][CHUNK][CHUNK + 8];
    release_next();
    const deltanet_seq seq = op.seqs[blockIdx.z];
    await_inputs();
    if (blockIdx.y * CHUNK >= seq.n)
        return;
    const uint32_t row = seq.start + blockIdx.y * CHUNK, n = min(seq.n - blockIdx.y * CHUNK, CHUNK);
    const uint32_t lane = threadIdx.x, head = blockIdx.x;
    Gates own = gates_of(op, row + min(lane, n - 1), head);
    Square kk = {}, qk = {};
    multiply_keys(s.qkv, row, n, op.net.k_heads, head / (op.net.v_heads / op.net.k_heads), kk, qk);

    const float sum = warp_running_sum(lane < n ? own.log_decay : 0);
    const float last = __shfl_sync(ALL_LANES, sum, n - 1);
    if (lane < n)
        s.decays[size_t(row + lane) * op.net.v_heads + head] = {__expf(sum), __expf(last - sum)};
#pragma unroll
    for (uint32_t r = 0; r < OCTETS; r++) {
        const uint32_t i = r * 8 + lane / 4;
        const float sum_i = __shfl_sync(ALL_LANES, sum, i),
                    beta = __shfl_sync(ALL_LANES, own.beta, i);
#pragma unroll
        for (uint32_t o = 0; o < OCTETS; o++) {
            const uint32_t j = o * 8 + lane % 4 * 2;
            float mixed[2] = {};
#pragma unroll
            for (uint32_t c = 0; c < 2 && o <= r; c++) {
                const float sum_j = __shfl_sync(ALL_LANES, sum, j + c);
                const float decay = j + c <= i ? __expf(sum_i - sum_j) : 0;
                triangle[j + c][i] = beta * decay * kk[r / 2][o][r % 2 * 2 + c];
                mixed[c] = decay * qk[r / 2][o][r % 2 * 2 + c];
            }
            *reinterpret_cast<uint32_t *>(&matrices[1][i][j]) = pack(mixed[0], mixed[1]);
        }
    }
    __syncwarp();
    float column[CHUNK];
    invert(column, triangle);
#pragma unroll
    for (uint32_t i = 0; i < CHUNK; i++)
        matrices[0][i][lane] = bf16(column[i] * own.beta);
    __syncwarp();
#pragma unroll
    for (uint32_t piece = 0; piece < 2 * OCTETS; piece++) {
        const uint32_t i = piece % OCTETS * 8 + lane / 4, j = lane % 4 * 8;
        if (i < n)
            *reinterpret_cast<uint4 *>(row_of<bf16>(piece < OCTETS ? s.solve : s.mix, row + i) +
                                       head * CHUNK + j) =
                *reinterpret_cast<uint4 *>(&matrices[piece / OCTETS][i][j]);
    }
}

/* finish: a block normalises and gates a token's outputs in place, and keeps the last inputs for
 * the next convolution, now that this one has read the old ones. Bound: memory. */
__global__ void __launch_bounds__(ROW_THREADS * 2)
    finish_kernel(const __grid_constant__ deltanet_op op) {
    release_next();
    const deltanet_seq seq = op.seqs[blockIdx.y];
    await_inputs();
    const uint32_t token = blockIdx.x, row = seq.start + token, width = op.net.v_heads * DIM;
    if (token >= seq.n)
        return;
    for (uint32_t base = 0; base < width; base += blockDim.x * 8) {
        uint32_t column = base + threadIdx.x * 8;
        bf16 *y = row_of<bf16>(op.y, row) + column;
        Eight done = finish_output(op, column < width ? load8(y) : Eight{},
                                   output_gains(op, row, column % width));
        if (column < width)
            store8(y, done);
    }
    for (uint32_t c = threadIdx.x * 8; token + TAPS > seq.n && c < deltanet_channels(&op.net);
         c += blockDim.x * 8)
        store8(recent_row(op, seq, seq.n_past + token) + c, load8(row_of<bf16>(op.x, row) + c));
}

} // namespace

size_t cuda_deltanet_scratch(const deltanet *net, uint32_t max_rows) {
    Carver carver{};
    lay_out(*net, max_rows, carver);
    return carver.bytes;
}

void deltanet_chunked(device *d, const deltanet_op &op) {
    Carver carver{op.scratch};
    const Prepared s = lay_out(op.net, op.y.rows, carver);
    const uint32_t tokens = op.y.rows <= 512 ? 2 : 8; /* for a thread: fewer, to fill the card */
    const dim3 columns{CEIL_DIV(op.max_len, tokens), CEIL_DIV(s.qkv.cols, ROW_THREADS * 8),
                       op.n_seqs};
    const dim3 chunks{op.net.v_heads, CEIL_DIV(op.max_len, CHUNK), op.n_seqs};
    launch(d, {"deltanet convolution", columns, ROW_THREADS, 0, EARLY},
           tokens == 2 ? convolve_kernel<2> : convolve_kernel<8>, op, s);
    launch(d, {"deltanet preparation", chunks, 32, 0, EARLY}, prepare_kernel, op, s);
    deltanet_scan(d, op, s);
    launch(d, {"deltanet finish", {op.max_len, op.n_seqs}, ROW_THREADS * 2, 0, EARLY},
           finish_kernel, op);
}
