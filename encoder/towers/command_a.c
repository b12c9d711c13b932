/* Command A+'s tower: SigLIP, a pixel shuffle, and a SwiGLU projector. */
#include "encoder/towers/parts.h"
#include "lib/checkpoint/settings.h"

void command_a_tower_load(struct tower *t, const struct tower_source *src) {
    struct fields text = fields_child(&src->config, "text_config");
    struct fields vision = fields_child(&src->config, "vision_config");
    setting_only(&vision, "model_type", "siglip_vision_model");
    uint32_t hidden = setting_width(&text, "hidden_size", NORM_MAX_COLS, 8192);
    uint32_t width =
        setting_width(&src->config, "alignment_intermediate_size", SETTING_MAX_WIDTH, 36864);
    if (width % 16)
        fields_fail(&src->config, "alignment_intermediate_size", "must be a multiple of 16");

    struct weights *w = src->weights;
    weights_skip(w, "model.language_model.");
    weights_skip(w, "lm_head.");
    /* Published checkpoints have the longer spelling; transformers 5 saves new ones without it. */
    bool nested = weights_has(w, "model.vision_tower.vision_model.post_layernorm.weight") ||
                  weights_has(w, "model.vision_tower.vision_model.post_layernorm.bias");
    if (!siglip_load(t, src, nested ? "model.vision_tower.vision_model." : "model.vision_tower.",
                     &(struct siglip_defaults){768, 12, 16, &PIXELS_CLIP}))
        return;
    siglip_read_fold(t, src, "downsample_factor");

    weights_scope(w, "model.multi_modal_projector.");
    t->projector.expand = affine_load(w, "linear_1", width, t->width * t->fold * t->fold);
    t->projector.act = ACT_SWIGLU_GATE_LAST;
    t->projector.contract = affine_load(w, "linear_2", hidden, width / 2);
}
