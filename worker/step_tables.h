/* step_tables.h: a step as the flat arrays that kernels read, in one block for one upload.
 *
 * Where each array starts depends only on the numbers of tokens and sequences, so a recorded
 * graph finds the arrays of every later step of its size. */
#pragma once

#include "lib/compute/ops.h"
#include "worker/step.h"

struct step_tables {
    uint32_t n_tokens, n_seqs; /* padding included */
    uint32_t *live_tokens;
    int32_t *tokens, *row_of;
    struct position *positions;
    int32_t *cache_rows[KV_MAX_GROUPS];
    struct attention_seq *attention[KV_MAX_GROUPS];
    struct deltanet_seq *recurrent;
    struct feed_seq *feeds;
    struct sample_row *samples;
    int32_t *sample_tokens; /* the token whose output each sample reads */
    uint32_t *tail;         /* page numbers, and then struct token_bias */
};

/* Lays the arrays out from `base`, which may be host or device memory. */
struct step_tables step_tables_at(void *base, uint32_t n_groups, uint32_t n_tokens,
                                  uint32_t n_seqs);
/* The size of the largest block, if the steps' sequences name at most `pages` pages together. */
size_t step_tables_capacity(uint32_t n_groups, uint32_t max_tokens, uint32_t max_seqs,
                            uint32_t pages);
/* Fills tables in host memory, padding what the step leaves over, and returns the bytes used. */
size_t step_tables_fill(const struct step_tables *t, const struct kv_layout *kv,
                        const struct step *step);
