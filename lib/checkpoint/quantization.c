#include "lib/checkpoint/quantization.h"

#include <string.h>

#include "lib/checkpoint/settings.h"

static void require_blocks(const struct fields *f, const char *key) {
    const json_t *size = json_object_get(f->object, key);
    if (size && (json_array_size(size) != 2 || json_number_value(json_array_get(size, 0)) != 128 ||
                 json_number_value(json_array_get(size, 1)) != 128))
        fields_fail(f, key, "is supported only as [128, 128]");
}

static void read_fine_grained(struct quantization *q, const struct fields *f, bool with_modules) {
    q->scaling = SCALING_BLOCKS;
    q->scale_suffix = "_scale_inv";
    setting_only(f, "fmt", "e4m3");
    setting_only(f, "activation_scheme", "dynamic");
    if (!fields_get(f, "weight_block_size"))
        fields_fail(f, "weight_block_size", "is not set, and one scale a tensor is not supported");
    require_blocks(f, "weight_block_size");
    if (!with_modules)
        return;
    patterns_add(&q->targets, f->err, ".*");
    const char *key =
        fields_get(f, "modules_to_not_convert") ? "modules_to_not_convert" : "ignored_layers";
    for (size_t i = 0; i < json_array_size(fields_array(f, key)); i++) {
        const char *name = setting_name(f, key, i);
        patterns_add(&q->ignored, f->err, "%s|.*\\Q%s\\E$", name, name);
    }
}

/* An entry is a module's name, its class, or a pattern after "re:". */
static void read_modules(struct patterns *p, const struct fields *f, const char *key) {
    for (size_t i = 0; i < json_array_size(fields_array(f, key)); i++) {
        const char *name = setting_name(f, key, i);
        if (strncmp(name, "re:", 3) == 0)
            patterns_add(p, f->err, "%s", name + 3);
        else if (strcmp(name, "Linear") == 0)
            patterns_add(p, f->err, ".*");
        else
            patterns_add(p, f->err, "\\Q%s\\E$", name);
    }
}

static enum scaling read_group(const struct fields *group) {
    struct fields weights = fields_child(group, "weights");
    struct fields inputs = fields_child(group, "input_activations");
    fields_require(&weights, "type");
    setting_only(&weights, "type", "float");
    fields_int(&weights, "num_bits", 8, 8, 8);
    if (!fields_bool(&weights, "symmetric", true))
        fields_fail(&weights, "symmetric", "is false, which is not supported");
    fields_require(&weights, "strategy");
    bool blocks =
        setting_choice(&weights, "strategy", (const char *const[]){"channel", "block", NULL});
    if (blocks)
        require_blocks(&weights, "block_structure");
    if (inputs.object && !fields_bool(&inputs, "dynamic", false))
        fields_fail(&inputs, "dynamic", "is false, which is not supported");
    setting_unset(group, "output_activations");
    return blocks ? SCALING_BLOCKS : SCALING_ROWS;
}

static void read_compressed(struct quantization *q, const struct fields *f, bool with_modules) {
    q->scale_suffix = "_scale";
    setting_choice(f, "format", (const char *const[]){"float-quantized", "naive-quantized", NULL});
    setting_unset(f, "kv_cache_scheme");
    setting_unset(f, "transform_config");
    struct fields sparsity = fields_child(f, "sparsity_config");
    setting_only(&sparsity, "format", "dense");
    struct fields groups = fields_child(f, "config_groups");
    if (!json_object_size(groups.object))
        fields_fail(f, "config_groups", "must hold at least one group");
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)groups.object, name, value) {
        struct fields group = fields_child(&groups, name);
        enum scaling scaling = read_group(&group);
        if (q->scaling != SCALING_NONE && scaling != q->scaling)
            fields_fail(f, "config_groups",
                        "mixes channel and block scales, which is not supported");
        q->scaling = scaling;
        if (with_modules)
            read_modules(&q->targets, &group, "targets");
    }
    if (with_modules)
        read_modules(&q->ignored, f, "ignore");
}

enum status quantization_read(struct quantization *q, const json_t *config, bool with_modules,
                              struct error *err) {
    *q = (struct quantization){0};
    err->code = ST_OK;
    struct fields top = {config, err, "config.json: "};
    if (!fields_get(&top, "quantization_config"))
        top = fields_child(&top, "text_config");
    struct fields f = fields_child(&top, "quantization_config");
    if (!f.object)
        return err->code;
    fields_require(&f, "quant_method");
    if (setting_choice(&f, "quant_method",
                       (const char *const[]){"fp8", "compressed-tensors", NULL}))
        read_compressed(q, &f, with_modules);
    else
        read_fine_grained(q, &f, with_modules);
    if (err->code != ST_OK)
        quantization_free(q);
    return err->code;
}

void quantization_free(struct quantization *q) {
    patterns_free(&q->targets);
    patterns_free(&q->ignored);
}

bool quantization_covers(const struct quantization *q, const char *module) {
    return patterns_find(&q->targets, module) >= 0 && patterns_find(&q->ignored, module) < 0;
}
