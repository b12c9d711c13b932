/* SmolVLM's tower: SigLIP, a pixel shuffle, and one projection. */
#include "encoder/towers/siglip.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"

struct smolvlm_tower {
    struct tower base;
    struct siglip siglip;
    struct tensor projection;
};

static void run(const struct tower *t, const uint8_t *pixels, uint32_t n) {
    const struct smolvlm_tower *s = (const struct smolvlm_tower *)t;
    struct tensor folded = siglip_run(&s->siglip, t, pixels, n);
    t->dev->op->linear(t->dev, &(struct linear_op){.y = tensor_rows(t->rows, 0, folded.rows),
                                                   .x = folded,
                                                   .w = s->projection});
}

struct tower *smolvlm_tower_load(const struct tower_source *src) {
    static const struct siglip_defaults defaults = {.width = 1152,
                                                    .heads = 16,
                                                    .patch = 32,
                                                    .mean = {0.5F, 0.5F, 0.5F},
                                                    .std = {0.5F, 0.5F, 0.5F}};
    struct fields text = fields_child(&src->config, "text_config");
    uint32_t hidden = setting_width(&text, "hidden_size", NORM_MAX_COLS, 4096);
    uint32_t fold = setting_count(&src->config, "scale_factor", 16, 2);

    struct smolvlm_tower *s = xcalloc(1, sizeof *s);
    struct tower *t = &s->base;
    struct weights *w = src->weights;
    weights_skip(w, "model.text_model.");
    weights_skip(w, "lm_head.");
    if (!siglip_load(&s->siglip, t, src, "model.vision_model.", &defaults, fold))
        return t;

    weights_scope(w, "model.connector.");
    s->projection =
        weights_matrix(w, "modality_projection.proj.weight", hidden, s->siglip.row_width);
    t->rows = device_tensor(t->dev, t->dev->act, t->max_tiles * t->tile_rows, hidden);
    t->run = run;
    return t;
}
