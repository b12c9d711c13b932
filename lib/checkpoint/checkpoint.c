#include "lib/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"
#include "lib/base/file.h"
#include "lib/base/macros.h"
#include "lib/checkpoint/adapter.h"
#include "lib/checkpoint/hub.h"
#include "lib/checkpoint/safetensors.h"
#include "lib/checkpoint/settings.h"

enum { SAMPLED_TENSORS = 256, SAMPLE_BYTES = 1024 };

/* The parsed content, so that line endings and key order do not part two copies of a model. */
static enum status append_json(struct buf *out, const json_t *value, struct error *err) {
    char *text = json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text)
        return error_set(err, ST_NO_MEMORY, "out of memory");
    buf_append(out, text, strlen(text));
    free(text);
    return ST_OK;
}

/* The fingerprint starts empty, so that of config.json alone is the digest of its content. */
static enum status add_to_fingerprint(struct checkpoint *ckpt, const json_t *config,
                                      struct error *err) {
    struct buf text = {0};
    buf_puts(&text, ckpt->fingerprint);
    enum status status = append_json(&text, config, err);
    digest_hex(text.data, text.len, ckpt->fingerprint);
    buf_free(&text);
    return status;
}

static enum status read_decision_config(struct checkpoint *ckpt, struct error *err) {
    ckpt->has_readout = file_exists(ckpt->dir, "decision_config.json");
    if (!ckpt->has_readout)
        return ST_OK;
    json_t *config;
    TRY(json_read_file(ckpt->dir, "decision_config.json", &config, err));
    err->code = ST_OK;
    struct fields f = {config, err, "decision_config.json: "};
    ckpt->bidirectional = setting_choice(
        &f, "attention_mode", (const char *const[]){"causal", "noncausal_full_attention", NULL});
    ckpt->readout_is_bf16 =
        setting_choice(&f, "readout_dtype", (const char *const[]){"float32", "bfloat16", NULL});
    if (err->code == ST_OK)
        add_to_fingerprint(ckpt, config, err);
    json_decref(config);
    return err->code;
}

static enum status read_config(struct checkpoint *ckpt, struct error *err) {
    TRY(json_read_file(ckpt->dir, "config.json", &ckpt->config, err));
    ckpt->model_type = json_string_value(json_object_get(ckpt->config, "model_type"));
    if (!ckpt->model_type)
        return error_set(err, ST_INVALID, "%s/config.json names no model_type", ckpt->dir);
    TRY(add_to_fingerprint(ckpt, ckpt->config, err));
    return read_decision_config(ckpt, err);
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

enum status checkpoint_note_adapter(struct checkpoint *ckpt, const char *lora, struct error *err) {
    if (!lora)
        return ST_OK;
    json_t *config;
    if (json_read_file(lora, "adapter_config.json", &config, err) != ST_OK)
        return error_prefix(err, "--lora");
    enum status status = add_to_fingerprint(ckpt, config, err);
    json_decref(config);
    return status;
}

void checkpoint_close(struct checkpoint *ckpt) {
    checkpoint_close_weights(ckpt);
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

static enum status append_image_settings(struct buf *out, const struct checkpoint *ckpt,
                                         struct error *err) {
    if (!checkpoint_has_tower(ckpt))
        return ST_OK;
    json_t *settings;
    TRY(checkpoint_image_settings(ckpt, &settings, err));
    enum status status = append_json(out, settings, err);
    json_decref(settings);
    return status;
}

/* Only samples, because hashing every byte would take longer than loading them. */
static void append_samples(struct buf *out, const struct safetensors *files) {
    size_t count = 0;
    const struct stored_tensor *tensors = files ? safetensors_list(files, &count) : NULL;
    size_t n_samples = MIN(count, SAMPLED_TENSORS);
    for (size_t i = 0; i < n_samples; i++) {
        const struct stored_tensor *t = &tensors[i * count / n_samples];
        buf_append(out, t->bytes, MIN(t->n_bytes, SAMPLE_BYTES));
    }
}

static enum status open_readout(struct checkpoint *ckpt, struct error *err) {
    ckpt->readout = safetensors_open_file(ckpt->dir, READOUT_FILE, err);
    if (!ckpt->readout)
        return err->code;
    size_t count;
    const struct stored_tensor *t = safetensors_list(ckpt->readout, &count);
    if (count != 1 || t->type == DTYPE_F8)
        return error_set(err, ST_INVALID,
                         READOUT_FILE " must hold only `weight`, in F32, BF16 or F16");
    return ST_OK;
}

static enum status open_files(struct checkpoint *ckpt, bool dummy, const char *lora,
                              struct error *err) {
    if (!dummy && !(ckpt->weights = safetensors_open(ckpt->dir, err)))
        return err->code;
    if (!dummy && ckpt->has_readout)
        TRY(open_readout(ckpt, err));
    if (lora && !(ckpt->adapter = adapter_open(lora, ckpt->weights, err)))
        return err->code;
    return ST_OK;
}

enum status checkpoint_open_weights(struct checkpoint *ckpt, bool dummy, const char *lora,
                                    struct error *err) {
    TRY(checkpoint_note_adapter(ckpt, lora, err));
    TRY(open_files(ckpt, dummy, lora, err));
    struct buf content = {0};
    buf_append(&content, &dummy, sizeof dummy);
    enum status status = append_image_settings(&content, ckpt, err);
    append_samples(&content, ckpt->weights);
    append_samples(&content, ckpt->readout);
    adapter_identify(ckpt->adapter, &content);
    digest_hex(content.data, content.len, ckpt->weights_digest);
    buf_free(&content);
    return status;
}

void checkpoint_close_weights(struct checkpoint *ckpt) {
    adapter_close(ckpt->adapter);
    safetensors_close(ckpt->readout);
    safetensors_close(ckpt->weights);
    ckpt->adapter = NULL;
    ckpt->weights = ckpt->readout = NULL;
}
