/* step_tables.h: a step as the flat arrays that kernels read, in one block for one upload.
 *
 * Where each array starts depends only on the size, so a recorded
 * graph finds the arrays of every later step of its size. */
#pragma once

#include "lib/compute/ops.h"
#include "worker/runner.h"

/* Padding included. The first n_single sequences have one token each. */
struct step_size {
    uint32_t n_tokens, n_seqs, n_single, max_q_len, n_samples, n_readouts;
};

struct step_tables {
    struct step_size size;
    uint32_t *live_tokens;
    int32_t *tokens, *row_of;
    struct position *positions;
    int32_t *cache_rows[KV_MAX_GROUPS];
    struct attention_seq *attention[KV_MAX_GROUPS];
    struct deltanet_seq *recurrent;
    struct feed_seq *feeds;
    struct sample_row *samples;
    struct readout_seq *readouts;
    int32_t *last_tokens; /* whose output each sample reads, and then each readout */
    uint32_t *tail;       /* page numbers, struct token_bias, readouts' rows, and then the extras */
};

/* An array in the tail. */
struct tail_list {
    uint32_t word, n;
};

/* What only some steps have, because of the prefix cache. */
struct step_extras {
    struct tail_list page_loads, slot_loads, page_saves; /* struct block_copy */
    struct tail_list skipped;                            /* struct feed_seq, over the tail */
    /* A sequence's DeltaNet stops at each snapshot. After each round come the copies, and then the
     * sequences that go on. */
    struct {
        struct tail_list saves, rest;
        uint32_t max_len;
    } rounds[STEP_MAX_SNAPSHOTS];
    uint32_t n_rounds;
};

static inline struct copy_list step_tables_copies(const struct step_tables *t,
                                                  struct tail_list list) {
    return (struct copy_list){(struct block_copy *)(t->tail + list.word), list.n};
}

/* Lays the arrays out from `base`, which may be host or device memory. */
struct step_tables step_tables_at(void *base, uint32_t n_groups, struct step_size size);
/* The size of the largest block. */
size_t step_tables_capacity(const struct runner_info *info);
/* Fills tables in host memory, padding what the step leaves over, and returns the bytes used. */
size_t step_tables_fill(const struct step_tables *t, const struct kv_layout *kv,
                        const struct step *step, struct step_extras *extras);
