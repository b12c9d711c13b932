/* Command A+'s tower: SigLIP, a pixel shuffle, and a SwiGLU projector. */
#include "encoder/towers/siglip.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"

struct command_a_tower {
    struct tower base;
    struct siglip siglip;
    struct affine expand, contract;
    struct tensor hidden;
    void *scratch;
};

static void run(const struct tower *t, const uint8_t *pixels, uint32_t n) {
    const struct command_a_tower *c = (const struct command_a_tower *)t;
    struct device *d = t->dev;
    struct tensor folded = siglip_run(&c->siglip, t, pixels, n);
    d->op->linear(d, &(struct linear_op){.y = tensor_rows(c->hidden, 0, folded.rows),
                                         .x = folded,
                                         .w = c->expand.weight,
                                         .bias = c->expand.bias,
                                         .act = ACT_SWIGLU_GATE_LAST,
                                         .scratch = c->scratch});
    d->op->linear(d, &(struct linear_op){.y = tensor_rows(t->rows, 0, folded.rows),
                                         .x = c->hidden,
                                         .w = c->contract.weight,
                                         .bias = c->contract.bias});
}

struct tower *command_a_tower_load(const struct tower_source *src) {
    static const struct siglip_defaults defaults = {.width = 768,
                                                    .heads = 12,
                                                    .patch = 16,
                                                    .mean = {0.48145466F, 0.4578275F, 0.40821073F},
                                                    .std = {0.26862954F, 0.26130258F, 0.27577711F}};
    struct fields text = fields_child(&src->config, "text_config");
    struct fields vision = fields_child(&src->config, "vision_config");
    setting_only(&vision, "model_type", "siglip_vision_model");
    uint32_t hidden = setting_width(&text, "hidden_size", NORM_MAX_COLS, 8192);
    uint32_t fold = setting_count(&src->config, "downsample_factor", 16, 2);
    uint32_t width =
        setting_width(&src->config, "alignment_intermediate_size", SETTING_MAX_WIDTH, 36864);
    if (width % 16)
        fields_fail(&src->config, "alignment_intermediate_size", "must be a multiple of 16");

    struct command_a_tower *c = xcalloc(1, sizeof *c);
    struct tower *t = &c->base;
    struct weights *w = src->weights;
    weights_skip(w, "model.language_model.");
    weights_skip(w, "lm_head.");
    /* Published checkpoints have the longer spelling; transformers 5 saves new ones without it. */
    bool nested = weights_has(w, "model.vision_tower.vision_model.post_layernorm.weight") ||
                  weights_has(w, "model.vision_tower.vision_model.post_layernorm.bias");
    if (!siglip_load(&c->siglip, t, src,
                     nested ? "model.vision_tower.vision_model." : "model.vision_tower.", &defaults,
                     fold))
        return t;

    weights_scope(w, "model.multi_modal_projector.");
    c->expand = affine_load(w, "linear_1", width, c->siglip.row_width);
    c->contract = affine_load(w, "linear_2", hidden, width / 2);
    uint32_t rows = t->max_tiles * t->tile_rows;
    c->hidden = device_tensor(t->dev, t->dev->act, rows, width / 2);
    c->scratch = device_alloc(t->dev, 2 * tensor_bytes(c->hidden));
    t->rows = device_tensor(t->dev, t->dev->act, rows, hidden);
    t->run = run;
    return t;
}
