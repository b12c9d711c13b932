#include "encoder/towers/tower.h"

#include <stdlib.h>

#include "lib/base/macros.h"

static const struct family {
    const char *model_type;
    struct tower *(*load)(const struct tower_source *src);
} families[] = {
    {"cohere2_vision", command_a_tower_load},
    {"idefics3", smolvlm_tower_load},
    {"smolvlm", smolvlm_tower_load},
};

static const struct family *find_family(const struct checkpoint *ckpt) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (strcmp(families[i].model_type, ckpt->model_type) == 0)
            return &families[i];
    return NULL;
}

bool tower_exists(const struct checkpoint *ckpt) {
    return find_family(ckpt) != NULL;
}

struct tower *tower_load(const struct checkpoint *ckpt, struct device *d, bool dummy,
                         uint32_t max_patches, struct error *err) {
    const struct family *family = find_family(ckpt);
    if (!family) {
        error_set(err, ST_INVALID, "model_type '%s' has no vision tower that is supported",
                  ckpt->model_type);
        return NULL;
    }
    json_t *image;
    if (checkpoint_image_settings(ckpt, &image, err) != ST_OK)
        return NULL;
    struct weights *weights = weights_open(ckpt, d, dummy, err);
    struct tower *t = NULL;
    if (weights) {
        struct error setting = {0};
        t = family->load(&(struct tower_source){{ckpt->config, &setting, "config.json: "},
                                                {image, &setting, "the image processor's "},
                                                weights,
                                                d,
                                                max_patches});
        if (weights_close(weights, err) != ST_OK || setting.code != ST_OK) {
            *err = setting.code != ST_OK ? setting : *err;
            free(t);
            t = NULL;
        }
    }
    json_decref(image);
    return t;
}
