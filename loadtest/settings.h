/* settings.h: what the command line asks of a load test. */
#pragma once

#include <jansson.h>

#include "lib/base/flags.h"
#include "loadtest/picture.h"

enum workload_kind { WORKLOAD_TEXT, WORKLOAD_IMAGE, WORKLOAD_MIXED };

struct settings {
    const char *base_url, *model, *api_key, *output_json;
    int64_t num_prompts, num_warmups, concurrency, seed;
    double request_rate; /* 0: closed loop */
    double timeout;

    enum workload_kind workload;
    int64_t input_len, max_tokens;
    double temperature;
    bool ignore_eos;

    int64_t images_per_request, distinct_images, max_image_memory;
    double image_share;
    const char *image_size;
    enum picture_format image_format;
    int image_width, image_height; /* from image_size */
};

/* Each flag sets the field of its name. */
extern const struct flag settings_flags[];

/* After the flags are parsed: checks them and fills in those that follow from others. */
enum status settings_complete(struct settings *s, struct error *err);
/* What it takes to repeat the run, without the key. The caller releases it. */
json_t *settings_json(const struct settings *s);
