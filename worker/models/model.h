/* model.h: a language model, written against the table of ops. The device owns its weights and
 * activations. One thread.
 *
 * Each rank of a group holds a shard of every head count, MLP and vocabulary, so what a branch adds
 * to the residual stream is only this rank's part. The parts are summed before each norm; after it,
 * rank 0 keeps the stream and the others start again from zero. */
#pragma once

#include "worker/models/shard.h"

enum { MODEL_MAX_LAYERS = 256 };

/* One layer's cache, and where a batch's tokens lie in it. */
struct layer_cache {
    struct tensor k, v;
    const int32_t *rows;
    const struct attention_seq *seqs;
};

/* One DeltaNet layer's state, for every slot. */
struct layer_state {
    struct blocks states, recent;
};

/* Neighbouring sequences of a batch, the longest of which has max_len new tokens. */
struct seq_run {
    uint32_t first, n, max_len;
};

/* A pause in DeltaNet: slots are copied to snapshots, and then some sequences go on. */
struct recurrent_round {
    struct copy_list saves;
    const struct deltanet_seq *seqs;
    uint32_t n_seqs, max_len;
};

/* One step's tokens. Every pointer but `caches`, `recurrent` and `rounds` is device memory. */
struct batch {
    uint32_t n_tokens; /* padding included */
    /* Sequences of one token take other kernels than the rest, so each kind is a run. */
    struct seq_run runs[2];
    uint32_t n_runs;
    /* Attention, but not DeltaNet, sees the tokens after a query too. Every sequence is then a
     * whole prompt, and of a layer's cache only `seqs` is set. */
    bool bidirectional;
    const struct position *positions;
    const uint32_t *page_table;
    const struct deltanet_seq *recurrent_seqs;
    const uint32_t *live_tokens;
    uint32_t *experts_touched;
    const struct layer_cache *caches;
    const struct layer_state *recurrent;
    const struct recurrent_round *rounds;
    uint32_t n_rounds;
};

static inline struct tensor batch_rows(const struct batch *b, struct tensor t) {
    return tensor_rows(t, 0, b->n_tokens);
}

struct model {
    struct device *dev;
    uint32_t vocab, hidden, n_layers, max_positions;
    uint32_t grain;         /* of the cuts between ranks */
    uint32_t expert_blocks; /* layers with routed experts */

    uint32_t n_caches; /* layers with attention */
    struct shard q_heads, kv_heads;
    struct heads heads;                /* this rank's */
    bool gated;                        /* their output has a gate, which q_proj computes too */
    uint32_t window[MODEL_MAX_LAYERS]; /* of each; 0: it sees everything */
    struct rope rope;

    uint32_t n_recurrent; /* layers with DeltaNet */
    struct shard k_heads, v_heads;
    struct deltanet recurrence; /* only this rank's numbers of heads */

    struct shard tokens;
    struct tensor embeddings, head;
    struct tensor readout; /* F32, whole on every rank. A model that has one has no head. */
    struct norm final_norm;

    /* Sized for the largest batch. The residual stream is F32 on every device. */
    struct tensor residual, normed, qkv, attended;

    /* Takes the embeddings in `residual` through every layer, in place. */
    void (*run_layers)(const struct model *m, const struct batch *b);
};

/* What a family's loader works with. It reports through config.err and the weights. */
struct model_source {
    struct fields config;
    struct weights *weights;
    struct device *dev;
    uint32_t max_tokens;
    bool has_readout;
};

/* residual = the embeddings of the batch's tokens, or rows[row_of[i]] where that is not negative.
 * Only rank 0 needs the rows. */
void model_embed(const struct model *m, const struct batch *b, const int32_t *tokens,
                 struct tensor rows, const int32_t *row_of);
/* Ends a pass: the first n rows of `normed` become the last hidden states of the tokens at `index`,
 * on every rank. */
void model_finish(const struct model *m, const struct batch *b, const int32_t *index, uint32_t n);
/* Every rank gets the whole logits of the first logits.rows of those, if there are any; for that a
 * group needs scratch of logits.rows * (vocab + 8 * ranks) values. */
void model_logits(const struct model *m, struct tensor logits, float *scratch);

/* Picks the family by model_type. Release the result with free. NULL on failure. */
struct model *model_load(const struct checkpoint *ckpt, struct device *d, bool dummy,
                         uint32_t max_tokens, struct error *err);
/* The first of model_load's checks, which needs no weights. */
enum status model_check_type(const struct checkpoint *ckpt, struct error *err);

/* The families. Each returns one allocation that starts with the model, or NULL. */
struct model *command_a_load(const struct model_source *src);
struct model *llama_load(const struct model_source *src);
struct model *minicpm_v_load(const struct model_source *src);
struct model *qwen3_5_load(const struct model_source *src);
struct model *smolvlm_load(const struct model_source *src);
