/* attention_share.cuh: a block that takes 8 or 16 heads of one token through a share of its pages,
 * each of its warps every fourth of those. Keys and dimensions are the rows of the products, and
 * heads their columns. The first pages are on their way before the queries exist. */
#pragma once

#include "lib/compute/cuda/attention.cuh"
#include "lib/compute/cuda/rope.cuh"

namespace decoding {

constexpr uint32_t WARPS = 4, THREADS = WARPS * 32, PAGE = KV_PAGE_TOKENS, MAX_SHARES = 32;

/* The grid is fixed when a graph is recorded, and each sequence uses as much of it as it needs. */
struct Plan {
    uint32_t most, least_pages; /* shares of a sequence, and pages in one */
    uint32_t blocks;            /* that take a sequence's shares in turn */
    float *out;                 /* [seq, head, most, DIM] */
    float *weights;             /* [seq, head, most]: log2 of each share's softmax sum */
};

struct Shares {
    key_range keys;
    uint32_t first_page, end_page, pages_each, used;

    DEVICE Shares(const attention_op &op, const attention_seq &seq, const Plan &plan)
        : keys(seq.q_len ? visible_keys(&op, &seq, 0) : key_range{}), first_page(keys.begin / PAGE),
          end_page(CEIL_DIV(keys.end, PAGE)),
          pages_each(
              max(CEIL_DIV(end_page - first_page, plan.most * WARPS) * WARPS, plan.least_pages)),
          used(CEIL_DIV(end_page - first_page, pages_each)) {}
};

DEVICE void add_scaled(Eight &sum, const Eight &x, float factor) {
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        sum.v[i] = fmaf(x.v[i], factor, sum.v[i]);
}

DEVICE Eight scaled(Eight x, float factor) {
#pragma unroll
    for (float &value : x.v)
        value *= factor;
    return x;
}

DEVICE void store_output(const attention_op &op, uint32_t row, uint32_t column, Eight y) {
    if (op.gate.data)
        y = gated(y, load8(row_of<bf16>(op.gate, row) + column));
    store8(row_of<bf16>(op.y, row) + column, y);
}

template <uint32_t DIM>
struct Decode {
    static constexpr uint32_t SLABS = DIM <= 128 ? 2 : 1, HEADS = SLABS * 8;
    static constexpr uint32_t STEPS = CEIL_DIV(DIM, 16), PIECES = DIM / 8; /* of 16 bytes */
    static constexpr uint32_t PITCH = STEPS * 16 + 8; /* keeps eight rows in different banks */
    static constexpr uint32_t NEW_KEY = HEADS, ROWS = HEADS + 2;

    union Room {
        bf16 pages[2][PAGE][PITCH]; /* of keys, and of values */
        struct {
            float out[HEADS][STEPS * 16 + 4], peak[HEADS], total[HEADS];
        } sums;
    };

    struct Shared {
        Room rooms[WARPS];
        bf16 rows[ROWS][PITCH]; /* the queries, and then the token's own key and value */
        float2 turns[MAX_ROTATED_PAIRS];
    };

    const attention_op &op;
    const rope_store_op &fresh; /* with no qkv, that has been done */
    const Plan &plan;
    Shared &shared;
    const attention_seq seq = op.seqs[blockIdx.z];
    const Shares shares{op, seq, plan};
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, kv_head = blockIdx.y;
    const uint32_t group = op.heads.q / op.heads.kv, in_group = blockIdx.x / plan.blocks * HEADS;
    const uint32_t first_head = kv_head * group + in_group, heads = min(group - in_group, HEADS);
    const uint32_t cached = shares.keys.end - (fresh.qkv.data != nullptr);
    Room &room = shared.rooms[warp];

    /* A lane has heads 2 * (lane % 4) and the next of each slab, in dimensions lane / 4 and + 8. */
    float out[SLABS][STEPS][4], peak[SLABS][2], total[SLABS][2];

    DEVICE uint32_t look_up(uint32_t page, uint32_t end) const {
        return page < end ? __ldg(op.page_table + (seq.pages + int32_t(page))) : 0;
    }

    /* What lies past the sequence's end, or the head's, arrives as zeros. */
    DEVICE void fetch(uint32_t side, uint32_t page, uint32_t end, uint32_t place) {
        const tensor &from = side ? op.v : op.k;
        const bf16 *first = row_of<bf16>(from, place * PAGE) + kv_head * DIM;
        if (page < end)
#pragma unroll
            for (uint32_t pass = 0; pass < STEPS; pass++) {
                const uint32_t i = pass * 32 + lane, key = i / (2 * STEPS),
                               at = i % (2 * STEPS) * 8;
                copy_async(&room.pages[side][key][at],
                           first + (key * uint32_t(from.stride) + (at < DIM ? at : 0)),
                           page * PAGE + key < cached && at < DIM);
            }
        copies_commit();
    }

    DEVICE void await_page(uint32_t side, uint32_t page) {
        copies_wait<1>();
        __syncwarp();
        if (fresh.qkv.data && page == cached / PAGE) {
            if (lane < PIECES)
                reinterpret_cast<uint4 *>(room.pages[side][cached % PAGE])[lane] =
                    reinterpret_cast<uint4 *>(shared.rows[NEW_KEY + side])[lane];
            __syncwarp();
        }
    }

