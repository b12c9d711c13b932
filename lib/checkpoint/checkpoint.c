#include "lib/checkpoint/checkpoint.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/checkpoint/hub.h"

/* Over the parsed content, so that line endings and key order do not part two copies of a model. */
static enum status take_fingerprint(struct checkpoint *ckpt, struct error *err) {
    char *text = json_dumps(ckpt->config, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text)
        return error_set(err, ST_NO_MEMORY, "out of memory");
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)text, strlen(text), digest);
    free(text);
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(ckpt->fingerprint + 2 * i, 3, "%02x", digest[i]);
    return ST_OK;
}

static enum status read_config(struct checkpoint *ckpt, struct error *err) {
    TRY(json_read_file(ckpt->dir, "config.json", &ckpt->config, err));
    ckpt->model_type = json_string_value(json_object_get(ckpt->config, "model_type"));
    if (!ckpt->model_type)
        return error_set(err, ST_INVALID, "%s/config.json names no model_type", ckpt->dir);
    return take_fingerprint(ckpt, err);
}

enum status checkpoint_open(struct checkpoint *ckpt, const char *model, const char *revision,
                            struct error *err) {
    *ckpt = (struct checkpoint){0};
    if (!model)
        return error_set(err, ST_INVALID, "name a model: a folder or a Hugging Face name");
    TRY(hub_locate(model, revision, &ckpt->dir, err));
    enum status status = read_config(ckpt, err);
    if (status != ST_OK)
        checkpoint_close(ckpt);
    return status;
}

void checkpoint_close(struct checkpoint *ckpt) {
    json_decref(ckpt->config);
    free(ckpt->dir);
    *ckpt = (struct checkpoint){0};
}

bool checkpoint_has_tower(const struct checkpoint *ckpt) {
    return json_is_object(json_object_get(ckpt->config, "vision_config")) &&
           !json_is_true(json_object_get(ckpt->config, "language_model_only"));
}

enum status checkpoint_image_settings(const struct checkpoint *ckpt, json_t **out,
                                      struct error *err) {
    if (file_exists(ckpt->dir, "processor_config.json")) {
        json_t *processor;
        TRY(json_read_file(ckpt->dir, "processor_config.json", &processor, err));
        json_t *nested = json_object_get(processor, "image_processor");
        *out = json_is_object(nested) ? json_incref(nested) : NULL;
        json_decref(processor);
        if (*out)
            return ST_OK;
    }
    return json_read_file(ckpt->dir, "preprocessor_config.json", out, err);
}
