/* attention_pipeline.cuh: what the roles of Hopper's attention kernel share: its shape, its shared
 * memory, and the order in which a block takes its work. */
#pragma once

#include "lib/compute/cuda/attention.cuh"
#include "lib/compute/cuda/hopper.cuh"

/* 64 queries for each group of warps, all of one sequence and one bundle of heads. */
struct Task {
    attention_seq seq; /* with no queries, there are no more tasks */
    uint32_t bundle, first_token;
    key_range keys; /* that any of them sees */
};

/* Tiles on their way from one warp that fetches to all that multiply. */
template <uint32_t STAGES>
struct Ring {
    Barrier filled[STAGES], freed[STAGES];

    DEVICE void init(uint32_t readers) {
#pragma unroll
        for (uint32_t stage = 0; stage < STAGES; stage++) {
            filled[stage].init(1);
            freed[stage].init(readers);
        }
    }

    DEVICE void await_filled(uint32_t tile) {
        filled[tile % STAGES].wait(tile / STAGES % 2);
    }

    DEVICE void await_room(uint32_t tile) {
        freed[tile % STAGES].wait((tile / STAGES + 1) % 2);
    }

    DEVICE void free(uint32_t tile) {
        if (threadIdx.x % 32 == 0)
            freed[tile % STAGES].arrive();
    }
};

enum Side { KEY_SIDE, VALUE_SIDE, QUERY_SIDE };

/* A tile has KEYS rows, in panels of WIDTH columns side by side, and a panel's rows are swizzled.
 */
template <uint32_t DIM_, uint32_t GROUPS_, uint32_t KEYS_, uint32_t STAGES_, uint32_t QUERY_STAGES_,
          uint32_t WIDTH_ = 64>
struct AttentionShape {
    static constexpr uint32_t DIM = DIM_, GROUPS = GROUPS_, KEYS = KEYS_, STAGES = STAGES_;
    static constexpr uint32_t QUERY_STAGES = QUERY_STAGES_;
    static constexpr uint32_t WIDTH = WIDTH_, ROW_BYTES = WIDTH * sizeof(bf16);
    static constexpr uint32_t PANELS = CEIL_DIV(DIM, WIDTH), PANEL_BYTES = KEYS * ROW_BYTES;
    static constexpr uint32_t THREADS = (1 + GROUPS) * GROUP_THREADS;
    static constexpr uint32_t TASK_SLOTS = 4; /* a task is read for longer than its queries are */

    struct Shared {
        char tiles[2][STAGES][PANELS][PANEL_BYTES];
        char queries[QUERY_STAGES][GROUPS][PANELS][GROUP_ROWS * ROW_BYTES];
        Task tasks[TASK_SLOTS];
        Ring<STAGES> rings[2];
        Ring<QUERY_STAGES> query_ring;
    };
};

struct AttentionLaunch {
    CUtensorMap maps[3]; /* by Side */
    attention_op op;
    uint32_t bundle_bits; /* a bundle is this power of two of one KV head's query heads */
    uint32_t groups;      /* of warps that multiply: fewer than GROUPS spread a small job wider */

    HOST_AND_DEVICE uint32_t group_tokens() const {
        return GROUP_ROWS >> bundle_bits;
    }

    HOST_AND_DEVICE uint32_t bundles() const {
        return op.heads.q >> bundle_bits;
    }
};

/* Tasks are numbered sequence by sequence, the longest first, and are dealt
 * to the blocks back and forth, which evens out their sums. */
struct TaskWalk {
    uint32_t round = 0, seq = 0, passed = 0; /* tasks of the sequences before `seq` */

    DEVICE Task next(const AttentionLaunch &l) {
        const uint32_t tokens = l.groups * l.group_tokens(), bundles = l.bundles();
        const uint32_t number =
            round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        for (round++; seq < l.op.n_seqs; seq++) {
            const attention_seq s = l.op.seqs[seq];
            const uint32_t runs = CEIL_DIV(s.q_len, tokens), own = number - passed;
            if (own < runs * bundles) {
                const uint32_t run = own / bundles;
                const uint32_t first = (l.op.causal ? runs - 1 - run : run) * tokens;
                return {s,
                        own % bundles,
                        first,
                        {visible_keys(&l.op, &s, first).begin,
                         visible_keys(&l.op, &s, min(first + tokens, s.q_len) - 1).end}};
            }
            passed += runs * bundles;
        }
        return {};
    }
};
