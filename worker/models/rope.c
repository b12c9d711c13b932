#include "worker/models/rope.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"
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

/* Height and width take every third frequency until their sections are used up. */
static uint32_t plane_of(const struct fields *rope, uint32_t pair) {
    static const double usual[POSITION_PLANES] = {11, 11, 10};
    const json_t *sections = fields_array(rope, "mrope_section");
    uint32_t plane = pair % POSITION_PLANES, turn = pair / POSITION_PLANES;
    if (sections && !json_is_number(json_array_get(sections, plane)))
        fields_fail(rope, "mrope_section", "must be three numbers");
    return turn < (sections ? json_number_value(json_array_get(sections, plane)) : usual[plane])
               ? plane
               : PLANE_TIME;
}

struct rope rope_load(struct device *d, const struct fields *text, uint32_t head_dim,
                      const struct rope_traits *traits) {
    /* transformers 4 wrote rope_theta beside rope_scaling; 5 puts both in rope_parameters. */
    struct fields rope =
        fields_child(text, fields_get(text, "rope_scaling") ? "rope_scaling" : "rope_parameters");
    float theta = (float)fields_number(&rope, "rope_theta", 1, 1e12,
                                       fields_number(text, "rope_theta", 1, 1e12, 10000));
    enum scaling scaling =
        (enum scaling)setting_choice(&rope, fields_get(&rope, "rope_type") ? "rope_type" : "type",
                                     (const char *const[]){"default", "linear", "llama3", NULL});
    float factor = scaling == SCALING_NONE ? 1 : (float)fields_number(&rope, "factor", 1, 1e6, 1);
    double least = traits->share < 1 ? 0 : 1;
    double share =
        fields_number(&rope, "partial_rotary_factor", least, 1,
                      fields_number(text, "partial_rotary_factor", least, 1, traits->share));
    if (!fields_bool(&rope, "mrope_interleaved", true))
        fields_fail(&rope, "mrope_interleaved", "is false, which is not supported");

    uint32_t pairs = (uint32_t)(head_dim * share) / 2;
    struct rotation *rotations = xcalloc(pairs, sizeof *rotations);
    for (uint32_t i = 0; i < pairs; i++) {
        float frequency = 1 / powf(theta, (float)i / (float)pairs);
        float kept = scaling == SCALING_LLAMA3 ? llama3_kept(&rope, frequency) : 0;
        rotations[i].frequency = (1 - kept) * frequency / factor + kept * frequency;
        rotations[i].plane = traits->three_planes ? plane_of(&rope, i) : PLANE_TIME;
    }
    struct rope out = {traits->style, pairs,
                       device_constant(d, rotations, pairs * sizeof *rotations)};
    free(rotations);
    return out;
}
