/*     x = patches W + positions
 *     each layer:  x += attention(norm(x));  x += contract(gelu(expand(norm(x))))
 * Biases, the activation and the residual sums are all folded into the products. */
#include "encoder/towers/siglip.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"

enum { MAX_TILE_SIZE = 2048, MAX_PATCH = 64 };

static void add_affine(struct device *d, struct tensor y, struct tensor x, struct affine a) {
    d->op->linear(
        d, &(struct linear_op){.y = y, .x = x, .w = a.weight, .bias = a.bias, .accumulate = true});
}

static void set_affine(struct device *d, struct tensor y, struct tensor x, struct affine a,
                       enum activation act) {
    d->op->linear(d,
                  &(struct linear_op){.y = y, .x = x, .w = a.weight, .bias = a.bias, .act = act});
}

struct tensor siglip_run(const struct siglip *s, const struct tower *t, const uint8_t *pixels,
                         uint32_t n) {
    struct device *d = t->dev;
    uint32_t rows = n * t->tile_patches, width = s->x.cols;
    struct tensor x = tensor_rows(s->x, 0, rows), normed = tensor_rows(s->normed, 0, rows);
    struct tensor qkv = tensor_rows(s->qkv, 0, rows), hidden = tensor_rows(s->hidden, 0, rows);

    struct patchify_op patchify = s->patchify;
    patchify.y = tensor_rows(s->patches, 0, rows);
    patchify.pixels = pixels;
    patchify.n = n;
    d->op->patchify(d, &patchify);
    d->op->embed(d, &(struct embed_op){.y = x, .table = s->position_table, .ids = s->positions});
    add_affine(d, x, s->patches, s->patch_embedding);

    for (const struct siglip_layer *l = s->layers; l < s->layers + s->n_layers; l++) {
        d->op->norm(d, &(struct norm_op){.y = normed, .x = x, .norm = l->attention_norm});
        set_affine(d, qkv, normed, l->qkv, ACT_NONE);
        d->op->attention(d, &(struct attention_op){.y = normed,
                                                   .q = tensor_cols(qkv, 0, width),
                                                   .k = tensor_cols(qkv, width, width),
                                                   .v = tensor_cols(qkv, 2 * width, width),
                                                   .heads = s->heads,
                                                   .seqs = s->seqs,
                                                   .n_seqs = n,
                                                   .max_q_len = t->tile_patches});
        add_affine(d, x, normed, l->out);
        d->op->norm(d, &(struct norm_op){.y = normed, .x = x, .norm = l->mlp_norm});
        set_affine(d, hidden, normed, l->expand, ACT_GELU_TANH);
        add_affine(d, x, hidden, l->contract);
    }
    /* The last norm reads the patches in block order, which is all that the shuffle is. */
    d->op->norm(d, &(struct norm_op){normed, x, s->final_norm, s->shuffle});
    return tensor_reshape(normed, n * t->tile_rows, s->row_width);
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

static void load_layer(struct siglip_layer *l, struct weights *w, uint32_t width, uint32_t mlp,
                       float eps) {
    static const char *const parts[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    l->attention_norm = weights_norm(w, "layer_norm1", width, NORM_LAYER, eps, true);
    l->qkv = affine_room(w, parts[0], 3 * width, width);
    for (uint32_t i = 0; i < 3; i++)
        fill_affine(w, parts[i],
                    (struct affine){tensor_rows(l->qkv.weight, i * width, width),
                                    tensor_cols(l->qkv.bias, i * width, width)});
    l->out = affine_load(w, "self_attn.out_proj", width, width);
    l->mlp_norm = weights_norm(w, "layer_norm2", width, NORM_LAYER, eps, true);
    l->expand = affine_load(w, "mlp.fc1", mlp, width);
    l->contract = affine_load(w, "mlp.fc2", width, mlp);
}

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
                               const struct siglip_defaults *defaults) {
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

static void make_index_tables(struct siglip *s, const struct tower *t, uint32_t side,
                              uint32_t fold) {
    uint32_t n = t->max_tiles * t->tile_patches, across = side / fold;
    int32_t *positions = xcalloc(n, sizeof *positions), *shuffle = xcalloc(n, sizeof *shuffle);
    struct attention_seq *seqs = xcalloc(t->max_tiles, sizeof *seqs);
    for (uint32_t i = 0; i < n; i++) {
        uint32_t patch = i % t->tile_patches;
        uint32_t block = patch / (fold * fold), inside = patch % (fold * fold);
        uint32_t y = block / across * fold + inside / fold,
                 x = block % across * fold + inside % fold;
        positions[i] = (int32_t)patch;
        shuffle[i] = (int32_t)(i - patch + y * side + x);
    }
    for (uint32_t i = 0; i < t->max_tiles; i++)
        seqs[i] = (struct attention_seq){i * t->tile_patches, t->tile_patches, t->tile_patches, 0};
    s->positions = device_constant(t->dev, positions, n * sizeof *positions);
    s->shuffle = device_constant(t->dev, shuffle, n * sizeof *shuffle);
    s->seqs = device_constant(t->dev, seqs, t->max_tiles * sizeof *seqs);
    free(positions);
    free(shuffle);
    free(seqs);
}

static void reserve_activations(struct siglip *s, const struct tower *t, uint32_t width,
                                uint32_t mlp) {
    struct device *d = t->dev;
    uint32_t rows = t->max_tiles * t->tile_patches;
    s->patches = device_tensor(d, d->act, rows, s->patch_embedding.weight.cols);
    s->x = device_tensor(d, d->act, rows, width);
    s->normed = device_tensor(d, d->act, rows, width);
    s->qkv = device_tensor(d, d->act, rows, 3 * width);
    s->hidden = device_tensor(d, d->act, rows, mlp);
}

bool siglip_load(struct siglip *s, struct tower *t, const struct tower_source *src,
                 const char *prefix, const struct siglip_defaults *defaults, uint32_t fold) {
    fields_require(&src->config, "vision_config");
    struct fields vision = fields_child(&src->config, "vision_config");
    uint32_t width = setting_width(&vision, "hidden_size", NORM_MAX_COLS, defaults->width);
    uint32_t mlp = setting_width(&vision, "intermediate_size", SETTING_MAX_WIDTH, 3072);
    uint32_t heads = setting_count(&vision, "num_attention_heads", width, defaults->heads);
    uint32_t size = setting_count(&vision, "image_size", MAX_TILE_SIZE, 224);
    uint32_t patch = setting_count(&vision, "patch_size", MAX_PATCH, defaults->patch);
    uint32_t side = size / patch;
    float eps = (float)fields_number(&vision, "layer_norm_eps", 0, 1, 1e-6);
    s->n_layers = setting_count(&vision, "num_hidden_layers", SIGLIP_MAX_LAYERS, 12);
    s->heads = (struct heads){heads, heads, width / heads};
    s->patchify = (struct patchify_op){.width = size, .height = size, .patch = patch};
    s->row_width = width * fold * fold;
    read_normalisation(&s->patchify, &src->image, defaults);
    setting_only(&vision, "hidden_act", "gelu_pytorch_tanh");
    fields_int(&vision, "num_channels", 3, 3, 3);
    if (width % heads)
        fields_fail(&vision, "num_attention_heads", "must divide hidden_size");
    if (!side || side % fold)
        fields_fail(&vision, "image_size", "gives %u patches a side, which do not fold by %u", side,
                    fold);
    if (vision.err->code != ST_OK ||
        device_check_head_dim(src->dev, s->heads.dim, vision.err) != ST_OK)
        return false;

    t->dev = src->dev;
    t->tile_size = size;
    t->tile_patches = side * side;
    t->tile_rows = t->tile_patches / (fold * fold);
    t->max_tiles = MAX(src->max_patches / t->tile_patches, 1);

    struct weights *w = src->weights;
    for (uint32_t i = 0; i < s->n_layers; i++) {
        weights_scope(w, "%sencoder.layers.%u.", prefix, i);
        load_layer(&s->layers[i], w, width, mlp, eps);
    }
    weights_scope(w, "%s", prefix);
    s->patch_embedding.weight =
        weights_patch_matrix(w, "embeddings.patch_embedding.weight", width, patch);
    s->patch_embedding.bias = weights_bias_room(w, width);
    weights_fill_bias(w, "embeddings.patch_embedding.bias", s->patch_embedding.bias);
    s->position_table =
        weights_matrix(w, "embeddings.position_embedding.weight", t->tile_patches, width);
    s->final_norm = weights_norm(w, "post_layernorm", width, NORM_LAYER, eps, true);
    weights_skip(w, "head."); /* SigLIP's pooling head, which no language model reads */
    reserve_activations(s, t, width, mlp);
    make_index_tables(s, t, side, fold);
    return true;
}
