#include "encoder/towers/parts.h"

#include <stdio.h>

#include "lib/checkpoint/settings.h"

enum { MAX_TILE_SIZE = 2048, MAX_PATCH = 64, MLP_GRAIN = 64 };

const struct pixel_defaults PIXELS_CLIP = {{0.48145466F, 0.4578275F, 0.40821073F},
                                           {0.26862954F, 0.26130258F, 0.27577711F}};
const struct pixel_defaults PIXELS_HALF = {{0.5F, 0.5F, 0.5F}, {0.5F, 0.5F, 0.5F}};

/* One number for all channels, or one each. */
static float channel_setting(const struct fields *image, const char *key, size_t channel,
                             float fallback) {
    const json_t *value = fields_get(image, key);
    if (!value)
        return fallback;
    value = json_array_size(value) == 3 ? json_array_get(value, channel) : value;
    if (!json_is_number(value))
        fields_fail(image, key, "must be one number or three");
    return (float)json_number_value(value);
}

static void read_normalisation(struct patchify_op *op, const struct fields *image,
                               const struct pixel_defaults *defaults) {
    bool normalise = fields_bool(image, "do_normalize", true);
    double rescale = fields_number(image, "rescale_factor", 1e-9, 1e9, 1.0 / 255);
    float full = fields_bool(image, "do_rescale", true) ? (float)(1 / rescale) : 1;
    for (size_t c = 0; c < 3; c++) {
        op->mean[c] =
            normalise ? full * channel_setting(image, "image_mean", c, defaults->mean[c]) : 0;
        op->std[c] =
            normalise ? full * channel_setting(image, "image_std", c, defaults->std[c]) : full;
        if (op->std[c] == 0)
            fields_fail(image, "image_std", "must not be 0");
    }
}

bool tower_configure(struct tower *t, const struct tower_source *src, const struct fields *vision,
                     const struct pixel_defaults *pixels) {
    t->heads.kv = t->heads.q;
    t->heads.dim = t->width / t->heads.q;
    if (t->width % t->heads.q)
        fields_fail(vision, "hidden_size", "must be a multiple of the number of heads");
    fields_int(vision, "patch_size", 1, MAX_PATCH, 1);
    setting_only(vision, "hidden_act", "gelu_pytorch_tanh");
    read_normalisation(&t->patchify, &src->image, pixels);
    return vision->err->code == ST_OK &&
           device_check_head_dim(t->dev, t->heads.dim, vision->err) == ST_OK;
}

static void fill_affine(struct weights *w, const char *name, struct affine a) {
    char part[96];
    snprintf(part, sizeof part, "%s.weight", name);
    weights_fill_matrix(w, part, a.weight);
    snprintf(part, sizeof part, "%s.bias", name);
    weights_fill_bias(w, part, a.bias);
}

static struct affine affine_room(struct weights *w, const char *like, uint32_t rows,
                                 uint32_t cols) {
    char part[96];
    snprintf(part, sizeof part, "%s.weight", like);
    struct tensor weight = weights_room(w, part, rows, cols);
    return (struct affine){weight, weights_bias_room(w, rows)};
}

struct affine affine_load(struct weights *w, const char *name, uint32_t rows, uint32_t cols) {
    struct affine a = affine_room(w, name, rows, cols);
    fill_affine(w, name, a);
    return a;
}

void tower_mlp_load(struct tower_mlp *mlp, struct weights *w, const char *expand,
                    const char *contract, uint32_t width, uint32_t middle) {
    uint32_t padded = ROUND_UP(middle, MLP_GRAIN);
    mlp->act = ACT_GELU_TANH;
    mlp->expand = affine_room(w, expand, padded, width);
    fill_affine(w, expand,
                (struct affine){tensor_rows(mlp->expand.weight, 0, middle),
                                tensor_cols(mlp->expand.bias, 0, middle)});
    mlp->contract = affine_room(w, contract, width, padded);
    fill_affine(w, contract,
                (struct affine){tensor_cols(mlp->contract.weight, 0, middle), mlp->contract.bias});
}

struct norm layer_norm_load(struct weights *w, const char *name, uint32_t n, float eps) {
    return weights_norm(w, name, n, NORM_LAYER, eps, true);
}

struct tower_attention siglip_attention_load(struct weights *w, uint32_t width, float eps) {
    static const char *const parts[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    struct tower_attention a = {.norm = layer_norm_load(w, "layer_norm1", width, eps)};
    a.qkv = affine_room(w, parts[0], 3 * width, width);
    for (uint32_t i = 0; i < 3; i++)
        fill_affine(w, parts[i],
                    (struct affine){tensor_rows(a.qkv.weight, i * width, width),
                                    tensor_cols(a.qkv.bias, i * width, width)});
    a.out = affine_load(w, "self_attn.out_proj", width, width);
    return a;
}

bool siglip_load(struct tower *t, const struct tower_source *src, const char *prefix,
                 const struct siglip_defaults *defaults) {
    struct fields vision = fields_child(&src->config, "vision_config");
    uint32_t width = t->width =
        setting_width(&vision, "hidden_size", NORM_MAX_COLS, defaults->width);
    uint32_t mlp = t->mlp_width =
        setting_width(&vision, "intermediate_size", SETTING_MAX_WIDTH, 3072);
    uint32_t patch = setting_count(&vision, "patch_size", MAX_PATCH, defaults->patch);
    float eps = (float)fields_number(&vision, "layer_norm_eps", 0, 1, 1e-6);
    t->heads.q = setting_count(&vision, "num_attention_heads", width, defaults->heads);
    t->n_layers = setting_count(&vision, "num_hidden_layers", TOWER_MAX_LAYERS, 12);
    t->tile_size = (uint32_t)fields_int(&vision, "image_size", patch, MAX_TILE_SIZE, 224);
    t->patchify = (struct patchify_op){.size = patch, .frames = 1, .side = t->tile_size / patch};
    t->tile_patches = t->patchify.side * t->patchify.side;
    fields_int(&vision, "num_channels", 3, 3, 3);
    if (!tower_configure(t, src, &vision, defaults->pixels))
        return false;

    struct weights *w = src->weights;
    for (uint32_t i = 0; i < t->n_layers; i++) {
        struct tower_layer *l = &t->layers[i];
        weights_scope(w, "%sencoder.layers.%u.", prefix, i);
        l->attention = siglip_attention_load(w, width, eps);
        l->mlp.norm = layer_norm_load(w, "layer_norm2", width, eps);
        tower_mlp_load(&l->mlp, w, "mlp.fc1", "mlp.fc2", width, mlp);
    }
    weights_scope(w, "%s", prefix);
    t->patch_embedding.weight = weights_convolution(w, "embeddings.patch_embedding.weight",
                                                    (struct shape){4, {width, 3, patch, patch}});
    t->patch_embedding.bias = weights_bias_room(w, width);
    weights_fill_bias(w, "embeddings.patch_embedding.bias", t->patch_embedding.bias);
    t->patchify.table =
        weights_matrix(w, "embeddings.position_embedding.weight", t->tile_patches, width);
    t->final_norm = layer_norm_load(w, "post_layernorm", width, eps);
    weights_skip(w, "head."); /* SigLIP's pooling head, which no language model reads */
    return true;
}

void siglip_read_fold(struct tower *t, const struct tower_source *src, const char *key) {
    t->fold = setting_count(&src->config, key, 16, 2);
    if (t->patchify.side % t->fold)
        fields_fail(&src->config, key, "must divide a tile's %u patches a side", t->patchify.side);
}
