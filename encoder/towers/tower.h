/* tower.h: a vision tower with its projector. All families are this one vision transformer with
 * different parts present; a family's file only loads it. The device owns the weights.
 *
 *     x = patches W + the position table at each patch's place
 *     each layer:  x += attention(norm(x));  x += mlp(norm(x))
 *     after one layer, maybe:  x += attention within squares;  x = their mean + mlp(joined squares)
 *     rows = projector(joined squares of norm(x))
 *
 * Patches are laid out square by square from the start, so joining squares moves no memory. */
#pragma once

#include "lib/compute/weights.h"

enum { TOWER_MAX_LAYERS = 64 };

struct affine {
    struct tensor weight, bias; /* the bias is optional */
};

struct tower_attention {
    struct norm norm;
    struct affine qkv, out;
};

/* contract(act(expand(norm(x)))). The norm and the expansion are optional. */
struct tower_mlp {
    struct norm norm;
    struct affine expand, contract;
    enum activation act;
};

struct tower_layer {
    struct tower_attention attention;
    struct tower_mlp mlp;
};

/* Where in the position table's `side` entries patch i of n looks. */
enum table_lookup {
    LOOKUP_FLOOR,     /* entry floor(i * side / n) */
    LOOKUP_STRETCHED, /* between entries, with the corners aligned */
};

struct tower {
    struct device *dev;
    uint32_t width, n_layers;
    uint32_t mlp_width; /* as it is stored: the layers' is padded */
    struct heads heads;
    uint32_t tile_size;    /* every tile is a square of this many pixels a side; 0: any shape */
    uint32_t tile_patches; /* the most that the family's image processor puts in one tile */

    struct patchify_op patchify; /* all but the batch */
    enum table_lookup lookup;
    struct affine patch_embedding;
    struct rope rope; /* over a patch's row and column; it may have no pairs */
    struct tower_layer layers[TOWER_MAX_LAYERS];

    uint32_t early_fold; /* the side of the squares that are joined after a layer; 1: none are */
    uint32_t early_after;
    struct tower_layer early;

    uint32_t fold; /* the side of the squares that are joined at the end */
    struct norm final_norm;
    struct tower_mlp projector;
};

/* Patches a side that end up in one row. */
static inline uint32_t tower_fold(const struct tower *t) {
    return t->early_fold * t->fold;
}

/* What a family's loader works with. It reports through the readers and the weights. */
struct tower_source {
    struct fields config, image; /* config.json, and the image processor's settings */
    struct weights *weights;
};

/* Picks the family by model_type. */
enum status tower_load(struct tower *t, const struct checkpoint *ckpt, struct device *d, bool dummy,
                       struct error *err);

void command_a_tower_load(struct tower *t, const struct tower_source *src);
void minicpm_v_tower_load(struct tower *t, const struct tower_source *src);
void qwen3_5_tower_load(struct tower *t, const struct tower_source *src);
void smolvlm_tower_load(struct tower *t, const struct tower_source *src);
