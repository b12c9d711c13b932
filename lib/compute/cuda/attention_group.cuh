/* attention_group.cuh: four warps that take 64 queries through their keys with wgmma.
 *
 * The scores of one tile and the values of the one before are multiplied in the background, while
 * the scores that have come become weights. A block's groups also take turns to start their
 * products, so that the tensor cores serve one while the others work out exponentials. */
#pragma once

#include "lib/compute/cuda/attention_pipeline.cuh"

/* A value that all lanes have, in a way that shows the compiler so. */
DEVICE uint32_t uniform(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

template <class S>
struct QueryGroup {
    static constexpr uint32_t DIM = S::DIM, KEYS = S::KEYS, PIECES = DIM / 8; /* of 16 bytes */
    static constexpr uint32_t TURN_BARRIERS = 1; /* and those after it, one a group */
    /* A peak is raised only when a score passes it by this power of two, which is rare after the
     * first tile, so that the sums seldom need rescaling. */
    static constexpr float HEADROOM = 8;

    const AttentionLaunch &l;
    typename S::Shared &shared;
    const uint32_t index, lane = threadIdx.x % 32;
    uint32_t n_tasks = 0, n_tiles = 0; /* that are done with */

    /* A lane has two queries: rows lane / 4 and lane / 4 + 8 of its warp's 16. */
    key_range seen[2];
    float scores[KEYS / 2], out[DIM / 2], peak[2], total[2], decay[2];
    uint4 weights[KEYS / 16];

    DEVICE const Task &task() const {
        return shared.tasks[n_tasks % S::TASK_SLOTS];
    }

    DEVICE uint32_t own_query(uint32_t r) const {
        return index * GROUP_ROWS + threadIdx.x / 32 % 4 * 16 + r * 8 + lane / 4;
    }

    DEVICE uint32_t own_token(uint32_t r) const {
        return task().first_token + (own_query(r) >> l.bundle_bits);
    }

    DEVICE void await_turn() const {
        if (l.groups > 1)
            named_wait(TURN_BARRIERS + index, 2 * GROUP_THREADS);
    }

    DEVICE void pass_turn() const {
        if (l.groups > 1)
            named_pass(TURN_BARRIERS + (index + 1 == l.groups ? 0 : index + 1), 2 * GROUP_THREADS);
    }

    DEVICE void start_scores(uint32_t tile) {
        const Operand<S::ROW_BYTES> q(shared.queries[n_tasks % S::QUERY_STAGES][index]);
        const Operand<S::ROW_BYTES> k(shared.tiles[KEY_SIDE][tile % S::STAGES]);
        wgmma_begin();
#pragma unroll
        for (uint32_t at = 0; at < DIM; at += 16) {
            const uint32_t panel = at / S::WIDTH, along = at % S::WIDTH * 2;
            wgmma(scores, q.at(panel * GROUP_ROWS * S::ROW_BYTES + along),
                  k.at(panel * S::PANEL_BYTES + along), at > 0);
        }
        wgmma_commit();
    }

    DEVICE void start_values() {
        const Operand<S::ROW_BYTES> v(shared.tiles[VALUE_SIDE][n_tiles % S::STAGES],
                                      S::PANEL_BYTES);
        wgmma_begin();
#pragma unroll
        for (uint32_t n = 0; n < KEYS / 16; n++)
            wgmma_transposed(out, weights[n], v.at(n * 16 * S::ROW_BYTES));
        wgmma_commit();
    }

    DEVICE void mask(uint32_t first) {
        if (!__any_sync(ALL_LANES, first < seen[1].begin || first + KEYS > seen[0].end))
            return;
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            const int32_t own = int32_t(first + lane % 4 * 2);
            const int32_t begin = int32_t(seen[r].begin) - own, end = int32_t(seen[r].end) - own;
#pragma unroll
            for (int32_t i = 0; i < int32_t(KEYS / 4); i++) {
                const int32_t key = i / 2 * 8 + i % 2;
                if (key < begin || key >= end)
                    scores[i / 2 * 4 + r * 2 + i % 2] = -INFINITY;
            }
        }
    }

    /* Turns scores into weights, in place. `out` is still to be multiplied by `decay`. */
    DEVICE void soften() {
        const float scale = score_scale<DIM>();
        float top[4], sum[4];
#pragma unroll
        for (uint32_t i = 0; i < KEYS / 2; i++)
            top[i % 4] = i < 4 ? scores[i] : fmaxf(top[i % 4], scores[i]);
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            const float highest = warp_reduce<4>(fmaxf(top[2 * r], top[2 * r + 1]), Max{}) * scale;
            const float raised = highest > peak[r] + HEADROOM ? highest : peak[r];
            decay[r] = fast_exp2(peak[r] - raised);
            peak[r] = raised;
        }
#pragma unroll
        for (uint32_t i = 0; i < KEYS / 2; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
            sum[i % 4] = i < 4 ? scores[i] : sum[i % 4] + scores[i];
        }
#pragma unroll
        for (uint32_t r = 0; r < 2; r++)
            total[r] = fmaf(total[r], decay[r], sum[2 * r] + sum[2 * r + 1]);
    }

    DEVICE void round_weights() {
#pragma unroll
        for (uint32_t n = 0; n < KEYS / 16; n++) {
            const float *s = scores + n * 8;
            weights[n] = {pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7])};
        }
    }

    DEVICE void rescale() {
        if (!__any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1))
            return;
