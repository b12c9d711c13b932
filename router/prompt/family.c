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

void family_check_tile(const struct fields *f, const char *key, const char *side, uint32_t tile) {
    struct fields size = fields_child(f, key);
    if (fields_int(&size, side, 1, INT32_MAX, tile) != tile)
        fields_fail(&size, side, "must be %" PRIu32 ", the vision tower's image_size", tile);
}