    DEVICE static Eight gain_of(const struct norm &n, uint32_t at) {
        return n.gain.data && at < DIM ? load8(row_of<float>(n.gain, 0) + at) : Eight{};
    }

    /* Waits for the earlier kernels, and fills shared.rows. ROW_LANES lanes take each row. */
    DEVICE void read_token() {
        constexpr uint32_t ROW_LANES = PIECES <= 8 ? 8 : PIECES <= 16 ? 16 : 32;
        constexpr uint32_t AT_ONCE = THREADS / ROW_LANES, PASSES = CEIL_DIV(ROWS, AT_ONCE);
        const uint32_t at = threadIdx.x % ROW_LANES * 8, first_row = threadIdx.x / ROW_LANES;
        const bool is_fresh = fresh.qkv.data;
        const bf16 *from = row_of<bf16>(is_fresh ? fresh.qkv : op.q, seq.q_start) + at;
        const Eight q_gain = gain_of(fresh.q_norm, at), k_gain = gain_of(fresh.k_norm, at);
        const int32_t cache_row = is_fresh ? fresh.cache_rows[seq.q_start] : 0;
        if (threadIdx.x < fresh.rope.pairs)
            shared.turns[threadIdx.x] = turn_of(fresh, seq.q_start, threadIdx.x);
        for (uint32_t i = threadIdx.x; i < ROWS * PITCH / 8; i += THREADS)
            reinterpret_cast<uint4 *>(shared.rows)[i] = {};
        __syncthreads();
        const Rotor rotor(fresh.rope, shared.turns, at);
        await_inputs();

        /* The rows are taken without gaps: the heads that there are, the key, the value. */
        const uint32_t n_rows = heads + (is_fresh ? 2 : 0);
        uint4 loaded[PASSES] = {};
#pragma unroll
        for (uint32_t pass = 0, i = first_row; pass < PASSES; pass++, i += AT_ONCE) {
            const uint32_t head =
                i < heads ? first_head + i : op.heads.q + (i - heads) * op.heads.kv + kv_head;
            if (i < n_rows && at < DIM)
                loaded[pass] = load_now(from + head * DIM);
        }
#pragma unroll 1
        for (uint32_t i = first_row; i - first_row < n_rows; i += AT_ONCE) {
            const bool live = i < n_rows && at < DIM, is_query = i < heads, turns = i <= heads;
            bf16 *row = shared.rows[is_query ? i : NEW_KEY + i - heads];
            Eight x = widen(loaded[0]);
#pragma unroll
            for (uint32_t pass = 1; pass < PASSES; pass++)
                loaded[pass - 1] = loaded[pass];
            if (fresh.q_norm.gain.data) {
                float squares = 0;
#pragma unroll
                for (float value : x.v)
                    squares += value * value;
                const float scale = rsqrtf(warp_reduce<ROW_LANES>(squares, Sum{}) / DIM +
                                           (is_query ? fresh.q_norm : fresh.k_norm).eps);
#pragma unroll
                for (uint32_t c = 0; c < 8; c++)
                    x.v[c] *= turns ? scale * (is_query ? q_gain.v[c] : k_gain.v[c]) : 1;
            }
            if (live)
                store8(row + at, x);
            __syncwarp();
            if (live && turns && at < 2 * fresh.rope.pairs)
                rotor.rotate(x, [&](uint32_t c) { return float(row[c]); });
            __syncwarp();
            if (live)
                store8(row + at, x);
            if (live && !is_query && blockIdx.x == 0)
                store8(row_of<bf16>(turns ? op.k : op.v, cache_row) + kv_head * DIM + at, x);
        }
        __syncthreads();
    }

    /* s[slab] has keys lane / 4 and lane / 4 + 8. Two sums halve the chain of products. */
    DEVICE void score(float (&s)[SLABS][4]) const {
        float sums[SLABS][2][4] = {};
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++) {
            const uint4 k = load_matrices4(&room.pages[0][lane % 16][step * 16 + lane / 16 * 8]);
#pragma unroll
            for (uint32_t m = 0; m < SLABS; m++) {
                const uint2 q =
                    load_matrices2(&shared.rows[m * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8]);
                mma(sums[m][step % 2], k, q.x, q.y);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < SLABS * 4; i++)
            s[i / 4][i % 4] = (sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4]) * score_scale<DIM>();
    }

    /* Over the eight lanes that have the same heads. */
    template <class Op>
    DEVICE static float across_rows(float value, Op reduce) {
#pragma unroll
        for (uint32_t step = 4; step < 32; step *= 2)
            value = reduce(value, __shfl_xor_sync(ALL_LANES, value, step));
        return value;
    }

