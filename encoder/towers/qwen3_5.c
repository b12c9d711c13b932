/* Qwen3.5's tower: a tile is a whole picture of any size. Its position table is stretched over
 * the picture, and attention also rotates by each patch's row and column. */
#include <math.h>

#include "encoder/towers/parts.h"
#include "lib/checkpoint/settings.h"

enum { LARGEST_PICTURE_PATCHES = 65536, MAX_PAIRS = 128 };

#define EPS 1e-6F

/* The first half of the pairs follows the row, and the second the column. */
static void make_rope(struct tower *t, const struct fields *vision) {
    struct fields rope = fields_child(vision, "rope_parameters");
    setting_choice(&rope, "rope_type", (const char *const[]){"axial", "default", NULL});
    float theta = (float)fields_number(&rope, "rope_theta", 1, 1e12, 10000);
    uint32_t pairs = MIN(t->heads.dim / 2, MAX_PAIRS), each = MAX(pairs / 2, 1);
    struct rotation rotations[MAX_PAIRS];
    for (uint32_t i = 0; i < pairs; i++)
        rotations[i] = (struct rotation){1 / powf(theta, (float)(i % each) / (float)each),
                                         i < each ? PLANE_HEIGHT : PLANE_WIDTH};
    t->rope = (struct rope){ROPE_HALVES, pairs,
                            device_constant(t->dev, rotations, pairs * sizeof *rotations)};
}

static bool configure(struct tower *t, const struct tower_source *src,
                      const struct fields *vision) {
    uint32_t entries = setting_count(vision, "num_position_embeddings", 1 << 20, 2304);
    t->width = setting_width(vision, "hidden_size", NORM_MAX_COLS, 1152);
    t->heads.q = setting_count(vision, "num_heads", t->width, 16);
    t->n_layers = setting_count(vision, "depth", TOWER_MAX_LAYERS, 27);
    t->fold = setting_count(vision, "spatial_merge_size", 8, 2);
    t->tile_patches = LARGEST_PICTURE_PATCHES;
    t->lookup = LOOKUP_STRETCHED;
    t->patchify.size = setting_count(vision, "patch_size", UINT16_MAX, 16);
    t->patchify.frames = setting_count(vision, "temporal_patch_size", 8, 2);
    t->patchify.side = (uint32_t)sqrt(entries);
    if (t->patchify.side * t->patchify.side != entries)
        fields_fail(vision, "num_position_embeddings", "must be a square number");
    if (json_array_size(fields_array(vision, "deepstack_visual_indexes")))
        fields_fail(vision, "deepstack_visual_indexes", "is not empty, which is not supported");
    fields_int(vision, "in_channels", 3, 3, 3);
    return tower_configure(t, src, vision, &PIXELS_CLIP);
}

void qwen3_5_tower_load(struct tower *t, const struct tower_source *src) {
    struct fields vision = fields_child(&src->config, "vision_config");
    uint32_t mlp = t->mlp_width =
        setting_width(&vision, "intermediate_size", SETTING_MAX_WIDTH, 4304);
    uint32_t hidden = setting_width(&vision, "out_hidden_size", NORM_MAX_COLS, 3584);
    struct fields text = fields_child(&src->config, "text_config");
    if (hidden != setting_width(&text, "hidden_size", NORM_MAX_COLS, hidden))
        fields_fail(&vision, "out_hidden_size", "must equal text_config.hidden_size");
    if (!configure(t, src, &vision))
        return;
    make_rope(t, &vision);

    struct weights *w = src->weights;
    uint32_t width = t->width, joined = width * t->fold * t->fold;
    weights_skip(w, "model.language_model.");
    weights_skip(w, "lm_head.");
    weights_skip(w, "mtp.");
    for (uint32_t i = 0; i < t->n_layers; i++) {
        struct tower_layer *l = &t->layers[i];
        weights_scope(w, "model.visual.blocks.%u.", i);
        l->attention.norm = layer_norm_load(w, "norm1", width, EPS);
        l->attention.qkv = affine_load(w, "attn.qkv", 3 * width, width);
        l->attention.out = affine_load(w, "attn.proj", width, width);
        l->mlp.norm = layer_norm_load(w, "norm2", width, EPS);
        tower_mlp_load(&l->mlp, w, "mlp.linear_fc1", "mlp.linear_fc2", width, mlp);
    }
    struct patchify_op *p = &t->patchify;
    weights_scope(w, "model.visual.");
    t->patch_embedding.weight = weights_convolution(
        w, "patch_embed.proj.weight", (struct shape){5, {width, 3, p->frames, p->size, p->size}});
    t->patch_embedding.bias = weights_bias_room(w, width);
    weights_fill_bias(w, "patch_embed.proj.bias", t->patch_embedding.bias);
    p->table = weights_matrix(w, "pos_embed.weight", p->side * p->side, width);
    t->final_norm = layer_norm_load(w, "merger.norm", width, EPS);
    t->projector.expand = affine_load(w, "merger.linear_fc1", joined, joined);
    t->projector.act = ACT_GELU;
    t->projector.contract = affine_load(w, "merger.linear_fc2", hidden, joined);
}
