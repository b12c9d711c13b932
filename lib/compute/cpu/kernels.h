/* kernels.h: what the CPU backend's files share. lib/compute/ops.h specifies each op. */
#pragma once

#include "lib/compute/cpu/team.h"
#include "lib/compute/ops.h"

enum { CPU_MAX_HEAD_DIM = 256, CPU_SPLIT_BYTES = 32 << 20 };

struct cpu_device {
    struct device base;
    struct team *team;
    char *split; /* CPU_SPLIT_BYTES for the inputs of matrix units; NULL without those */
};

static inline struct team *cpu_team(struct device *d) {
    return ((struct cpu_device *)d)->team;
}

/* One row of norm_op, which may be in place. */
void cpu_normalise(float *y, const float *x, uint32_t n, const struct norm *norm);

void cpu_all_reduce(struct device *d, float *values, size_t n);
void cpu_all_gather(struct device *d, float *values, size_t n);
void cpu_fill_random(struct device *d, const struct random_op *op);
void cpu_embed(struct device *d, const struct embed_op *op);
void cpu_patchify(struct device *d, const struct patchify_op *op);
void cpu_pool(struct device *d, const struct pool_op *op);
void cpu_norm(struct device *d, const struct norm_op *op);
void cpu_rope_store(struct device *d, const struct rope_store_op *op);
void cpu_linear(struct device *d, const struct linear_op *op);
void cpu_attention(struct device *d, const struct attention_op *op);
size_t cpu_deltanet_scratch(const struct deltanet *net, uint32_t max_rows);
void cpu_deltanet(struct device *d, const struct deltanet_op *op);
size_t cpu_experts_scratch(const struct experts *experts, uint32_t max_rows);
void cpu_experts(struct device *d, const struct experts_op *op);
void cpu_feed(struct device *d, const struct feed_op *op);
void cpu_sample(struct device *d, const struct sample_op *op);
void cpu_readout(struct device *d, const struct readout_op *op);
