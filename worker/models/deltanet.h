/* deltanet.h: a Gated DeltaNet layer with its projections, read from under linear_attn. */
#pragma once

#include "worker/models/model.h"

struct linear_attention {
    struct tensor in, out;
    struct tensor
        gates; /* b and a, the last rows of `in`, where that is FP8 and cannot hold them */
    struct deltanet net;
};

struct linear_attention_buffers {
    struct tensor projected, mixed;
    void *scratch;
};

/* Reads the numbers of heads into m->recurrence, for decoder_configure to shard. */
void linear_attention_configure(struct model *m, const struct fields *text);
struct linear_attention linear_attention_load(const struct model *m, struct weights *w, float eps);
struct linear_attention_buffers linear_attention_buffers_new(const struct model *m);
/* residual += DeltaNet(norm(residual)), with the index-th of the batch's recurrent states. */
void linear_attention_run(const struct model *m, const struct batch *b, uint32_t index,
                          const struct norm *norm, const struct linear_attention *a,
                          const struct linear_attention_buffers *buffers);
