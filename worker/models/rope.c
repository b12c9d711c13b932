#include "worker/models/rope.h"

#include <math.h>

#include "lib/checkpoint/settings.h"

enum scaling { SCALING_NONE, SCALING_LINEAR, SCALING_LLAMA3 };

/* Llama 3 slows the waves that turn only a few times in the original context, keeps the fast ones,
 * and blends those between. Returns the share of a frequency that is kept as it is. */
static float llama3_kept(const struct fields *rope, float frequency) {
    fields_require(rope, "original_max_position_embeddings");
    double context = fields_number(rope, "original_max_position_embeddings", 1, 1e9, 1);
    double low = fields_number(rope, "low_freq_factor", 0, 1e9, 1);
    double high = fields_number(rope, "high_freq_factor", low, 1e9, 4);
    double turns = context * frequency / (2 * M_PI);
    return turns >= high ? 1 : turns <= low ? 0 : (float)((turns - low) / (high - low));
}

void rope_frequencies(const struct fields *text, uint32_t dim, float *out) {
    /* transformers 4 wrote rope_theta beside rope_scaling; 5 puts both in rope_parameters. */
    struct fields rope =
        fields_child(text, fields_get(text, "rope_scaling") ? "rope_scaling" : "rope_parameters");
    float theta = (float)fields_number(&rope, "rope_theta", 1, 1e12,
                                       fields_number(text, "rope_theta", 1, 1e12, 10000));
    enum scaling scaling =
        (enum scaling)setting_choice(&rope, fields_get(&rope, "rope_type") ? "rope_type" : "type",
                                     (const char *const[]){"default", "linear", "llama3", NULL});
    float factor = scaling == SCALING_NONE ? 1 : (float)fields_number(&rope, "factor", 1, 1e6, 1);
    fields_number(&rope, "partial_rotary_factor", 1, 1, 1);
    fields_number(text, "partial_rotary_factor", 1, 1, 1);

    for (uint32_t i = 0; i < dim / 2; i++) {
        float frequency = 1 / powf(theta, (float)(2 * i) / (float)dim);
        float kept = scaling == SCALING_LLAMA3 ? llama3_kept(&rope, frequency) : 0;
        out[i] = (1 - kept) * frequency / factor + kept * frequency;
    }
}
