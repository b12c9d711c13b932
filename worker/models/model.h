/* model.h: a language model, written against the table of ops. The device owns its weights and
 * activations. One thread. */
#pragma once

#include "lib/compute/weights.h"

enum { MODEL_MAX_LAYERS = 256 };

/* One layer's cache, and where a batch's tokens lie in it. */
struct layer_cache {
    struct tensor k, v;
    const int32_t *rows;
    const struct attention_seq *seqs;
};

/* One step's tokens. Every pointer but `caches` is device memory. */
struct batch {
    uint32_t n_tokens; /* padding included */
    uint32_t n_seqs, max_q_len;
    uint32_t n_single; /* the first n_single sequences have one token each */
    const int32_t *positions;
    const uint32_t *page_table;
    const uint32_t *live_tokens;
    uint32_t *experts_touched;
    const struct layer_cache *caches;
};

struct model {
    struct device *dev;
    uint32_t vocab, hidden, n_layers, max_positions;
    struct heads heads;
    uint32_t window[MODEL_MAX_LAYERS]; /* 0: the layer sees everything */
    uint32_t expert_blocks;            /* layers with routed experts */

    struct tensor embeddings, head;
    struct norm final_norm;

    /* Sized for the largest batch. The residual stream is F32 on every device. */
    struct tensor residual, normed, qkv, attended;
    const float *frequencies;

    /* Takes the embeddings in `residual` through every layer, in place. */
    void (*run_layers)(const struct model *m, const struct batch *b);
};

/* What a family's loader works with. It reports through config.err and the weights. */
struct model_source {
    struct fields config;
    struct weights *weights;
    struct device *dev;
    uint32_t max_tokens;
};

/* Picks the family by model_type. Release the result with free. NULL on failure. */
struct model *model_load(const struct checkpoint *ckpt, struct device *d, bool dummy,
                         uint32_t max_tokens, struct error *err);

/* The families. Each returns one allocation that starts with the model, or NULL. */
struct model *command_a_load(const struct model_source *src);
struct model *llama_load(const struct model_source *src);
struct model *smolvlm_load(const struct model_source *src);
