/* layers.h: the pieces that decoder families share: how each is loaded, and how it runs. Loaders
 * read names under the weights' current scope. */
#pragma once

#include "worker/models/model.h"

/* A family's values for what config.json leaves out, as in its transformers class. */
struct decoder_defaults {
    uint32_t vocab, hidden, n_layers, heads, max_positions;
    uint32_t head_dim; /* 0: hidden / heads */
};

/* Reads the settings that every decoder has, and reserves the shared activations. False if the
 * config holds an error, whoever found it. */
bool decoder_configure(struct model *m, const struct model_source *src, const struct fields *text,
                       const struct decoder_defaults *defaults);
/* Loads the embeddings under the scope, and then the head: the top-level lm_head, or the
 * embeddings again if they are tied and no head is stored. Clears the scope. */
void decoder_load_vocabulary(struct model *m, struct weights *w, bool tied);

struct self_attention {
    struct tensor qkv, out;
    enum rope_style rope;
};

struct self_attention self_attention_load(const struct model *m, struct weights *w,
                                          enum rope_style rope);
/* residual += attention(normed) */
void self_attention_run(const struct model *m, const struct batch *b, uint32_t layer,
                        const struct self_attention *a);

struct mlp {
    struct tensor gate_up, down;
};

struct mlp_buffers {
    struct tensor hidden;
    void *scratch;
};

/* Reads <name>.{gate,up,down}_proj. */
struct mlp mlp_load(const struct model *m, struct weights *w, const char *name, uint32_t width);
struct mlp_buffers mlp_buffers_new(const struct model *m, uint32_t width);
/* residual += scale * SwiGLU MLP(normed) */
void mlp_run(const struct model *m, const struct batch *b, const struct mlp *mlp,
             const struct mlp_buffers *buffers, float scale);

/* Fills the tensors of `e`, whose sizes are set, from mlp.gate and mlp.experts.N. */
void experts_load(const struct model *m, struct weights *w, struct experts *e);
/* residual += scale * routed experts(normed) */
void experts_run(const struct model *m, const struct batch *b, const struct experts *e,
                 void *scratch, float scale);

/* normed = norm(residual) */
void norm_run(const struct model *m, const struct batch *b, const struct norm *norm);
