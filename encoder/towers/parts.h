/* parts.h: what the families' loaders share. Names are read under the weights' current scope. */
#pragma once

#include "encoder/towers/tower.h"

/* A family's values for what its files leave out, as in its transformers classes. */
struct pixel_defaults {
    float mean[3], std[3];
};

extern const struct pixel_defaults PIXELS_CLIP, PIXELS_HALF;

/* Takes the shape that the family has put in `t` (width, heads.q and patchify.size), and reads how
 * pixels are normalised. False if the settings hold an error, whoever found it. */
bool tower_configure(struct tower *t, const struct tower_source *src, const struct fields *vision,
                     const struct pixel_defaults *pixels);

/* Reads <name>.weight and <name>.bias. */
struct affine affine_load(struct weights *w, const char *name, uint32_t rows, uint32_t cols);
/* Reads all of a layer's MLP but its norm. Zeros pad the middle until its rows start on cache
 * lines, which SigLIP's 4,304 do not. */
void tower_mlp_load(struct tower_mlp *mlp, struct weights *w, const char *expand,
                    const char *contract, uint32_t width, uint32_t middle);
/* A LayerNorm with its bias. */
struct norm layer_norm_load(struct weights *w, const char *name, uint32_t n, float eps);

struct siglip_defaults {
    uint32_t width, heads, patch;
    const struct pixel_defaults *pixels;
};

/* Loads a SigLIP tower from under `prefix`, which stays the scope: all of `t` but its merges. It
 * takes squares of its own image size. False as tower_configure is. */
bool siglip_load(struct tower *t, const struct tower_source *src, const char *prefix,
                 const struct siglip_defaults *defaults);
/* Reads layer_norm1 and self_attn. */
struct tower_attention siglip_attention_load(struct weights *w, uint32_t width, float eps);
/* Reads config.json's `key` as the side of the squares that the projector joins. */
void siglip_read_fold(struct tower *t, const struct tower_source *src, const char *key);
