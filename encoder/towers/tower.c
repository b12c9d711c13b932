#include "encoder/towers/tower.h"

static const struct family {
    const char *model_type;
    void (*load)(struct tower *t, const struct tower_source *src);
} families[] = {
    {"cohere2_vision", command_a_tower_load}, {"idefics3", smolvlm_tower_load},
    {"minicpmv4_6", minicpm_v_tower_load},    {"minicpmv4_7", minicpm_v_tower_load},
    {"qwen3_5", qwen3_5_tower_load},          {"qwen3_5_moe", qwen3_5_tower_load},
    {"smolvlm", smolvlm_tower_load},
};

static const struct family *find_family(const struct checkpoint *ckpt) {
    for (size_t i = 0; checkpoint_has_tower(ckpt) && i < COUNT_OF(families); i++)
        if (strcmp(families[i].model_type, ckpt->model_type) == 0)
            return &families[i];
    return NULL;
}

enum status tower_load(struct tower *t, const struct checkpoint *ckpt, struct device *d, bool dummy,
                       struct error *err) {
    const struct family *family = find_family(ckpt);
    if (!family)
        return error_set(err, ST_INVALID, "model_type '%s' has no vision tower that is supported",
                         ckpt->model_type);
    json_t *image;
    TRY(checkpoint_image_settings(ckpt, &image, err));
    struct weights *weights = weights_open(ckpt, d, dummy, err);
    struct error setting = {0};
    if (weights) {
        *t = (struct tower){.dev = d, .early_fold = 1};
        family->load(t, &(struct tower_source){{ckpt->config, &setting, "config.json: "},
                                               {image, &setting, "the image processor's "},
                                               weights});
    }
    json_decref(image);
    if (weights && weights_close(weights, err) == ST_OK && setting.code == ST_OK)
        return ST_OK;
    if (setting.code != ST_OK)
        *err = setting;
    return err->code;
}
