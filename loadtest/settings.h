/* settings.h: what the command line asks of a load test. */
#pragma once

#include <jansson.h>

#include "lib/base/flags.h"
#include "loadtest/picture.h"

enum workload_kind { WORKLOAD_TEXT, WORKLOAD_IMAGE, WORKLOAD_MIXED, WORKLOAD_CHAT, WORKLOAD_AGENT };

enum limit { LIMIT_TTFT, LIMIT_ITL, LIMIT_TPOT, LIMIT_E2E, LIMITS };

#define MAX_PROMPTS 1e7
#define MAX_REQUEST_RATE 1e6

struct settings {
    const char *base_url, *model, *api_key, *output_json, *output_html;
    int64_t num_prompts; /* 0: all of the replayed file */
    int64_t num_warmups, concurrency, seed;
    double request_rate; /* 0: closed loop */
    double duration, timeout, hang_up_share;

    bool soak;
    const char *replay;

    bool find_max_rate;
    double limit_ms[LIMITS]; /* 0: none */
    int percentile;

    enum workload_kind workload;
    int64_t turns; /* 1 unless the workload is of conversations */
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
/* The report's key for the latency that each limit bounds. */
extern const char *const limit_keys[LIMITS];

/* After the flags are parsed: checks them and fills in those that follow from others. */
enum status settings_complete(struct settings *s, struct error *err);
/* The report's key for --percentile. */
const char *settings_percentile(const struct settings *s);
/* What it takes to repeat a run of `count` requests, without the key. The caller releases it. */
json_t *settings_json(const struct settings *s, size_t count);