#pragma unroll
        for (uint32_t i = 0; i < DIM / 2; i++)
            out[i] *= decay[i / 2 % 2];
    }

    DEVICE void attend(uint32_t first_tile, uint32_t end_tile) {
        auto &keys = shared.rings[KEY_SIDE], &values = shared.rings[VALUE_SIDE];
        keys.await_filled(n_tiles);
        start_scores(n_tiles);
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            seen[r] = visible_keys(&l.op, &task().seq, min(own_token(r), task().seq.q_len - 1));
            peak[r] = NO_PEAK;
            total[r] = 0;
        }
        wgmma_wait<0>();
        pin(scores);
        keys.free(n_tiles);
        mask(first_tile * KEYS);
        soften();
        round_weights();
#pragma unroll
        for (float &sum : out)
            sum = 0;
        values.await_filled(n_tiles);
#pragma unroll 1
        for (uint32_t tile = first_tile + 1; tile < end_tile; tile++) {
            pin(out);
            keys.await_filled(n_tiles + 1);
            await_turn();
            start_scores(n_tiles + 1);
            start_values();
            pass_turn();
            wgmma_wait<1>();
            pin(scores);
            keys.free(n_tiles + 1);
            mask(tile * KEYS);
            soften();
            pin(scores);
            /* Its branch also keeps the assembler from waiting before the exponentials. */
            values.await_filled(n_tiles + 1);
            wgmma_wait<0>();
            pin(out);
            pin(scores);
            values.free(n_tiles++);
            round_weights();
            rescale();
        }
        pin(out);
        start_values();
        shared.query_ring.free(n_tasks);
        wgmma_wait<0>();
        pin(out);
        values.free(n_tiles++);
    }

    /* With no queries, a group still frees each tile and passes each turn. */
    DEVICE void stand_by(uint32_t first_tile, uint32_t end_tile) {
        for (uint32_t tile = first_tile; tile < end_tile; tile++, n_tiles++) {
            for (auto &ring : shared.rings) {
                ring.await_filled(n_tiles);
                ring.free(n_tiles);
            }
            if (tile > first_tile) {
                await_turn();
                pass_turn();
            }
        }
        shared.query_ring.free(n_tasks);
    }

    /* Four lanes each have a quarter of four pieces. Lane t of them gets all of piece t. */
    DEVICE uint4 gather_piece(const uint32_t (&w)[4]) const {
        const bool odd = lane & 1, upper = lane & 2;
        const uint32_t a = __shfl_xor_sync(ALL_LANES, odd ? w[0] : w[1], 1);
        const uint32_t b = __shfl_xor_sync(ALL_LANES, odd ? w[2] : w[3], 1);
        const uint2 low = {odd ? a : w[0], odd ? w[1] : a}, high = {odd ? b : w[2], odd ? w[3] : b};
        const uint32_t c = __shfl_xor_sync(ALL_LANES, upper ? low.x : high.x, 2);
        const uint32_t e = __shfl_xor_sync(ALL_LANES, upper ? low.y : high.y, 2);
        return upper ? uint4{c, e, high.x, high.y} : uint4{low.x, low.y, c, e};
    }

    DEVICE void store(uint32_t r) {
        constexpr uint32_t STEPS = CEIL_DIV(PIECES, 4);
        const uint32_t token = own_token(r), row = task().seq.q_start + token;
        const uint32_t head = task().bundle << l.bundle_bits | own_query(r) % (1 << l.bundle_bits);
        const uint32_t column = head * DIM + lane % 4 * 8;
        const bool real = token < task().seq.q_len;
        const auto has = [&](uint32_t step) { return real && step * 4 + lane % 4 < PIECES; };
        uint4 gates[STEPS] = {};
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++)
            if (l.op.gate.data && has(step))
                gates[step] = load_now(row_of<bf16>(l.op.gate, row) + column + step * 32);
        const float inverse = __fdividef(1, warp_reduce<4>(total[r], Sum{}));
#pragma unroll
        for (uint32_t step = 0; step < STEPS; step++) {
            uint32_t quarters[4] = {};
#pragma unroll
            for (uint32_t piece = step * 4; piece < min(step * 4 + 4, PIECES); piece++)
                quarters[piece % 4] =
                    pack(out[piece * 4 + r * 2] * inverse, out[piece * 4 + r * 2 + 1] * inverse);
            const uint4 y = gather_piece(quarters);
            bf16 *to = row_of<bf16>(l.op.y, row) + column + step * 32;
            if (has(step) && l.op.gate.data)
                store8(to, gated(widen(y), widen(gates[step])));
            else if (has(step))
                *reinterpret_cast<uint4 *>(to) = y;
        }
    }

    DEVICE void run() {
        if (index + 1 == l.groups)
            pass_turn();
        for (;; n_tasks++) {
            shared.query_ring.await_filled(n_tasks);
            if (!uniform(task().seq.q_len))
                break;
            const uint32_t first_tile = uniform(task().keys.begin / KEYS);
            const uint32_t end_tile = uniform(CEIL_DIV(task().keys.end, KEYS));
            if (uniform(task().first_token + index * l.group_tokens() >= task().seq.q_len)) {
                stand_by(first_tile, end_tile);
                continue;
            }
            attend(first_tile, end_tile);
            store(0);
            store(1);
        }
        if (index == 0)
            await_turn(); /* no barrier is left half open */
    }
};
