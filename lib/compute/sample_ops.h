/* sample_ops.h: the ops of ops.h that begin and end a step: they feed tokens in, and take a token
 * or a readout out. */
#pragma once

#include <stddef.h>

#include "lib/base/macros.h"
#include "lib/compute/sampling.h"
#include "lib/compute/tensor.h"

/* What sampling remembers of each slot's sequence. */
struct sampler_state {
    int32_t *last_token; /* [slots] */
    uint32_t *counts;    /* [slots, vocab]: times generated, plus COUNT_IN_PROMPT */
    uint32_t vocab;
};

#define COUNT_IN_PROMPT 0x80000000U
enum { TOKEN_LAST_SAMPLED = -1 };

struct feed_seq {
    uint32_t slot, start, n; /* tokens[start, start + n); n is 0 for padding */
    uint32_t n_prompt;       /* how many of them are prompt */
    bool count, reset;       /* keep counts, and clear them first */
};

/* Replaces a sequence's first token if it is TOKEN_LAST_SAMPLED, and counts its tokens. */
struct feed_op {
    int32_t *tokens;
    const struct feed_seq *seqs;
    uint32_t n_seqs;
    struct sampler_state state;
};

struct sample_row {
    struct sampling sampling;
    int32_t slot;   /* negative: padding */
    uint32_t index; /* of the new token in its sequence */
    uint32_t first_bias, n_biases;
    uint32_t mask; /* its number, from 1; 0 allows every token */
};

/* In a mask, bit t % 32 of word t / 32 allows token t. */
static inline HOST_AND_DEVICE size_t mask_words(uint32_t vocab) {
    return CEIL_DIV(vocab, 32);
}

/* Chooses a token for each row of logits, which stay as they are, and records it in the slot. */
struct sample_op {
    struct sampled *out;
    struct tensor logits, scratch; /* F32, of one shape */
    const struct sample_row *rows;
    const struct token_bias *biases;
    struct sampler_state state;
    const uint32_t *masks; /* each has mask_words(logits.cols) */
};

/* Its rows of the table are ids[first, first + n); n is 0 for padding. */
struct readout_seq {
    uint32_t first, n;
};

/* y[i][k] = x[i] . table[the k-th id of seqs[i] - first_id], summed in float32 in a fixed order.
 * It is zero past the sequence's n, and for an id that the table does not hold. */
struct readout_op {
    struct tensor y;        /* F32 */
    struct tensor x, table; /* table: F32, or as the device keeps unquantised weights */
    const struct readout_seq *seqs;
    const uint32_t *ids;
    uint32_t first_id;
};
