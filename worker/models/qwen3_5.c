/* Qwen3.5's language model, dense or with experts, which MiniCPM-V uses too:
 *     x += mixer(rms(x));  x += mlp(rms(x))
 * Three mixers in four are Gated DeltaNet. The fourth is attention with normalised queries and
 * keys, a quarter of each head rotated by three position planes, and a gate on its output. */
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"
#include "worker/models/deltanet.h"
#include "worker/models/layers.h"
#include "worker/models/mlp.h"

struct layer {
    bool attends;
    uint32_t index; /* among the layers of its kind */
    struct norm mixer_norm, mlp_norm;
    struct self_attention attention;
    struct linear_attention deltanet;
    struct mlp mlp;
    struct expert_block experts;
};

struct qwen3_5 {
    struct model base;
    struct linear_attention_buffers deltanet_buffers;
    struct mlp_buffers mlp_buffers;
    struct expert_buffers expert_buffers;
    struct layer layers[];
};

static void run_layers(const struct model *m, const struct batch *b) {
    const struct qwen3_5 *q = (const struct qwen3_5 *)m;
    for (const struct layer *l = q->layers; l < q->layers + m->n_layers; l++) {
        if (l->attends)
            self_attention_run(m, b, l->index, &l->mixer_norm, &l->attention);
        else
            linear_attention_run(m, b, l->index, &l->mixer_norm, &l->deltanet,
                                 &q->deltanet_buffers);
        if (m->expert_blocks) {
            norm_run(m, b, &l->mlp_norm);
            experts_run(m, b, &l->experts, &q->expert_buffers, 1);
        } else {
            mlp_run(m, b, &l->mlp_norm, &l->mlp, &q->mlp_buffers, 1);
        }
    }
}

static void read_layer_kinds(struct qwen3_5 *q, const struct fields *text) {
    struct model *m = &q->base;
    uint32_t period = setting_count(text, "full_attention_interval", MODEL_MAX_LAYERS, 4);
    m->n_caches = 0;
    for (uint32_t i = 0; i < m->n_layers; i++) {
        struct layer *l = &q->layers[i];
        l->attends =
            setting_entry(text, "layer_types", i,
                          (const char *const[]){"linear_attention", "full_attention", NULL},
                          (i + 1) % period == 0);
        l->index = l->attends ? m->n_caches++ : m->n_recurrent++;
    }
    if (!m->n_caches)
        fields_fail(text, "layer_types", "must have at least one full_attention layer");
}

/* The shared expert runs as one more routed one, so it must be as wide. */
static struct experts read_experts(const struct fields *text) {
    struct experts e = {.routing = ROUTE_SOFTMAX, .shared = true};
    e.count = setting_count(text, "num_experts", MAX_EXPERTS, 256);
    e.active = setting_count(text, "num_experts_per_tok", MIN(e.count, MAX_ACTIVE_EXPERTS),
                             MIN(e.count, 8));
    e.width = setting_width(text, "moe_intermediate_size", SETTING_MAX_WIDTH, 512);
    if (setting_count(text, "shared_expert_intermediate_size", SETTING_MAX_WIDTH, 512) != e.width)
        fields_fail(text, "shared_expert_intermediate_size",
                    "is supported only when equal to moe_intermediate_size");
    return e;
}

static void load_layer(struct qwen3_5 *q, struct layer *l, struct weights *w, uint32_t width,
                       float eps) {
    const struct model *m = &q->base;
    l->mixer_norm = weights_centred_norm(w, "input_layernorm", m->hidden, eps);
    if (l->attends) {
        l->attention = self_attention_load(m, w, m->rope);
        l->attention.q_norm = weights_centred_norm(w, "self_attn.q_norm", m->heads.dim, eps);
        l->attention.k_norm = weights_centred_norm(w, "self_attn.k_norm", m->heads.dim, eps);
    } else {
        l->deltanet = linear_attention_load(m, w, eps);
    }
    l->mlp_norm = weights_centred_norm(w, "post_attention_layernorm", m->hidden, eps);
    if (m->expert_blocks)
        experts_load(m, w, &l->experts, &q->expert_buffers);
    else
        l->mlp = mlp_load(m, w, "mlp", width);
}

static struct model *load(const struct model_source *src, const struct fields *text, bool sparse,
                          bool padded) {
    struct experts experts = sparse ? read_experts(text) : (struct experts){0};
    uint32_t width =
        sparse ? 0 : setting_width(text, "intermediate_size", SETTING_MAX_WIDTH, 12288);
    const struct decoder_traits traits = {.vocab = 248320,
                                          .hidden = sparse ? 2048 : 4096,
                                          .n_layers = sparse ? 40 : 32,
                                          .heads = 16,
                                          .kv_heads = sparse ? 2 : 4,
                                          .head_dim = 256,
                                          .max_positions = 32768,
                                          .rope = {ROPE_HALVES, 0.25, true},
                                          .gated = true,
                                          .narrowest_mlp = sparse ? experts.width : width};
    float eps = (float)fields_number(text, "rms_norm_eps", 0, 1, 1e-6);
    bool tied = fields_bool(&src->config, "tie_word_embeddings", false);
    struct model base = {.run_layers = run_layers};
    linear_attention_configure(&base, text);
    if (!decoder_configure(&base, src, text, &traits))
        return NULL;

    struct qwen3_5 *q = xcalloc(1, sizeof *q + base.n_layers * sizeof(struct layer));
    struct model *m = &q->base;
    *m = base;
    m->expert_blocks = sparse ? m->n_layers : 0;
    read_layer_kinds(q, text);
    if (text->err->code != ST_OK)
        return m;

    struct weights *w = src->weights;
    /* A language model saved on its own may or may not keep the prefix that it had. */
    bool plain = weights_has(w, "model.embed_tokens.weight") || weights_has(w, "model.norm.weight");
    const char *prefix = plain ? "model." : "model.language_model.";
    static const char *const skipped[] = {"model.visual.", "model.vision_tower.", "model.merger.",
                                          "mtp."}; /* the head for speculative decoding */
    for (size_t i = 0; i < COUNT_OF(skipped); i++)
        weights_skip(w, skipped[i]);
    for (uint32_t i = 0; i < m->n_layers; i++) {
        weights_scope(w, "%slayers.%u.", prefix, i);
        q->layers[i].experts.routed = experts;
        load_layer(q, &q->layers[i], w, width, eps);
    }
    weights_scope(w, "%s", prefix);
    m->final_norm = weights_centred_norm(w, "norm", m->hidden, eps);
    decoder_load_vocabulary(m, src, tied, padded);

    q->deltanet_buffers = linear_attention_buffers_new(m);
    if (sparse)
        expert_buffers_reserve(m, &q->expert_buffers);
    else
        q->mlp_buffers = mlp_buffers_new(m, width);
    return m;
}

static struct model *load_either(const struct model_source *src, bool padded) {
    struct fields text = fields_get(&src->config, "text_config")
                             ? fields_child(&src->config, "text_config")
                             : src->config;
    /* MiniCPM-V says only in its text_config which of the two it has. */
    static const char *const types[] = {"qwen3_5_text", "qwen3_5", "qwen3_5_moe_text",
                                        "qwen3_5_moe", NULL};
    const struct fields *typed = fields_get(&text, "model_type") ? &text : &src->config;
    return load(src, &text, setting_choice(typed, "model_type", types) >= 2, padded);
}

struct model *qwen3_5_load(const struct model_source *src) {
    return load_either(src, false);
}

struct model *minicpm_v_load(const struct model_source *src) {
    return load_either(src, true);
}
