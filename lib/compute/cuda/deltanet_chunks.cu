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

constexpr uint32_t CHUNK = 32, OCTETS = CHUNK / 8;

/* Each has a row for every token. */
struct Scratch {
    tensor qkv;
    tensor solve, mix; /* for each value head, the token's row of its chunk's two matrices */
    Gates *gates;      /* for each value head, with log_decay summed from the chunk's start */
    size_t bytes;
};

Scratch lay_out(const deltanet &net, uint32_t rows, void *base) {
    Carver carver{base};
    Scratch s;
    s.qkv = carver.matrix(DTYPE_BF16, rows, deltanet_channels(&net));
    s.solve = carver.matrix(DTYPE_BF16, rows, net.v_heads * CHUNK);
    s.mix = carver.matrix(DTYPE_BF16, rows, net.v_heads * CHUNK);
    s.gates = carver.array<Gates>(size_t(rows) * net.v_heads);
    s.bytes = carver.bytes;
    return s;
}

constexpr uint32_t ROW_THREADS = 128, CONV_TOKENS = 8;

/* convolve: a thread takes eight channels through eight tokens. Bound: memory. */
__global__ void __launch_bounds__(ROW_THREADS)
    convolve_kernel(const __grid_constant__ deltanet_op op, const Scratch s) {
    const deltanet_seq seq = op.seqs[blockIdx.z];
    const uint32_t first = blockIdx.x * CONV_TOKENS;
    const uint32_t channel = (blockIdx.y * ROW_THREADS + threadIdx.x) * 8;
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

/* As in skinny.cu, the depths come straight from memory, in an order that both sides share. */
DEVICE void multiply_keys(const tensor &qkv, uint32_t row, uint32_t n, uint32_t k_heads, Square &kk,
                          Square &qk) {
    const uint32_t g = threadIdx.x / 4, t = threadIdx.x % 4;
#pragma unroll
    for (uint32_t at = 0; at < DIM; at += 32) {
        uint4 q[OCTETS], k[OCTETS];
#pragma unroll
        for (uint32_t o = 0; o < OCTETS; o++) {
            const bf16 *from =
                row_of<bf16>(qkv, row + min(o * 8 + g, n - 1)) + blockIdx.y * DIM + at + t * 8;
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

/* prepare: a warp takes one chunk of one key head, for each value head that shares it. A lane is a
 * token for the gates, and a column for the inverse, which it finds by substitution in fp32. */
__global__ void __launch_bounds__(32)
    prepare_kernel(const __grid_constant__ deltanet_op op, const Scratch s) {
    __shared__ __align__(16) float triangle[CHUNK][CHUNK + 4];
    __shared__ Gates gates[CHUNK];
    const deltanet_seq seq = op.seqs[blockIdx.z];
    if (blockIdx.x * CHUNK >= seq.n)
        return;
    const uint32_t row = seq.start + blockIdx.x * CHUNK, n = min(seq.n - blockIdx.x * CHUNK, CHUNK);
    const uint32_t lane = threadIdx.x, sharers = op.net.v_heads / op.net.k_heads;
    Square kk = {}, qk = {};
    multiply_keys(s.qkv, row, n, op.net.k_heads, kk, qk);

    for (uint32_t head = blockIdx.y * sharers; head < (blockIdx.y + 1) * sharers; head++) {
        Gates own = lane < n ? gates_of(op, row + lane, head) : Gates{0, 0};
        own.log_decay = warp_running_sum(own.log_decay);
        if (lane < n)
            s.gates[size_t(row + lane) * op.net.v_heads + head] = own;
        __syncwarp();
        gates[lane] = own;
        __syncwarp();
#pragma unroll
        for (uint32_t r = 0; r < OCTETS; r++) {
            const uint32_t i = r * 8 + lane / 4;
#pragma unroll
            for (uint32_t o = 0; o < OCTETS; o++) {
                const uint32_t j = o * 8 + lane % 4 * 2;
                float mixed[2];
#pragma unroll
                for (uint32_t c = 0; c < 2; c++) {
                    float decay =
                        j + c <= i ? __expf(gates[i].log_decay - gates[j + c].log_decay) : 0;
                    triangle[i][j + c] = gates[i].beta * decay * kk[r / 2][o][r % 2 * 2 + c];
                    mixed[c] = decay * qk[r / 2][o][r % 2 * 2 + c];
                }
                if (i < n)
                    *reinterpret_cast<uint32_t *>(row_of<bf16>(s.mix, row + i) + head * CHUNK + j) =
                        pack(mixed[0], mixed[1]);
            }
        }
        __syncwarp();
        float column[CHUNK];
#pragma unroll
        for (uint32_t i = 0; i < CHUNK; i++) {
            column[i] = i == lane ? 1 : 0;
#pragma unroll
            for (uint32_t j = 0; j < i; j++)
                column[i] -= triangle[i][j] * column[j];
            if (i < n)
                row_of<bf16>(s.solve, row + i)[head * CHUNK + lane] = bf16(column[i]);
        }
    }
}

constexpr uint32_t SCAN_WARPS = 4, SCAN_THREADS = SCAN_WARPS * 32, SCAN_VALUES = SCAN_WARPS * 16;
constexpr uint32_t STAGES = 3;

/* One chunk. Tokens past its end are zeros, but for their gates, which repeat the last. */
struct Stage {
    bf16 q[CHUNK][DIM + 8], k[CHUNK][DIM + 8], v[CHUNK][SCAN_VALUES + 8];
    bf16 solve[CHUNK][CHUNK + 8], mix[CHUNK][CHUNK + 8];
    Gates gates[CHUNK];
};

template <uint32_t PITCH>
DEVICE void fetch_rows(bf16 (&to)[CHUNK][PITCH], const tensor &from, uint32_t row, uint32_t n,
                       uint32_t column) {
    constexpr uint32_t PIECES = PITCH / 8 - 1;
#pragma unroll
    for (uint32_t pass = 0; pass < CHUNK * PIECES / SCAN_THREADS; pass++) {
        uint32_t i = pass * SCAN_THREADS + threadIdx.x, token = i / PIECES, at = i % PIECES * 8;
        copy_async(&to[token][at], row_of<bf16>(from, row + min(token, n - 1)) + column + at,
                   token < n);
    }
}

using Tokens = float[OCTETS][4]; /* 16 values by CHUNK tokens */

/* sums += a (16 x 16) times columns [at, at + 16) of `rows`, transposed, from token `first` on. */
template <uint32_t PITCH>
DEVICE void multiply_rows(Tokens &sums, const uint4 &a, const bf16 (&rows)[CHUNK][PITCH],
                          uint32_t at, uint32_t first = 0) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (uint32_t n = first / 16; n < CHUNK / 16; n++) {
        uint4 b = load_matrices4(&rows[n * 16 + lane / 16 * 8 + lane % 8][at + lane / 8 % 2 * 8]);
        mma(sums[2 * n], a, b.x, b.y);
        mma(sums[2 * n + 1], a, b.z, b.w);
    }
}

/* sums += x times a lower triangle, transposed. */
DEVICE void multiply_triangle(Tokens &sums, const Tokens &x, const bf16 (&rows)[CHUNK][CHUNK + 8]) {
    multiply_rows(sums, as_operand(x[0], x[1]), rows, 0);
    multiply_rows(sums, as_operand(x[2], x[3]), rows, 16, 16);
}

/* Takes a warp's 16 rows of the state through one chunk of n tokens, and gives their outputs. */
DEVICE void advance(float (&state)[DIM / 8][4], const Stage &s, uint32_t n, Tokens &out) {
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Tokens error = {}, delta = {};
#pragma unroll
    for (uint32_t i = 0; i < DIM / 16; i++) {
        uint4 a = as_operand(state[2 * i], state[2 * i + 1]);
        multiply_rows(error, a, s.k, i * 16);
        multiply_rows(out, a, s.q, i * 16);
    }
    const float last = s.gates[n - 1].log_decay;
    float remaining[OCTETS][2];
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        const uint4 v = load_transposed4(&s.v[lane][warp * 16 + half * 8]);
        const uint32_t octets[OCTETS] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (uint32_t i = 0; i < OCTETS * 2; i++) {
            const uint32_t o = i / 2, c = half * 2 + i % 2;
            const Gates gates = s.gates[o * 8 + lane % 4 * 2 + i % 2];
            float decay = __expf(gates.log_decay),
                  value = i % 2 ? unpack(octets[o]).y : unpack(octets[o]).x;
            error[o][c] = gates.beta * (value - decay * error[o][c]);
            out[o][c] *= decay;
            remaining[o][i % 2] = __expf(last - gates.log_decay);
        }
    }
    multiply_triangle(delta, error, s.solve);
    multiply_triangle(out, delta, s.mix);

#pragma unroll
    for (uint32_t i = 0; i < OCTETS * 4; i++)
        delta[i / 4][i % 4] *= remaining[i / 4][i % 2];
    const float decay = __expf(last);
#pragma unroll
    for (uint32_t i = 0; i < DIM / 2; i++)
        state[i / 4][i % 4] *= decay;
#pragma unroll
    for (uint32_t m = 0; m < CHUNK / 16; m++) {
        uint4 a = as_operand(delta[2 * m], delta[2 * m + 1]);
#pragma unroll
        for (uint32_t i = 0; i < DIM / 16; i++) {
            uint4 b = load_transposed4(&s.k[m * 16 + lane % 16][i * 16 + lane / 16 * 8]);
            mma(state[2 * i], a, b.x, b.y);
            mma(state[2 * i + 1], a, b.z, b.w);
        }
    }
}

/* scan: a block takes 64 values of one head through its sequence. The state stays in the
 * accumulators, in fp32, and is rounded only to be an operand.
 * Bound: the latency of one chunk's products, times the number of chunks. */
__global__ void __launch_bounds__(SCAN_THREADS)
    scan_kernel(const __grid_constant__ deltanet_op op, const Scratch s) {
    extern __shared__ uint4 memory[];
    Stage *stages = reinterpret_cast<Stage *>(memory);
    const deltanet_seq seq = op.seqs[blockIdx.z];
    if (!seq.n)
        return;
    const uint32_t head = blockIdx.y, key_head = head / (op.net.v_heads / op.net.k_heads);
    const uint32_t g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, chunks = CEIL_DIV(seq.n, CHUNK);
    const uint32_t block_value = blockIdx.x * SCAN_VALUES,
                   value = block_value + threadIdx.x / 32 * 16;

    auto fetch = [&](uint32_t chunk) {
        if (chunk < chunks) {
            Stage &to = stages[chunk % STAGES];
            uint32_t row = seq.start + chunk * CHUNK, n = min(seq.n - chunk * CHUNK, CHUNK);
            fetch_rows(to.q, s.qkv, row, n, key_head * DIM);
            fetch_rows(to.k, s.qkv, row, n, (op.net.k_heads + key_head) * DIM);
            fetch_rows(to.v, s.qkv, row, n, (2 * op.net.k_heads + head) * DIM + block_value);
            fetch_rows(to.solve, s.solve, row, n, head * CHUNK);
            fetch_rows(to.mix, s.mix, row, n, head * CHUNK);
            if (threadIdx.x < CHUNK)
                copy_async8(&to.gates[threadIdx.x],
                            s.gates + size_t(row + min(threadIdx.x, n - 1)) * op.net.v_heads +
                                head);
        }
        copies_commit();
    };
    for (uint32_t chunk = 0; chunk < STAGES - 1; chunk++)
        fetch(chunk);

    float state[DIM / 8][4];
    auto stored = [&](uint32_t i) {
        return reinterpret_cast<float2 *>(state_of(op, seq, head) + (value + i % 2 * 8 + g) * DIM +
                                          i / 2 * 8 + 2 * t);
    };
#pragma unroll
    for (uint32_t i = 0; i < DIM / 4; i++) {
        float2 pair = seq.n_past ? *stored(i) : float2{};
        state[i / 2][i % 2 * 2] = pair.x;
        state[i / 2][i % 2 * 2 + 1] = pair.y;
    }
    for (uint32_t chunk = 0; chunk < chunks; chunk++) {
        copies_wait<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        const uint32_t n = min(seq.n - chunk * CHUNK, CHUNK);
        Tokens out = {};
        advance(state, stages[chunk % STAGES], n, out);
#pragma unroll
        for (uint32_t i = 0; i < OCTETS * 2; i++) {
            uint32_t token = i / 2 * 8 + g, column = head * DIM + value + i % 2 * 8 + 2 * t;
            uint32_t pair =
                transpose_matrix(pack(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]));
            if (token < n)
                *reinterpret_cast<uint32_t *>(
                    row_of<bf16>(op.y, seq.start + chunk * CHUNK + token) + column) = pair;
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < DIM / 4; i++)
        *stored(i) = {state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]};
}

/* finish: a block normalises and gates a token's outputs in place, and keeps the last inputs for
 * the next convolution, now that this one has read the old ones. Bound: memory. */
__global__ void __launch_bounds__(ROW_THREADS * 2)
    finish_kernel(const __grid_constant__ deltanet_op op) {
    const deltanet_seq seq = op.seqs[blockIdx.y];
    const uint32_t token = blockIdx.x, row = seq.start + token, width = op.net.v_heads * DIM;
    if (token >= seq.n)
        return;
    for (uint32_t base = 0; base < width; base += blockDim.x * 8) {
        uint32_t column = base + threadIdx.x * 8;
        bf16 *y = row_of<bf16>(op.y, row) + column;
        Eight done = finish_output(op, row, column % width, column < width ? load8(y) : Eight{});
        if (column < width)
            store8(y, done);
    }
    for (uint32_t c = threadIdx.x * 8; token + TAPS > seq.n && c < deltanet_channels(&op.net);
         c += blockDim.x * 8)
        store8(recent_row(op, seq, seq.n_past + token) + c, load8(row_of<bf16>(op.x, row) + c));
}

} // namespace

size_t cuda_deltanet_scratch(const deltanet *net, uint32_t max_rows) {
    return lay_out(*net, max_rows, nullptr).bytes;
}

void deltanet_chunked(device *d, const deltanet_op &op) {
    Scratch s = lay_out(op.net, op.y.rows, op.scratch);
    dim3 columns{CEIL_DIV(op.max_len, CONV_TOKENS), CEIL_DIV(s.qkv.cols, ROW_THREADS * 8),
                 op.n_seqs};
    dim3 chunks{CEIL_DIV(op.max_len, CHUNK), op.net.k_heads, op.n_seqs};
    dim3 heads{DIM / SCAN_VALUES, op.net.v_heads, op.n_seqs};
    launch(d, {"deltanet convolution", columns, ROW_THREADS}, convolve_kernel, op, s);
    launch(d, {"deltanet preparation", chunks, 32}, prepare_kernel, op, s);
    launch(d, {"deltanet scan", heads, SCAN_THREADS, STAGES * sizeof(Stage)}, scan_kernel, op, s);
    launch(d, {"deltanet finish", {op.max_len, op.n_seqs}, ROW_THREADS * 2}, finish_kernel, op);
}
