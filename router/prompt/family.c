#include "router/prompt/family.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/macros.h"

static const struct {
    const char *model_type;
    const struct family *family;
} FAMILIES[] = {
    {"cohere2_vision", &FAMILY_COMMAND_A},
    {"idefics3", &FAMILY_SMOLVLM},
    {"llama", &FAMILY_LLAMA},
    {"minicpmv4_6", &FAMILY_MINICPM_V4_6},
    {"minicpmv4_7", &FAMILY_MINICPM_V4_7},
    {"qwen3_5", &FAMILY_QWEN3_5},
    {"qwen3_5_moe", &FAMILY_QWEN3_5},
    {"qwen3_5_moe_text", &FAMILY_QWEN3_5_TEXT},
    {"qwen3_5_text", &FAMILY_QWEN3_5_TEXT},
    {"smolvlm", &FAMILY_SMOLVLM},
};

const struct family *family_find(const char *model_type, struct error *err) {
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++)
        if (strcmp(FAMILIES[i].model_type, model_type) == 0)
            return FAMILIES[i].family;
    struct buf known = {0};
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++)
        buf_printf(&known, "%s%s", i ? ", " : "", FAMILIES[i].model_type);
    error_set(err, ST_INVALID, "model_type \"%s\" is not supported; these are: %s", model_type,
              known.data);
    buf_free(&known);
    return NULL;
}

void family_drop_tile(struct picture_settings *s, const struct tiling *t) {
    s->max_tiles = t->columns * t->rows - 1;
}

void family_read_square_tower(const struct fields *config, const char *fold_key,
                              struct picture_settings *s) {
    struct fields vision = fields_child(config, "vision_config");
    s->tile = (uint32_t)fields_int(&vision, "image_size", 1, 4096, s->tile);
    s->patch = (uint32_t)fields_int(&vision, "patch_size", 1, s->tile, s->patch);
    s->fold = (uint32_t)fields_int(config, fold_key, 1, s->tile, s->fold);
    if (s->tile < s->patch * s->fold)
        fields_fail(&vision, "image_size", "is too small for one row of embeddings");
}

void family_check_same(const struct fields *f, const char *key, uint32_t wanted) {
    if (fields_int(f, key, 1, INT32_MAX, wanted) != wanted)
        fields_fail(f, key, "must be %" PRIu32 ", as in config.json", wanted);
}

void family_check_tile(const struct fields *f, const char *key, const char *side, uint32_t tile) {
    struct fields size = fields_child(f, key);
    if (fields_int(&size, side, 1, INT32_MAX, tile) != tile)
        fields_fail(&size, side, "must be %" PRIu32 ", the vision tower's image_size", tile);
}
