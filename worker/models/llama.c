/* Llama, alone and as SmolVLM's language model:
 *     x += attention(rms(x));  x += mlp(rms(x)) */
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"
#include "worker/models/layers.h"
#include "worker/models/mlp.h"

struct layer {
    struct norm attention_norm, mlp_norm;
    struct self_attention attention;
    struct mlp mlp;
};

struct llama {
    struct model base;
    struct mlp_buffers buffers;
    struct layer layers[];
};

static void run_layers(const struct model *m, const struct batch *b) {
    const struct llama *llama = (const struct llama *)m;
    for (uint32_t i = 0; i < m->n_layers; i++) {
        const struct layer *l = &llama->layers[i];
        self_attention_run(m, b, i, &l->attention_norm, &l->attention);
        mlp_run(m, b, &l->mlp_norm, &l->mlp, &llama->buffers, 1);
    }
}

static struct model *load(const struct model_source *src, const struct fields *text,
                          const char *prefix) {
    uint32_t width = setting_width(text, "intermediate_size", SETTING_MAX_WIDTH, 11008);
    const struct decoder_traits traits = {.vocab = 32000,
                                          .hidden = 4096,
                                          .n_layers = 32,
                                          .heads = 32,
                                          .max_positions = 2048,
                                          .rope = {ROPE_HALVES, 1, false},
                                          .narrowest_mlp = width};
    float eps = (float)fields_number(text, "rms_norm_eps", 0, 1, 1e-6);
    bool tied = fields_bool(&src->config, "tie_word_embeddings", false);
    setting_only(text, "model_type", "llama");
    setting_off(text, "mlp_bias");
    struct model base = {.run_layers = run_layers};
    if (!decoder_configure(&base, src, text, &traits))
        return NULL;

    struct llama *llama = xcalloc(1, sizeof *llama + base.n_layers * sizeof(struct layer));
    struct model *m = &llama->base;
    struct weights *w = src->weights;
    *m = base;
    llama->buffers = mlp_buffers_new(m, width);
    for (uint32_t i = 0; i < m->n_layers; i++) {
        struct layer *l = &llama->layers[i];
        weights_scope(w, "%slayers.%u.", prefix, i);
        l->attention_norm = weights_norm(w, "input_layernorm", m->hidden, NORM_RMS, eps, false);
        l->attention = self_attention_load(m, w, m->rope);
        l->mlp_norm = weights_norm(w, "post_attention_layernorm", m->hidden, NORM_RMS, eps, false);
        l->mlp = mlp_load(m, w, "mlp", width);
        weights_skip(w, "self_attn.rotary_emb.inv_freq"); /* old checkpoints saved this buffer */
    }
    weights_scope(w, "%s", prefix);
    m->final_norm = weights_norm(w, "norm", m->hidden, NORM_RMS, eps, false);
    decoder_load_vocabulary(m, src, tied, false);
    return m;
}

struct model *llama_load(const struct model_source *src) {
    return load(src, &src->config, "model.");
}

struct model *smolvlm_load(const struct model_source *src) {
    weights_skip(src->weights, "model.vision_model.");
    weights_skip(src->weights, "model.connector.");
    fields_require(&src->config, "text_config");
    struct fields text = fields_child(&src->config, "text_config");
    return load(src, &text, "model.text_model.");
}
