/* step.h: what the scheduler asks of the model for one step, and what comes back. Plain data,
 * so that the scheduler needs no device. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"
#include "lib/compute/blocks.h"
#include "lib/compute/limits.h"
#include "lib/compute/position.h"
#include "lib/compute/sampling.h"

enum {
    KV_MAX_GROUPS = 8,
    STEPS_IN_FLIGHT = 2,
    STEP_MAX_SNAPSHOTS = 3, /* of one sequence */
    STEP_MAX_BIASES = 364,  /* a sequence's logit biases and its banned stop tokens */
};

/* Layers are split into equal groups, so that one pool of equal pages serves them all. A page
 * holds KV_PAGE_TOKENS tokens of one group, and a sequence has a list of pages for each group. */
struct kv_layout {
    uint32_t n_groups;
    /* The token at index i attends to indices (i - window, i]; 0 is no limit. */
    uint32_t window[KV_MAX_GROUPS];
};

/* The first page of a group that the token at this index attends to. */
static inline uint32_t kv_first_page(const struct kv_layout *kv, uint32_t group, uint32_t index) {
    uint32_t window = kv->window[group];
    return window && index >= window ? (index + 1 - window) / KV_PAGE_TOKENS : 0;
}

/* Copies a sequence's recurrent state as it is after `len` tokens, some of which are the step's. */
struct step_snapshot {
    uint32_t len;
    uint32_t slot; /* from max_seqs on */
};

/* Rows of the model's readout, or of its head if it has none. */
struct readout {
    uint32_t *rows;
    uint32_t n; /* at most MAX_READOUT_ROWS; 0 is no readout */
};

struct step_seq {
    uint32_t slot;     /* below max_seqs; with n_past 0, its recurrent state starts afresh */
    uint32_t n_past;   /* tokens cached by earlier steps, those in flight included */
    uint32_t n_new;    /* at least 1 */
    uint32_t n_prompt; /* tokens at this index or later were generated */
    /* n_new ids, or NULL (with n_new 1) for the token last sampled in this slot, which the host
     * may not have seen yet. */
    const int32_t *tokens;
    /* Of the whole prompt, or NULL for each token's index. Token n_prompt is at next_position. */
    const struct position *positions;
    uint32_t next_position;
    /* pages[g][i / KV_PAGE_TOKENS] holds token i. Read only for tokens that this step writes or
     * attends to, so entries behind a window may be stale. */
    const uint32_t *pages[KV_MAX_GROUPS];
    bool sample;                     /* after the last new token */
    bool masked;                     /* that sample waits for a mask */
    struct readout readout;          /* after the last new token, in place of a sample */
    const struct sampling *sampling; /* always set: penalties follow every chunk */
    const struct token_bias *biases; /* of distinct tokens; -INFINITY bans one */
    uint32_t n_biases;
    /* The n_past tokens before a first step that starts from a cached prefix, if penalties need
     * them; else NULL. A step has at most max_model_len of them in all. */
    const int32_t *skipped;
    struct step_snapshot snapshots[STEP_MAX_SNAPSHOTS]; /* in order */
    uint32_t n_snapshots;
};

/* Embedding rows that replace those of the step's tokens [at, at + n), counted over all of its
 * sequences in order. */
struct step_rows {
    uint32_t at, n;
    enum dtype type;
    const void *data;
};

/* Put sequences with n_new 1 first: that run takes the decode kernels. In the deterministic mode a
 * step has either one generated token of each sequence, or only prompt tokens, cut on the grid. */
struct step {
    const struct step_seq *seqs;
    uint32_t n_seqs;
    const struct step_rows *rows;
    uint32_t n_rows;
    struct copy_list page_loads, slot_loads; /* made before the step */
    struct copy_list page_saves;             /* and after it */
};

struct step_result {
    const struct sampled *sampled; /* one for each sequence with `sample`, in order */
    const float *logits;           /* vocab_size for each of them if asked for at start, or NULL */
    const float *readouts;         /* MAX_READOUT_ROWS for each sequence with a readout, in order */
    uint32_t expert_blocks, experts_touched;
};
