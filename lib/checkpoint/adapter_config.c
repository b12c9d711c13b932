#include "lib/checkpoint/adapter_config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/settings.h"

enum { MAX_RANK = 4096 };

/* Any other that is set makes the adapter more than a sum of products: use_dora, for one. */
static const char *const known_settings[] = {
    /* Read below. */
    "alpha_pattern", "init_lora_weights", "lora_alpha", "peft_type", "r", "rank_pattern",
    "use_rslora", "peft_version", "target_parameters",
    /* Told as well by which tensors there are. */
    "bias", "ensure_weight_tying", "exclude_modules", "layers_pattern", "layers_to_transform",
    "modules_to_save", "target_modules",
    /* Of no effect on a trained adapter of these models. */
    "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config", "fan_in_fan_out",
    "inference_mode", "lora_dropout", "lora_ga_config", "megatron_core", "qalora_group_size",
    "revision", "runtime_config", "task_type"};

static void refuse_variants(const struct fields *f) {
    fields_require(f, "peft_type");
    setting_only(f, "peft_type", "LORA");
    /* The other ways to start, such as PiSSA, also change the weights underneath. */
    if (json_is_string(fields_get(f, "init_lora_weights")))
        setting_choice(f, "init_lora_weights",
                       (const char *const[]){"gaussian", "eva", "orthogonal", NULL});
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)f->object, key, value) {
        bool known = false;
        for (size_t i = 0; i < COUNT_OF(known_settings); i++)
            known |= strcmp(key, known_settings[i]) == 0;
        if (!known)
            setting_unset(f, key);
    }
}

static double read_value(const struct fields *f, const char *key, bool is_rank) {
    return is_rank ? setting_count(f, key, MAX_RANK, 8) : fields_number(f, key, -1e9, 1e9, 8);
}

static void read_by_module(struct by_module *out, const struct fields *f, const char *key,
                           const char *exceptions, bool is_rank) {
    struct fields own = fields_child(f, exceptions);
    out->fallback = read_value(f, key, is_rank);
    out->values = xcalloc(json_object_size(own.object) + 1, sizeof *out->values);
    const char *pattern;
    json_t *value;
    json_object_foreach((json_t *)own.object, pattern, value) {
        out->values[out->modules.n] = read_value(&own, pattern, is_rank);
        patterns_add(&out->modules, f->err, "(.*\\.)?(%s)$", pattern);
    }
}

static void read_parameters(struct adapter_config *c, const struct fields *f) {
    for (size_t i = 0; i < json_array_size(fields_array(f, "target_parameters")); i++)
        patterns_add(&c->parameters, f->err, "(.*\\.)?\\Q%s\\E$",
                     setting_name(f, "target_parameters", i));
    /* Earlier releases took a stack of experts for [experts, inputs, outputs]. */
    c->experts_transposed = strverscmp(fields_string(f, "peft_version", "0"), "0.19") < 0;
}

enum status adapter_config_read(struct adapter_config *c, const char *dir, struct error *err) {
    *c = (struct adapter_config){0};
    json_t *config;
    TRY(json_read_file(dir, "adapter_config.json", &config, err));
    err->code = ST_OK;
    struct fields f = {config, err, "adapter_config.json: "};
    refuse_variants(&f);
    read_by_module(&c->rank, &f, "r", "rank_pattern", true);
    read_by_module(&c->alpha, &f, "lora_alpha", "alpha_pattern", false);
    read_parameters(c, &f);
    c->rank_stabilised = fields_bool(&f, "use_rslora", false);
    json_decref(config);
    return err->code;
}

void adapter_config_free(struct adapter_config *c) {
    patterns_free(&c->rank.modules);
    patterns_free(&c->alpha.modules);
    patterns_free(&c->parameters);
    free(c->rank.values);
    free(c->alpha.values);
}

static double value_for(const struct by_module *number, const char *module) {
    int i = patterns_find(&number->modules, module);
    return i < 0 ? number->fallback : number->values[i];
}

uint32_t adapter_config_rank(const struct adapter_config *c, const char *module) {
    return (uint32_t)value_for(&c->rank, module);
}

float adapter_config_scale(const struct adapter_config *c, const char *module) {
    double rank = value_for(&c->rank, module);
    return (float)(value_for(&c->alpha, module) / (c->rank_stabilised ? sqrt(rank) : rank));
}
