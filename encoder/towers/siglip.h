/* siglip.h: the SigLIP vision transformer on square tiles, with the pixel shuffle that follows it.
 */
#pragma once

#include "encoder/towers/tower.h"

enum { SIGLIP_MAX_LAYERS = 64 };

/* A family's values for what its files leave out, as in its transformers classes. */
struct siglip_defaults {
    uint32_t width, heads, patch;
    float mean[3], std[3];
};

struct affine {
    struct tensor weight, bias;
};

struct siglip_layer {
    struct norm attention_norm, mlp_norm;
    struct affine qkv, out, expand, contract;
};

struct siglip {
    uint32_t n_layers;
    struct heads heads;
    struct patchify_op patchify; /* all but the batch */
    struct affine patch_embedding;
    struct tensor position_table;
    struct siglip_layer layers[SIGLIP_MAX_LAYERS];
    struct norm final_norm;

    struct tensor patches, x, normed, qkv, hidden;
    const int32_t *positions, *shuffle;
    const struct attention_seq *seqs;
    uint32_t row_width; /* of what siglip_run returns */
};

/* Loads the tensors under `prefix`, and sets everything in `t` but its rows and its run function.
 * `fold` patches a side become one row. False if the settings hold an error, whoever found it. */
bool siglip_load(struct siglip *s, struct tower *t, const struct tower_source *src,
                 const char *prefix, const struct siglip_defaults *defaults, uint32_t fold);
/* Returns tile_rows rows for each tile: a block of patches, row by row. */
struct tensor siglip_run(const struct siglip *s, const struct tower *t, const uint8_t *pixels,
                         uint32_t n);

/* Reads <name>.weight and <name>.bias. */
struct affine affine_load(struct weights *w, const char *name, uint32_t rows, uint32_t cols);