    /* Turns scores into weights, and rescales what has been summed so far. */
    DEVICE void soften(float (&s)[SLABS][4], uint32_t page) {
#pragma unroll
        for (uint32_t i = 0; i < SLABS * 4; i++) {
            const uint32_t key = page * PAGE + i / 2 % 2 * 8 + lane / 4;
            if (key < shares.keys.begin || key >= shares.keys.end)
                s[i / 4][i % 4] = -INFINITY;
        }
#pragma unroll
        for (uint32_t i = 0; i < SLABS * 2; i++) {
            const uint32_t m = i / 2, h = i % 2;
            const float top = fmaxf(peak[m][h], across_rows(fmaxf(s[m][h], s[m][h + 2]), Max{}));
            const float decay = fast_exp2(peak[m][h] - top);
            s[m][h] = fast_exp2(s[m][h] - top);
            s[m][h + 2] = fast_exp2(s[m][h + 2] - top);
            peak[m][h] = top;
            total[m][h] = fmaf(total[m][h], decay, s[m][h] + s[m][h + 2]);
#pragma unroll
            for (uint32_t j = 0; j < STEPS * 2; j++)
                out[m][j / 2][j % 2 * 2 + h] *= decay;
        }
    }

    DEVICE void add_values(const float (&s)[SLABS][4]) {
        uint2 weights[SLABS];
#pragma unroll
        for (uint32_t m = 0; m < SLABS; m++)
            weights[m] = {transpose_matrix(pack(s[m][0], s[m][1])),
                          transpose_matrix(pack(s[m][2], s[m][3]))};
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++) {
            const uint4 v = load_transposed4(
                &room.pages[1][lane / 16 * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8]);
#pragma unroll
            for (uint32_t m = 0; m < SLABS; m++)
                mma(out[m][step], v, weights[m].x, weights[m].y);
        }
    }

    /* The warp's pages up to `end`, of which the first is on its way. Each half of the room is
     * refilled as soon as it has been read. */
    DEVICE void attend(uint32_t page, uint32_t end) {
#pragma unroll
        for (uint32_t i = 0; i < SLABS * 2; i++) {
            peak[i / 2][i % 2] = NO_PEAK;
            total[i / 2][i % 2] = 0;
#pragma unroll
            for (uint32_t j = 0; j < STEPS * 2; j++)
                out[i / 2][j / 2][j % 2 * 2 + i % 2] = 0;
        }
        for (; page < end; page += WARPS) {
            const uint32_t next = look_up(page + WARPS, end);
            float s[SLABS][4];
            await_page(0, page);
            score(s);
            __syncwarp();
            fetch(0, page + WARPS, end, next);
            soften(s, page);
            await_page(1, page);
            add_values(s);
            __syncwarp();
            fetch(1, page + WARPS, end, next);
        }
    }

    DEVICE void publish_sums() {
#pragma unroll
        for (uint32_t i = 0; i < SLABS * 2; i++) {
            const uint32_t m = i / 2, h = i % 2, head = m * 8 + lane % 4 * 2 + h;
            const float sum = across_rows(total[m][h], Sum{});
            if (lane < 4) {
                room.sums.peak[head] = peak[m][h];
                room.sums.total[head] = sum;
            }
#pragma unroll
            for (uint32_t j = 0; j < STEPS * 2; j++)
                room.sums.out[head][j * 8 + lane / 4] = out[m][j / 2][j % 2 * 2 + h];
        }
    }

    /* Weighs the warps' sums together, into y if this is the only share. */
    DEVICE void store(uint32_t share) const {
        for (uint32_t i = threadIdx.x; i < heads * PIECES; i += THREADS) {
            const uint32_t head = i / PIECES, at = i % PIECES * 8;
            float top = NO_PEAK, sum = 0;
            Eight y = {};
#pragma unroll
            for (const Room &each : shared.rooms)
                top = fmaxf(top, each.sums.peak[head]);
#pragma unroll
            for (const Room &each : shared.rooms) {
                const float weight = fast_exp2(each.sums.peak[head] - top);
                sum = fmaf(weight, each.sums.total[head], sum);
                add_scaled(y, load8(&each.sums.out[head][at]), weight);
            }
            y = scaled(y, __fdividef(1, sum));
            if (shares.used == 1) {
                store_output(op, seq.q_start, (first_head + head) * DIM + at, y);
                continue;
            }
            const uint32_t slot = (blockIdx.z * op.heads.q + first_head + head) * plan.most + share;
            store8(plan.out + slot * DIM + at, y);
            if (at == 0)
                plan.weights[slot] = top + __log2f(sum);
        }
    }

    DEVICE void run() {
        const uint32_t first_share = blockIdx.x % plan.blocks;
        if (!fresh.qkv.data)
            await_inputs(); /* the kernel before is still writing the newest key and value */
        for (uint32_t share = first_share; share < shares.used; share += plan.blocks) {
            const uint32_t begin = shares.first_page + share * shares.pages_each;
            const uint32_t end = min(begin + shares.pages_each, shares.end_page);
            const uint32_t place = look_up(begin + warp, end);
            fetch(0, begin + warp, end, place);
            fetch(1, begin + warp, end, place);
            if (share == first_share)
                read_token();
            attend(begin + warp, end);
            publish_sums();
            __syncthreads();
            store(share);
            __syncthreads();
        }
        await_inputs(); /* for a block that had no share */
    }
};

} // namespace decoding
