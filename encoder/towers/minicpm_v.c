/* MiniCPM-V's tower: SigLIP on crops of any shape, joining 2x2 squares once between its layers
 * (unless the mode is 4x) and once at the end. */
#include "encoder/towers/parts.h"
#include "lib/checkpoint/settings.h"

enum { FOLD = 2, JOINED = FOLD * FOLD, LARGEST_CROP_PATCHES = 16384 };

static void require_square(const struct fields *f, const char *key) {
    const json_t *size = fields_array(f, key);
    if (size && (json_number_value(json_array_get(size, 0)) != FOLD ||
                 json_number_value(json_array_get(size, 1)) != FOLD))
        fields_fail(f, key, "is supported only as [2, 2]");
}

static struct tower_mlp merge_load(struct weights *w, uint32_t in, uint32_t middle, uint32_t out,
                                   enum activation act, float eps) {
    struct tower_mlp mlp = {.norm = layer_norm_load(w, "pre_norm", in, eps), .act = act};
    mlp.expand = affine_load(w, "linear_1", middle, in);
    mlp.contract = affine_load(w, "linear_2", out, middle);
    return mlp;
}

void minicpm_v_tower_load(struct tower *t, const struct tower_source *src) {
    struct fields text = fields_child(&src->config, "text_config");
    struct fields vision = fields_child(&src->config, "vision_config");
    uint32_t hidden = setting_width(&text, "hidden_size", NORM_MAX_COLS, 4096);
    bool merges_early =
        !setting_choice(&src->config, "downsample_mode", (const char *const[]){"16x", "4x", NULL});
    setting_width(&vision, "hidden_size", NORM_MAX_COLS / JOINED, 8);
    require_square(&vision, "window_kernel_size");
    require_square(&src->config, "merge_kernel_size");
    fields_int(&src->config, "merger_times", 1, 1, 1);
    setting_off(&src->config, "drop_vision_last_layer");

    struct weights *w = src->weights;
    weights_skip(w, "model.language_model.");
    weights_skip(w, "lm_head.");
    weights_skip(w, "mtp.");
    if (!siglip_load(t, src, "model.vision_tower.",
                     &(struct siglip_defaults){768, 12, 16, &PIXELS_HALF}))
        return;
    t->tile_size = 0;
    t->tile_patches = LARGEST_CROP_PATCHES;
    t->fold = FOLD;

    uint32_t joined = JOINED * t->width;
    weights_scope(w, "model.vision_tower.vit_merger.");
    if (merges_early) {
        t->early_fold = FOLD;
        t->early_after = (uint32_t)fields_int(&src->config, "insert_layer_id", 0, INT32_MAX, 6);
        if (t->early_after >= t->n_layers)
            fields_fail(&src->config, "insert_layer_id", "is past the tower's %u layers",
                        t->n_layers);
        t->early.attention = siglip_attention_load(w, t->width, t->final_norm.eps);
        t->early.mlp = merge_load(w, joined, JOINED * t->mlp_width, t->width, ACT_GELU_TANH,
                                  t->final_norm.eps);
    } else {
        weights_skip(w, "");
    }
    weights_scope(w, "model.merger.mlp.0.");
    t->projector = merge_load(w, joined, joined, hidden, ACT_GELU, 1e-6F);
}
