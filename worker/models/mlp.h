/* mlp.h: SwiGLU MLPs, dense and routed. Loaders read names under the weights' current scope. */
#pragma once

#include "worker/models/model.h"

struct mlp {
    struct tensor gate_up, down;
};

struct mlp_buffers {
    struct tensor hidden;
    void *scratch;
};

/* Widths are those of the whole model, of which these take this rank's shard. */

/* Reads <name>.{gate,up,down}_proj. */
struct mlp mlp_load(const struct model *m, struct weights *w, const char *name, uint32_t width);
struct mlp_buffers mlp_buffers_new(const struct model *m, uint32_t width);
/* residual += scale * SwiGLU MLP(norm(residual)), or of normed as it is without a norm. */
void mlp_run(const struct model *m, const struct batch *b, const struct norm *norm,
             const struct mlp *mlp, const struct mlp_buffers *buffers, float scale);

struct expert_block {
    struct experts routed;
    /* A shared expert that is stored in another format than the routed ones, as one expert that
     * every row chooses. Otherwise its count is 0. */
    struct experts apart;
};

struct expert_buffers {
    size_t scratch_bytes; /* the most that any block loaded so far needs */
    void *scratch;
    uint32_t *uncounted;
};

/* Takes the sizes in block->routed, whose width becomes this rank's. Reads mlp.gate, mlp.experts
 * (stacked or one by one) and mlp.shared_expert. */
void experts_load(const struct model *m, struct weights *w, struct expert_block *block,
                  struct expert_buffers *buffers);
/* Once every block is loaded. */
void expert_buffers_reserve(const struct model *m, struct expert_buffers *buffers);
/* residual += scale * experts(normed) */
void experts_run(const struct model *m, const struct batch *b, const struct expert_block *block,
                 const struct expert_buffers *buffers, float scale);
