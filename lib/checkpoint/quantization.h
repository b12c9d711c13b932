/* quantization.h: config.json's quantization_config, in transformers' `fp8` form or in
 * compressed-tensors'. Weights are e4m3, and a scale multiplies them. One thread. */
#pragma once

#include "lib/base/json.h"
#include "lib/checkpoint/patterns.h"

enum scaling { SCALING_NONE, SCALING_ROWS, SCALING_BLOCKS /* of 128 x 128 */ };

struct quantization {
    enum scaling scaling;
    const char *scale_suffix; /* makes the name of a tensor's scales from its own */
    struct patterns targets, ignored;
};

/* Refuses every other kind by name. Stored tensors say for themselves which of them are FP8, so the
 * lists of modules are read only `with_modules`. On failure there is nothing to free. */
enum status quantization_read(struct quantization *q, const json_t *config, bool with_modules,
                              struct error *err);
void quantization_free(struct quantization *q);
/* Whether those lists make this linear module FP8. */
bool quantization_covers(const struct quantization *q, const char *module);
