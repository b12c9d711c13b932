#include "worker/models/model.h"

#include <stdlib.h>

#include "lib/base/macros.h"

static const struct {
    const char *model_type;
    struct model *(*load)(const struct model_source *src);
} families[] = {
    {"cohere2_vision", command_a_load}, {"idefics3", smolvlm_load},
    {"smolvlm", smolvlm_load},          {"llama", llama_load},
    {"minicpmv4_6", minicpm_v_load},    {"minicpmv4_7", minicpm_v_load},
    {"qwen3_5", qwen3_5_load},          {"qwen3_5_moe", qwen3_5_load},
    {"qwen3_5_moe_text", qwen3_5_load}, {"qwen3_5_text", qwen3_5_load},
};

static size_t find_family(const struct checkpoint *ckpt) {
    size_t family = 0;
    while (family < COUNT_OF(families) &&
           strcmp(families[family].model_type, ckpt->model_type) != 0)
        family++;
    return family;
}

enum status model_check_type(const struct checkpoint *ckpt, struct error *err) {
    if (find_family(ckpt) < COUNT_OF(families))
        return ST_OK;
    return error_set(err, ST_INVALID, "model_type '%s' is not supported", ckpt->model_type);
}

struct model *model_load(const struct checkpoint *ckpt, struct device *d, bool dummy,
                         uint32_t max_tokens, struct error *err) {
    if (model_check_type(ckpt, err) != ST_OK)
        return NULL;
    struct weights *weights = weights_open(ckpt, d, dummy, err);
    if (!weights)
        return NULL;
    struct error setting = {0};
    struct model *m = families[find_family(ckpt)].load(&(struct model_source){
        {ckpt->config, &setting, "config.json: "}, weights, d, max_tokens, ckpt->has_readout});
    if (weights_close(weights, err) == ST_OK && setting.code == ST_OK)
        return m;
    if (setting.code != ST_OK)
        *err = setting;
    free(m);
    return NULL;
}
