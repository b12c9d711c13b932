#include "loadtest/settings.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/rng.h"

#define AT(field) offsetof(struct settings, field)

enum { OPEN_LOOP_CONCURRENCY = 1000, MIN_SIDE = 8, MAX_SIDE = 16384 };

const struct flag settings_flags[] = {
    {"base-url", FLAG_STRING, AT(base_url), "URL", "http://127.0.0.1:8000",
     .help = "the server, with or without /v1"},
    {"model", FLAG_STRING, AT(model), "NAME",
     .help = "the model to ask for (default: the server's first)"},
    {"api-key", FLAG_STRING, AT(api_key), "KEY", .help = "sent as a bearer token"},
    {"num-prompts", FLAG_INT, AT(num_prompts), "N", "100", .help = "requests to measure", .min = 1,
     .max = 1e7},
    {"num-warmups", FLAG_INT, AT(num_warmups), "N", "2",
     .help = "requests to send first and leave out of the figures", .min = 0, .max = 1e7},
    {"concurrency", FLAG_INT, AT(concurrency), "N",
     .help = "the most requests in flight (default: 1, or 1000 with --request-rate)", .min = 1,
     .max = 50000, .alias = "max-concurrency"},
    {"request-rate", FLAG_REAL, AT(request_rate), "PER_SECOND",
     .help = "open loop: Poisson arrivals, timed from when each was due", .min = 1e-3, .max = 1e6},
    {"timeout", FLAG_REAL, AT(timeout), "SECONDS", "600", .help = "the longest a request may take",
     .min = 1e-3, .max = 1e6},
    {"seed", FLAG_INT, AT(seed), "N",
     .help = "fixes prompts, pictures and arrivals (default: new for each run)", .min = 1,
     .max = 1e15},
    {"output-json", FLAG_STRING, AT(output_json), "FILE",
     .help = "also write the results as JSON; - prints only that"},
    {"workload", FLAG_CHOICE, AT(workload), "text|image|mixed", "text",
     .help = "whether none, all or some of the requests hold pictures"},
    {"input-len", FLAG_INT, AT(input_len), "WORDS", "128",
     .help = "a prompt's length; a word is about one token", .min = 1, .max = 1e7},
    {"max-tokens", FLAG_INT, AT(max_tokens), "N", "128", .help = "an answer's length", .min = 1,
     .max = 1e7, .alias = "output-len"},
    {"ignore-eos", FLAG_BOOL, AT(ignore_eos), NULL, "true",
     .help = "ask for exactly --max-tokens tokens"},
    {"temperature", FLAG_REAL, AT(temperature), "T", "0", .help = "the sampling temperature",
     .min = 0, .max = 2},
    {"images-per-request", FLAG_INT, AT(images_per_request), "N", "1",
     .help = "pictures in a request that has any", .min = 1, .max = 4096},
    {"image-size", FLAG_STRING, AT(image_size), "WxH", "512x512", .help = "each picture's size"},
    {"image-format", FLAG_CHOICE, AT(image_format), "jpeg|png", "jpeg",
     .help = "each picture's format"},
    {"image-share", FLAG_REAL, AT(image_share), "SHARE", "0.5",
     .help = "the part of a mixed workload that has pictures", .min = 0, .max = 1},
    {"distinct-images", FLAG_INT, AT(distinct_images), "N",
     .help = "make only this many pictures and repeat them (default: never repeat)", .min = 1,
     .max = 1e9},
    {"max-image-memory", FLAG_INT, AT(max_image_memory), "BYTES", "2GiB",
     .help = "refuse a run whose pictures take more than this", .min = 1, .max = 1e13},
    {0},
};

static bool read_side(const char **text, char end, int *side) {
    char *after;
    long value = strtol(*text, &after, 10);
    *side = (int)value;
    *text = after + 1;
    return *after == end && value >= MIN_SIDE && value <= MAX_SIDE;
}

enum status settings_complete(struct settings *s, struct error *err) {
    const char *size = s->image_size;
    if (!read_side(&size, 'x', &s->image_width) || !read_side(&size, '\0', &s->image_height))
        return error_set(err, ST_INVALID, "--image-size: '%s' is not WxH with sides from %d to %d",
                         s->image_size, MIN_SIDE, MAX_SIDE);
    if (s->workload != WORKLOAD_MIXED)
        s->image_share = s->workload == WORKLOAD_IMAGE;
    if (s->concurrency == 0)
        s->concurrency = s->request_rate > 0 ? OPEN_LOOP_CONCURRENCY : 1;
    /* A fixed default would let a second run measure the server's caches. */
    if (s->seed == 0)
        s->seed = 1 + (int64_t)(rng_at((uint64_t)time(NULL), (uint64_t)getpid()) % 1000000000);
    return ST_OK;
}

json_t *settings_json(const struct settings *s) {
    static const char *const workloads[] = {"text", "image", "mixed"};
    json_t *json = json_object();
    json_object_set_new(json, "model", json_string(s->model));
    json_object_set_new(json, "workload", json_string(workloads[s->workload]));
    json_object_set_new(json, "num_prompts", json_integer(s->num_prompts));
    json_object_set_new(json, "num_warmups", json_integer(s->num_warmups));
    json_object_set_new(json, "concurrency", json_integer(s->concurrency));
    json_object_set_new(json, "request_rate",
                        s->request_rate > 0 ? json_real(s->request_rate) : json_null());
    json_object_set_new(json, "seed", json_integer(s->seed));
    json_object_set_new(json, "input_len", json_integer(s->input_len));
    json_object_set_new(json, "max_tokens", json_integer(s->max_tokens));
    json_object_set_new(json, "ignore_eos", json_boolean(s->ignore_eos));
    json_object_set_new(json, "temperature", json_real(s->temperature));
    if (s->workload == WORKLOAD_TEXT)
        return json;
    json_object_set_new(json, "images_per_request", json_integer(s->images_per_request));
    json_object_set_new(json, "image_size", json_string(s->image_size));
    json_object_set_new(json, "image_format", json_string(picture_format_name(s->image_format)));
    json_object_set_new(json, "image_share", json_real(s->image_share));
    json_object_set_new(json, "distinct_images",
                        s->distinct_images ? json_integer(s->distinct_images) : json_null());
    return json;
}
