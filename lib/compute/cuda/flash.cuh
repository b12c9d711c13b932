/* flash.cuh: one block of queries attending to their keys with mma, and a running softmax. Keys are
 * fetched while the values are multiplied, and values while the keys are. */
#pragma once

#include "lib/compute/cuda/attention.cuh"

template <uint32_t DIM, uint32_t SLABS /* of 16 queries, in a warp */, uint32_t WARPS,
          uint32_t KEYS_>
struct Flash {
    static constexpr uint32_t KEYS = KEYS_, THREADS = WARPS * 32, QUERIES = WARPS * SLABS * 16;
    static constexpr uint32_t PIECES = DIM / 8; /* of 16 bytes, in a row */
    /* An odd number of pieces a row keeps eight rows in different banks. */
    static constexpr uint32_t PITCH = (PIECES | 1) * 8;
    static constexpr size_t SHARED_BYTES = (QUERIES + 2 * KEYS) * PITCH * sizeof(bf16);

    const attention_op &op;
    const attention_seq seq;
    const uint32_t kv_head, group, first, count; /* queries [first, first + count) */
    bf16 *const q, *const k, *const v;
    const uint32_t lane = threadIdx.x % 32, warp_first = threadIdx.x / 32 * SLABS * 16;
    const float scale = score_scale<DIM>();

    /* A lane has two queries of each slab: rows lane / 4 and lane / 4 + 8. */
    float out[SLABS][PIECES][4] = {}, peak[SLABS][2], total[SLABS][2] = {};

    DEVICE Flash(const attention_op &op_, const attention_seq &seq_, uint32_t first_, void *shared)
        : op(op_), seq(seq_), kv_head(blockIdx.y), group(op_.heads.q / op_.heads.kv), first(first_),
          count(min(seq_.q_len * group - first_, QUERIES)), q(static_cast<bf16 *>(shared)),
          k(q + QUERIES * PITCH), v(k + KEYS * PITCH) {}

    DEVICE uint32_t own_query(uint32_t slab, uint32_t half) const {
        return warp_first + slab * 16 + half * 8 + lane / 4;
    }

    DEVICE key_range visible(uint32_t query) const {
        return visible_keys(&op, &seq, (first + min(query, count - 1)) / group);
    }

    DEVICE uint32_t head_of(uint32_t query) const {
        return kv_head * group + (first + query) % group;
    }

    DEVICE bf16 *query_in(const tensor &t, uint32_t query) const {
        return row_of<bf16>(t, seq.q_start + (first + query) / group) + head_of(query) * DIM;
    }

    DEVICE void fetch_queries() {
        for (uint32_t i = threadIdx.x; i < QUERIES * PIECES; i += THREADS) {
            uint32_t query = i / PIECES, at = i % PIECES * 8;
            copy_async(q + query * PITCH + at, query_in(op.q, min(query, count - 1)) + at,
                       query < count);
        }
    }

