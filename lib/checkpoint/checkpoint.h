/* checkpoint.h: a model's folder, its config.json, its files of weights and its identity. But for
 * the weights it is read-only once open, so any thread may use it. */
#pragma once

#include "lib/base/digest.h"
#include "lib/base/json.h"

enum { READOUT_ROWS = 255 };

#define READOUT_FILE "readout.safetensors"

struct checkpoint {
    char *dir;
    json_t *config;
    const char *model_type;         /* borrowed from config */
    char fingerprint[DIGEST_CHARS]; /* of the configs' content; peers must agree on it */

    /* From decision_config.json, which marks a checkpoint with a readout in place of a head. */
    bool has_readout, bidirectional;
    bool readout_is_bf16; /* it is rounded to that before use */

    /* From checkpoint_open_weights; each is NULL if there is none. */
    struct safetensors *weights, *readout;
    struct adapter *adapter;
    char weights_digest[DIGEST_CHARS];
};

/* `model` is a folder, or a Hugging Face name that is already in the hub cache (ST_NOT_FOUND
 * otherwise, with a message that says how to get it). On failure there is nothing to close. */
enum status checkpoint_open(struct checkpoint *ckpt, const char *model, const char *revision,
                            struct error *err);
void checkpoint_close(struct checkpoint *ckpt);
/* Adds to the fingerprint the settings of the adapter in the folder `lora`, unless that is NULL.
 * For a program that loads no weights: checkpoint_open_weights does it too. */
enum status checkpoint_note_adapter(struct checkpoint *ckpt, const char *lora, struct error *err);

/* False for a language-only checkpoint: one with no vision_config, or with language_model_only. */
bool checkpoint_has_tower(const struct checkpoint *ckpt);
/* The image processor's settings, from processor_config.json or preprocessor_config.json.
 * The caller releases *out. */
enum status checkpoint_image_settings(const struct checkpoint *ckpt, json_t **out,
                                      struct error *err);

/* Maps the weights, unless they are `dummy`, and the adapter in the folder `lora`, which may be
 * NULL. The digest tells apart models with one config.json, by the image processor's settings and
 * samples of all those files. */
enum status checkpoint_open_weights(struct checkpoint *ckpt, bool dummy, const char *lora,
                                    struct error *err);
/* Lets the files go once they are loaded, and keeps the digest. checkpoint_close does it too. */
void checkpoint_close_weights(struct checkpoint *ckpt);
