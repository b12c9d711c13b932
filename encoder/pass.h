/* pass.h: one batch's way through a tower: its activations, and the stages that fill them. Two
 * passes of one tower may take turns. The device owns all memory. One thread. */
#pragma once

#include "encoder/tile.h"
#include "encoder/towers/tower.h"

/* What a batch is made of, on the host or on the device. */
struct pass_inputs {
    uint8_t *pixels;
    struct patch *patches;
    struct position *positions;
    struct attention_seq *seqs, *joined_seqs; /* before and after an early merge */
};

struct pass {
    const struct tower *tower;
    uint32_t max_patches;
    struct pass_inputs inputs;
    struct tensor values, x, joined_x, normed, qkv, hidden;
    void *scratch;
    struct tensor rows; /* the result, tile after tile */

    uint32_t n_patches, n_tiles, longest; /* of the batch that was loaded last */
};

/* Reserves room for batches of up to max_patches. Failure is the device's. */
void pass_init(struct pass *p, const struct tower *t, uint32_t max_patches);
/* Room for a batch in host memory, or else on the device. */
struct pass_inputs pass_inputs_new(const struct pass *p, bool host);

/* Lays out tiles that the tower takes in `staging`, and queues their upload. */
void pass_load(struct pass *p, const struct pass_inputs *staging, const struct tile *tiles,
               uint32_t n);
/* Queues one of the tower's layers. The first also embeds the patches, and the last makes the rows.
 */
void pass_run_stage(const struct pass *p, uint32_t layer);
/* The loaded batch's part of the rows. */
struct tensor pass_rows(const struct pass *p);
