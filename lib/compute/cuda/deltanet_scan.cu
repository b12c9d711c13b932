/* scan: the part of DeltaNet's prefill that runs chunk after chunk, from deltanet_chunks.cu's sums.
 * Work:  a block takes 64 values of one head through its sequence. The state stays in the
 *        accumulators of four warps, in fp32, and is rounded only to be an operand. Four more warps
 *        move the data, so that the first do nothing but multiply.
 * Bound: the latency of one chunk's products, times the number of chunks. */
#include "lib/compute/cuda/deltanet.cuh"

namespace {

constexpr uint32_t SCAN_WARPS = 4, SCAN_THREADS = SCAN_WARPS * 32, SCAN_VALUES = SCAN_WARPS * 16;
constexpr uint32_t STAGES = 3;

/* One chunk. Tokens past its end are zeros, but for their decays, which repeat the last. */
struct Stage {
    bf16 q[CHUNK][DIM + 8], k[CHUNK][DIM + 8], v[CHUNK][SCAN_VALUES + 8];
    bf16 solve[CHUNK][CHUNK + 8], mix[CHUNK][CHUNK + 8];
    Decays decays[CHUNK];
};

struct Memory {
    Stage stages[STAGES];
    bf16 outputs[2][CHUNK][SCAN_VALUES + 8];
};

/* All warps of the block, from either of their two loops. */
DEVICE void meet() {
    asm volatile("barrier.sync 1, %0;" ::"n"(2 * SCAN_THREADS) : "memory");
}

/* Calls visit(token, column) for this moving thread's pieces of a chunk's rows. */
template <uint32_t WIDTH, class Visit>
DEVICE void for_own_pieces(Visit visit) {
    constexpr uint32_t PIECES = WIDTH / 8;
#pragma unroll
    for (uint32_t first = 0; first < CHUNK; first += SCAN_THREADS / PIECES)
        visit(first + threadIdx.x % SCAN_THREADS / PIECES, threadIdx.x % PIECES * 8);
}

template <uint32_t PITCH>
DEVICE void fetch_rows(bf16 (&to)[CHUNK][PITCH], const tensor &from, uint32_t row, uint32_t n,
                       uint32_t column) {
    const bf16 *corner = row_of<bf16>(from, row) + column;
    for_own_pieces<PITCH - 8>([&](uint32_t token, uint32_t at) {
        copy_async(&to[token][at], corner + (token * uint32_t(from.stride) + at), token < n);
    });
}

/* Meets the multiplying warps before each chunk, and once after the last. */
DEVICE void move_chunks(const deltanet_op &op, const Prepared &s, const deltanet_seq &seq,
                        Memory &m) {
    const uint32_t head = blockIdx.y, key_head = head / (op.net.v_heads / op.net.k_heads);
    const uint32_t value = head * DIM + blockIdx.x * SCAN_VALUES, chunks = CEIL_DIV(seq.n, CHUNK);
    auto fetch = [&](uint32_t chunk) {
        if (chunk < chunks) {
            Stage &to = m.stages[chunk % STAGES];
            const uint32_t row = seq.start + chunk * CHUNK, n = min(seq.n - chunk * CHUNK, CHUNK);
            const uint32_t token = threadIdx.x % SCAN_THREADS;
            fetch_rows(to.q, s.qkv, row, n, key_head * DIM);
            fetch_rows(to.k, s.qkv, row, n, (op.net.k_heads + key_head) * DIM);
            fetch_rows(to.v, s.qkv, row, n, 2 * op.net.k_heads * DIM + value);
            fetch_rows(to.solve, s.solve, row, n, head * CHUNK);
            fetch_rows(to.mix, s.mix, row, n, head * CHUNK);
            if (token < CHUNK)
                copy_async8(&to.decays[token],
                            s.decays + size_t(row + min(token, n - 1)) * op.net.v_heads + head);
        }
        copies_commit();
    };
    for (uint32_t chunk = 0; chunk < STAGES - 1; chunk++)
        fetch(chunk);
    for (uint32_t chunk = 0; chunk <= chunks; chunk++) {
        copies_wait<STAGES - 2>();
        meet();
        fetch(chunk + STAGES - 1);
        for_own_pieces<SCAN_VALUES>([&](uint32_t token, uint32_t at) {
            const uint32_t index = (chunk - 1) * CHUNK + token;
            if (chunk > 0 && index < seq.n)
                *reinterpret_cast<uint4 *>(row_of<bf16>(op.y, seq.start + index) + value + at) =
                    *reinterpret_cast<const uint4 *>(&m.outputs[(chunk - 1) % 2][token][at]);
        });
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

/* Takes a warp's 16 rows of the state through one chunk, and gives their outputs. */
DEVICE void advance(float (&state)[DIM / 8][4], const Stage &s, Tokens &out) {
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Tokens error = {}, delta = {};
#pragma unroll
    for (uint32_t i = 0; i < DIM / 16; i++) {
        uint4 a = as_operand(state[2 * i], state[2 * i + 1]);
        multiply_rows(error, a, s.k, i * 16);
        multiply_rows(out, a, s.q, i * 16);
    }
    const uint4 v[2] = {load_transposed4(&s.v[lane][warp * 16]),
                        load_transposed4(&s.v[lane][warp * 16 + 8])};
    float remaining[OCTETS][2];
#pragma unroll
    for (uint32_t o = 0; o < OCTETS; o++) {
        const float4 two = *reinterpret_cast<const float4 *>(&s.decays[o * 8 + lane % 4 * 2]);
        remaining[o][0] = two.y;
        remaining[o][1] = two.w;
#pragma unroll
        for (uint32_t c = 0; c < 4; c++) {
            const uint32_t octets[OCTETS] = {v[c / 2].x, v[c / 2].y, v[c / 2].z, v[c / 2].w};
            const float decay = c % 2 ? two.z : two.x,
                        value = c % 2 ? unpack(octets[o]).y : unpack(octets[o]).x;
            error[o][c] = value - decay * error[o][c];
            out[o][c] *= decay;
        }
    }
    multiply_triangle(delta, error, s.solve);
    multiply_triangle(out, delta, s.mix);

#pragma unroll
    for (uint32_t i = 0; i < OCTETS * 4; i++)
        delta[i / 4][i % 4] *= remaining[i / 4][i % 2];
    const float decay = s.decays[CHUNK - 1].before;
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

DEVICE void multiply_chunks(const deltanet_op &op, const deltanet_seq &seq, Memory &m) {
    const uint32_t g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, value = threadIdx.x / 32 * 16;
    float *corner =
        state_of(op, seq, blockIdx.y) + (blockIdx.x * SCAN_VALUES + value + g) * DIM + 2 * t;
    auto stored = [&](uint32_t i) {
        return reinterpret_cast<float2 *>(corner + i % 2 * 8 * DIM + i / 2 * 8);
    };
    float state[DIM / 8][4];
#pragma unroll
    for (uint32_t i = 0; i < DIM / 4; i++) {
        float2 pair = seq.n_past ? *stored(i) : float2{};
        state[i / 2][i % 2 * 2] = pair.x;
        state[i / 2][i % 2 * 2 + 1] = pair.y;
    }
    for (uint32_t chunk = 0; chunk * CHUNK < seq.n; chunk++) {
        meet();
        Tokens out = {};
        advance(state, m.stages[chunk % STAGES], out);
#pragma unroll
        for (uint32_t i = 0; i < OCTETS * 2; i++)
            *reinterpret_cast<uint32_t *>(
                &m.outputs[chunk % 2][i / 2 * 8 + g][value + i % 2 * 8 + 2 * t]) =
                transpose_matrix(pack(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]));
    }
    meet();
#pragma unroll
    for (uint32_t i = 0; i < DIM / 4; i++)
        *stored(i) = {state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]};
}

__global__ void __launch_bounds__(2 * SCAN_THREADS, 1)
    scan_kernel(const __grid_constant__ deltanet_op op, const __grid_constant__ Prepared s) {
    extern __shared__ uint4 memory[];
    Memory &m = *static_cast<Memory *>(__cvta_shared_to_generic(kept(shared_address(memory))));
    release_next();
    const deltanet_seq seq = op.seqs[blockIdx.z];
    await_inputs();
    if (!seq.n)
        return;
    if (threadIdx.x < SCAN_THREADS)
        multiply_chunks(op, seq, m);
    else
        move_chunks(op, s, seq, m);
}

} // namespace

void deltanet_scan(device *d, const deltanet_op &op, const Prepared &s) {
    const dim3 heads{DIM / SCAN_VALUES, op.net.v_heads, op.n_seqs};
    launch(d, {"deltanet scan", heads, 2 * SCAN_THREADS, sizeof(Memory), EARLY}, scan_kernel, op,
           s);
}
