/* layers.h: the pieces that decoder families share: how each is loaded, and how it runs. Loaders
 * read names under the weights' current scope. */
#pragma once

#include "worker/models/model.h"
#include "worker/models/rope.h"

/* A family's nature, and its transformers class's values for what config.json leaves out. */
struct decoder_traits {
    uint32_t vocab, hidden, n_layers, heads, max_positions;
    uint32_t kv_heads, head_dim; /* 0: as many as heads, and hidden / heads */
    struct rope_traits rope;
    bool gated;
    uint32_t narrowest_mlp;
};

/* Reads the settings that every decoder has, and reserves the shared activations. False if the
 * config holds an error, whoever found it. */
bool decoder_configure(struct model *m, const struct model_source *src, const struct fields *text,
                       const struct decoder_traits *traits);
/* Loads the embeddings under the scope, and then the readout or else the head: the top-level
 * lm_head, or the embeddings again if they are tied and no head is stored. With `padded`, they may
 * be stored with rows that no token has. Clears the scope. */
void decoder_load_vocabulary(struct model *m, const struct model_source *src, bool tied,
                             bool padded);

struct self_attention {
    struct tensor qkv, out;
    struct rope rope;
    struct norm q_norm, k_norm; /* optional, and left for the family to load */
};

struct self_attention self_attention_load(const struct model *m, struct weights *w,
                                          struct rope rope);
/* residual += attention(norm(residual)), with the index-th of the batch's caches. */
void self_attention_run(const struct model *m, const struct batch *b, uint32_t index,
                        const struct norm *norm, const struct self_attention *a);

/* The shard's columns of a projection onto the residual stream. */
struct tensor output_projection_load(const struct model *m, struct weights *w, const char *name,
                                     struct shard inputs);
/* residual += scale * x w^T */
void residual_add(const struct model *m, const struct batch *b, struct tensor x, struct tensor w,
                  float scale);
/* Sums the ranks' parts of the residual stream, and then normed = norm(residual). */
void norm_run(const struct model *m, const struct batch *b, const struct norm *norm);
/* norm_run, unless `norm` is NULL, and then `op` with normed as its x. */
void project(const struct model *m, const struct batch *b, const struct norm *norm,
             struct linear_op op);
