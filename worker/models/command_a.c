/* Command A+'s language model (cohere2_moe). One norm feeds both branches of a layer:
 *     h = norm(x);  x += attention(h) + share * (routed experts(h) + shared experts(h))
 * Sliding-window layers rotate their queries and keys; global layers have no positions at all. */
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"
#include "worker/models/layers.h"
#include "worker/models/mlp.h"

struct layer {
    struct norm norm;
    struct self_attention attention;
    struct expert_block experts;
    struct mlp shared;
};

struct command_a {
    struct model base;
    uint32_t shared_width; /* 0: no shared experts */
    float share;
    struct mlp_buffers buffers;
    struct expert_buffers expert_buffers;
    struct layer layers[];
};

static void run_layers(const struct model *m, const struct batch *b) {
    const struct command_a *c = (const struct command_a *)m;
    for (uint32_t i = 0; i < m->n_layers; i++) {
        const struct layer *l = &c->layers[i];
        self_attention_run(m, b, i, &l->norm, &l->attention);
        experts_run(m, b, &l->experts, &c->expert_buffers, c->share);
        if (c->shared_width)
            mlp_run(m, b, NULL, &l->shared, &c->buffers, c->share);
    }
}

static struct experts read_experts(const struct fields *text) {
    struct experts e = {0};
    e.count = setting_count(text, "num_experts", MAX_EXPERTS, 8);
    e.active = setting_count(text, "num_experts_per_tok", MIN(e.count, MAX_ACTIVE_EXPERTS),
                             MIN(e.count, 2));
    e.width = setting_width(text, "intermediate_size", SETTING_MAX_WIDTH, 22528);
    if (setting_choice(text, "expert_selection_fn",
                       (const char *const[]){"softmax", "sigmoid", NULL}))
        e.routing =
            fields_bool(text, "norm_topk_prob", true) ? ROUTE_SIGMOID_NORMALISED : ROUTE_SIGMOID;
    return e;
}

static void read_layer_kinds(struct model *m, const struct fields *text) {
    uint32_t period = setting_count(text, "sliding_window_pattern", MODEL_MAX_LAYERS, 4);
    uint32_t window = setting_count(text, "sliding_window", 1 << 24, 4096);
    if (fields_int(text, "first_k_dense_replace", 0, MODEL_MAX_LAYERS, 0))
        fields_fail(text, "first_k_dense_replace",
                    "asks for dense layers, which are not supported");
    for (uint32_t i = 0; i < m->n_layers; i++) {
        bool sliding =
            setting_entry(text, "layer_types", i,
                          (const char *const[]){"full_attention", "sliding_attention", NULL},
                          (i + 1) % period != 0);
        setting_entry(text, "mlp_layer_types", i, (const char *const[]){"sparse", NULL}, 0);
        if (sliding && json_is_null(json_object_get(text->object, "sliding_window")))
            fields_fail(text, "sliding_window", "is null, but layer %u slides", i);
        m->window[i] = sliding ? window : 0;
    }
}

struct model *command_a_load(const struct model_source *src) {
    struct fields text = fields_child(&src->config, "text_config");
    fields_require(&text, "model_type"); /* left out, it means the dense cohere2 */
    setting_only(&text, "model_type", "cohere2_moe");
    struct experts routed = read_experts(&text);
    uint32_t shared = (uint32_t)fields_int(&text, "num_shared_experts", 0, 64, 0);
    bool summed = setting_choice(&text, "shared_expert_combination_strategy",
                                 (const char *const[]){"average", "sum", NULL});
    enum norm_kind kind = fields_get(&text, "rms_norm_eps") ? NORM_RMS : NORM_LAYER;
    float eps = (float)fields_number(&text, kind == NORM_RMS ? "rms_norm_eps" : "layer_norm_eps", 0,
                                     1, 1e-5);
    bool tied = fields_bool(&src->config, "tie_word_embeddings", true);
    const struct decoder_traits traits = {.vocab = 256000,
                                          .hidden = 8192,
                                          .n_layers = 40,
                                          .heads = 64,
                                          .max_positions = 8192,
                                          .head_dim = 128,
                                          .rope = {ROPE_PAIRS, 1, false},
                                          .narrowest_mlp = routed.width};
    struct model base = {.run_layers = run_layers};
    if (!decoder_configure(&base, src, &text, &traits))
        return NULL;
    read_layer_kinds(&base, &text);
    if (text.err->code != ST_OK)
        return NULL;

    struct command_a *c = xcalloc(1, sizeof *c + base.n_layers * sizeof(struct layer));
    struct model *m = &c->base;
    struct weights *w = src->weights;
    *m = base;
    m->expert_blocks = m->n_layers;
    c->shared_width = shared * routed.width;
    c->share = shared && !summed ? 0.5F : 1;
    c->buffers = mlp_buffers_new(m, c->shared_width);
    weights_skip(w, "model.vision_tower.");
    weights_skip(w, "model.multi_modal_projector.");
    for (uint32_t i = 0; i < m->n_layers; i++) {
        struct layer *l = &c->layers[i];
        weights_scope(w, "model.language_model.layers.%u.", i);
        l->norm = weights_norm(w, "input_layernorm", m->hidden, kind, eps, false);
        l->attention = self_attention_load(m, w, m->window[i] ? m->rope : (struct rope){0});
        l->experts.routed = routed;
        experts_load(m, w, &l->experts, &c->expert_buffers);
        if (shared)
            l->shared = mlp_load(m, w, "mlp.shared_experts", c->shared_width);
    }
    expert_buffers_reserve(m, &c->expert_buffers);
    weights_scope(w, "model.language_model.");
    m->final_norm = weights_norm(w, "norm", m->hidden, kind, eps, false);
    if (fields_number(&text, "logit_scale", -1e9, 1e9, 1) != 1)
        log_warning(
            "text_config.logit_scale is not applied, as transformers' vision model does not");
    decoder_load_vocabulary(m, src, tied, false);
    return m;
}