    /* Keys outside `wanted` may have no page, and become zeros. */
    template <bool PAGED>
    DEVICE void fetch_rows(bf16 *to, const tensor &from, uint32_t tile, key_range wanted) {
        constexpr uint32_t PASSES = CEIL_DIV(KEYS * PIECES, THREADS);
        const bf16 *base = row_of<bf16>(from, 0) + kv_head * DIM;
        const uint32_t stride = uint32_t(from.stride);
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; pass++) {
            uint32_t i = pass * THREADS + threadIdx.x, at = i % PIECES * 8;
            uint32_t key = tile * KEYS + i / PIECES, row;
            bool real = key >= wanted.begin && key < wanted.end;
            if constexpr (PAGED) {
                uint32_t page =
                    real ? __ldg(op.page_table + (seq.pages + int32_t(key / KV_PAGE_TOKENS))) : 0;
                row = page * KV_PAGE_TOKENS + key % KV_PAGE_TOKENS;
            } else {
                row = seq.q_start + (real ? key : 0);
            }
            if (KEYS * PIECES % THREADS == 0 || i < KEYS * PIECES)
                copy_async(to + i / PIECES * PITCH + at, base + (size_t(row) * stride + at), real);
        }
        copies_commit();
    }

    DEVICE void fetch(bf16 *to, const tensor &from, uint32_t tile, key_range wanted) {
        if (op.page_table)
            fetch_rows<true>(to, from, tile, wanted);
        else
            fetch_rows<false>(to, from, tile, wanted);
    }

    using Scores = float[SLABS][KEYS / 8][4];

    DEVICE void score(Scores &s) const {
        const bf16 *q_lane = q + (warp_first + lane % 16) * PITCH;
        const bf16 *k_lane = k + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
#pragma unroll
        for (uint32_t at = 0; at + 16 <= DIM; at += 16) {
            uint4 a[SLABS];
#pragma unroll
            for (uint32_t m = 0; m < SLABS; m++)
                a[m] = load_matrices4(q_lane + m * 16 * PITCH + at + lane / 16 * 8);
#pragma unroll
            for (uint32_t n = 0; n < KEYS / 16; n++) {
                uint4 b = load_matrices4(k_lane + n * 16 * PITCH + at);
#pragma unroll
                for (uint32_t m = 0; m < SLABS; m++) {
                    mma(s[m][2 * n], a[m], b.x, b.y);
                    mma(s[m][2 * n + 1], a[m], b.z, b.w);
                }
            }
        }
        if constexpr (DIM % 16 != 0) { /* a half-depth step, so that 72 needs no padding */
            uint2 a[SLABS];
#pragma unroll
            for (uint32_t m = 0; m < SLABS; m++)
                a[m] = load_matrices2(q_lane + m * 16 * PITCH + DIM - 8);
#pragma unroll
            for (uint32_t n = 0; n < KEYS / 32; n++) {
                uint4 b = load_matrices4(k + (n * 32 + lane) * PITCH + DIM - 8);
#pragma unroll
                for (uint32_t m = 0; m < SLABS; m++) {
                    mma(s[m][4 * n], a[m], b.x);
                    mma(s[m][4 * n + 1], a[m], b.y);
                    mma(s[m][4 * n + 2], a[m], b.z);
                    mma(s[m][4 * n + 3], a[m], b.w);
                }
            }
        }
    }

    DEVICE void mask(Scores &s, uint32_t tile) const {
#pragma unroll
        for (uint32_t r = 0; r < SLABS * 2; r++) {
            key_range seen = visible(own_query(r / 2, r % 2));
#pragma unroll
            for (uint32_t c = 0; c < KEYS / 4; c++) {
                uint32_t key = tile * KEYS + c / 2 * 8 + lane % 4 * 2 + c % 2;
                if (key < seen.begin || key >= seen.end)
                    s[r / 2][c / 2][r % 2 * 2 + c % 2] = -INFINITY;
            }
        }
    }

    /* Turns scores into weights, and rescales what has been summed so far. */
    DEVICE void soften(Scores &s) {
#pragma unroll
        for (uint32_t r = 0; r < SLABS * 2; r++) {
            const uint32_t m = r / 2, half = r % 2, c = half * 2;
            float top = peak[m][half];
#pragma unroll
            for (uint32_t n = 0; n < KEYS / 8; n++)
                top = fmaxf(top, fmaxf(s[m][n][c], s[m][n][c + 1]));
            top = warp_reduce<4>(top, Max{});
            float decay = fast_exp2((peak[m][half] - top) * scale), shift = -top * scale, sum = 0;
#pragma unroll
            for (uint32_t i = 0; i < KEYS / 4; i++) {
                float &x = s[m][i / 2][c + i % 2];
                x = fast_exp2(fmaf(x, scale, shift));
                sum += x;
            }
            peak[m][half] = top;
            total[m][half] = total[m][half] * decay + sum;
#pragma unroll
            for (uint32_t i = 0; i < PIECES * 2; i++)
                out[m][i / 2][c + i % 2] *= decay;
        }
    }

    DEVICE void add_values(const Scores &s) {
#pragma unroll
        for (uint32_t n = 0; n < KEYS / 16; n++) {
            const bf16 *v_lane = v + (n * 16 + lane % 16) * PITCH;
            uint4 a[SLABS];
#pragma unroll
            for (uint32_t m = 0; m < SLABS; m++)
                a[m] = as_operand(s[m][2 * n], s[m][2 * n + 1]);
#pragma unroll
            for (uint32_t piece = 0; piece + 2 <= PIECES; piece += 2) {
                uint4 b = load_transposed4(v_lane + (piece + lane / 16) * 8);
#pragma unroll
                for (uint32_t m = 0; m < SLABS; m++) {
                    mma(out[m][piece], a[m], b.x, b.y);
                    mma(out[m][piece + 1], a[m], b.z, b.w);
                }
            }
            if constexpr (PIECES % 2 != 0) {
                uint2 b = load_transposed2(v_lane + DIM - 8);
#pragma unroll
                for (uint32_t m = 0; m < SLABS; m++)
                    mma(out[m][PIECES - 1], a[m], b.x, b.y);
            }
        }
    }

    /* Leaves the softmax-weighted values in `out`. */
    DEVICE void attend() {
        const key_range any = {visible(0).begin, visible(count - 1).end};
        const key_range all = {visible(count - 1).begin, visible(0).end};
        const uint32_t begin = any.begin / KEYS, end = CEIL_DIV(any.end, KEYS);
#pragma unroll
        for (uint32_t r = 0; r < SLABS * 2; r++)
            peak[r / 2][r % 2] = NO_PEAK;
        fetch_queries();
        fetch(k, op.k, begin, any);
        for (uint32_t tile = begin; tile < end; tile++) {
            copies_wait<0>();
            __syncthreads();
            fetch(v, op.v, tile, any);
            Scores s = {};
            score(s);
            if (tile * KEYS < all.begin || (tile + 1) * KEYS > all.end)
                mask(s, tile);
            copies_wait<0>();
            __syncthreads();
            if (tile + 1 < end)
                fetch(k, op.k, tile + 1, any);
            soften(s);
            add_values(s);
        }
#pragma unroll
        for (uint32_t r = 0; r < SLABS * 2; r++) {
            float &sum = total[r / 2][r % 2];
            sum = warp_reduce<4>(sum, Sum{});
            float inverse = 1 / sum;
#pragma unroll
            for (uint32_t i = 0; i < PIECES * 2; i++)
                out[r / 2][i / 2][r % 2 * 2 + i % 2] *= inverse;
        }
    }

    /* Through the warp's own rows of shared memory, so that the stores are whole pieces. */
    DEVICE void store() {
        __syncwarp();
#pragma unroll
        for (uint32_t r = 0; r < SLABS * 2; r++) {
            uint32_t *row = reinterpret_cast<uint32_t *>(q + own_query(r / 2, r % 2) * PITCH);
#pragma unroll
            for (uint32_t piece = 0; piece < PIECES; piece++)
                row[piece * 4 + lane % 4] =
                    pack(out[r / 2][piece][r % 2 * 2], out[r / 2][piece][r % 2 * 2 + 1]);
        }
        __syncwarp();
        for (uint32_t i = lane; i < SLABS * 16 * PIECES; i += 32) {
            uint32_t query = warp_first + i / PIECES, at = i % PIECES * 8;
            if (query >= count)
                continue;
            Eight y = load8(q + query * PITCH + at);
            if (op.gate.data)
                y = gated(y, load8(query_in(op.gate, query) + at));
            store8(query_in(op.y, query) + at, y);
        }
    }
};
