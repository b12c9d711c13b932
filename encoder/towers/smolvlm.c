/* SmolVLM's tower: SigLIP, a pixel shuffle, and one projection. */
#include "encoder/towers/parts.h"
#include "lib/checkpoint/settings.h"

void smolvlm_tower_load(struct tower *t, const struct tower_source *src) {
    struct fields text = fields_child(&src->config, "text_config");
    uint32_t hidden = setting_width(&text, "hidden_size", NORM_MAX_COLS, 4096);

    struct weights *w = src->weights;
    weights_skip(w, "model.text_model.");
    weights_skip(w, "lm_head.");
    if (!siglip_load(t, src, "model.vision_model.",
                     &(struct siglip_defaults){1152, 16, 32, &PIXELS_HALF}))
        return;
    siglip_read_fold(t, src, "scale_factor");

    weights_scope(w, "model.connector.");
    t->projector.contract.weight =
        weights_matrix(w, "modality_projection.proj.weight", hidden, t->width * t->fold * t->fold);
}
