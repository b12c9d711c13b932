#include "loadtest/settings.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/rng.h"

#define AT(field) offsetof(struct settings, field)

enum { PROMPTS = 100, TRIAL_PROMPTS = 20, TRIAL_SECONDS = 20, TURNS = 10 };
enum { OPEN_LOOP_CONCURRENCY = 1000, SOAK_CONCURRENCY = 64, MIN_SIDE = 8, MAX_SIDE = 16384 };

const char *const limit_keys[LIMITS] = {"ttft_ms", "itl_ms", "tpot_ms", "e2el_ms"};

const struct flag settings_flags[] = {
    {"base-url", FLAG_STRING, AT(base_url), "URL", "http://127.0.0.1:8000",
     .help = "the server, with or without /v1"},
    {"model", FLAG_STRING, AT(model), "NAME",
     .help = "the model to ask for (default: the server's first)"},
    {"api-key", FLAG_STRING, AT(api_key), "KEY", .help = "sent as a bearer token"},
    {"num-prompts", FLAG_INT, AT(num_prompts), "N",
     .help = "requests to measure (default: 100, or all of --replay)", .min = 1,
     .max = MAX_PROMPTS},
    {"duration", FLAG_REAL, AT(duration), "SECONDS",
     .help = "go on sending for at least this long; in a search, each trial's length (20)",
     .min = 1e-3, .max = 1e7},
    {"num-warmups", FLAG_INT, AT(num_warmups), "N", "2",
     .help = "requests to send first and leave out of the figures", .min = 0, .max = 1e7},
    {"concurrency", FLAG_INT, AT(concurrency), "N",
     .help = "the most requests in flight (default: 1; 64 with --soak; 1000 in an open loop)",
     .min = 1, .max = 50000, .alias = "max-concurrency"},
    {"request-rate", FLAG_REAL, AT(request_rate), "PER_SECOND",
     .help = "open loop: Poisson arrivals, timed from when each was due", .min = 1e-3,
     .max = MAX_REQUEST_RATE},
    {"timeout", FLAG_REAL, AT(timeout), "SECONDS", "600", .help = "the longest a request may take",
     .min = 1e-3, .max = 1e6},
    {"seed", FLAG_INT, AT(seed), "N",
     .help = "fixes prompts, pictures and arrivals (default: new for each run)", .min = 1,
     .max = 1e15},
    {"output-json", FLAG_STRING, AT(output_json), "FILE",
     .help = "also write the results as JSON; - prints only that"},
    {"output-html", FLAG_STRING, AT(output_html), "FILE",
     .help = "also write the results as a page with plots"},
    {"hang-up-share", FLAG_REAL, AT(hang_up_share), "SHARE", "0",
     .help = "the part of the clients that leave while sending, waiting or reading", .min = 0,
     .max = 1},
    {"soak", FLAG_BOOL, AT(soak), .help = "question the colour model and check every answer"},
    {"replay", FLAG_STRING, AT(replay), "FILE",
     .help = "send the requests in this file, one JSON object a line"},
    {"find-max-rate", FLAG_BOOL, AT(find_max_rate),
     .help = "search from --request-rate (1) for the highest rate within the limits below"},
    {"max-ttft-ms", FLAG_REAL, AT(limit_ms[LIMIT_TTFT]), "MS",
     .help = "the limit on the time to the first token", .min = 1e-3, .max = 1e9},
    {"max-itl-ms", FLAG_REAL, AT(limit_ms[LIMIT_ITL]), "MS",
     .help = "the limit on the time between tokens", .min = 1e-3, .max = 1e9},
    {"max-tpot-ms", FLAG_REAL, AT(limit_ms[LIMIT_TPOT]), "MS",
     .help = "the limit on a request's time per output token", .min = 1e-3, .max = 1e9},
    {"max-e2el-ms", FLAG_REAL, AT(limit_ms[LIMIT_E2E]), "MS",
     .help = "the limit on a whole request's time", .min = 1e-3, .max = 1e9},
    {"percentile", FLAG_CHOICE, AT(percentile), "50|90|99", "99",
     .help = "the percentile that the limits apply to"},
    {"workload", FLAG_CHOICE, AT(workload), "text|image|mixed|chat|agent", "text",
     .help = "pictures in none, all or some of the requests; or conversations about one picture, "
             "or with a new screenshot in each turn"},
    {"turns", FLAG_INT, AT(turns), "N", .help = "requests in a conversation (default: 10)",
     .min = 1, .max = 1000},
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
     .help = "refuse a run whose pictures, or replayed file, take more than this", .min = 1,
     .max = 1e13},
    {0},
};

static bool read_side(const char **text, char end, int *side) {
    char *after;
    long value = strtol(*text, &after, 10);
    *side = (int)value;
    *text = after + 1;
    return *after == end && value >= MIN_SIDE && value <= MAX_SIDE;
}

static bool converses(const struct settings *s) {
    return s->workload == WORKLOAD_CHAT || s->workload == WORKLOAD_AGENT;
}

static enum status check_modes(const struct settings *s, struct error *err) {
    if (s->soak + (s->replay != NULL) + (s->workload != WORKLOAD_TEXT) > 1)
        return error_set(err, ST_INVALID, "give only one of --soak, --replay and --workload");
    if (s->turns && !converses(s))
        return error_set(err, ST_INVALID, "--turns needs --workload chat or agent");
    if (converses(s) && (s->request_rate > 0 || s->find_max_rate))
        return error_set(err, ST_INVALID,
                         "--request-rate and --find-max-rate do not go with conversations, where "
                         "each turn waits for the last");
    for (size_t i = 0; i < LIMITS; i++)
        if (s->limit_ms[i] > 0 && !s->find_max_rate)
            return error_set(err, ST_INVALID, "a latency limit needs --find-max-rate");
    if (s->find_max_rate && s->limit_ms[LIMIT_TTFT] == 0 && s->limit_ms[LIMIT_E2E] == 0)
        return error_set(err, ST_INVALID,
                         "--find-max-rate needs --max-ttft-ms or --max-e2el-ms, since no other "
                         "limit sees a growing queue");
    if (s->duration > 0 && !s->find_max_rate && s->workload != WORKLOAD_TEXT && !s->distinct_images)
        return error_set(err, ST_INVALID,
                         "--duration needs --distinct-images, since pictures are made beforehand");
    return ST_OK;
}

static void fill_defaults(struct settings *s) {
    if (s->find_max_rate) {
        s->request_rate = s->request_rate > 0 ? s->request_rate : 1;
        s->duration = s->duration > 0 ? s->duration : TRIAL_SECONDS;
        s->num_prompts = s->num_prompts ? s->num_prompts : TRIAL_PROMPTS;
    }
    if (s->num_prompts == 0 && !s->replay)
        s->num_prompts = s->duration > 0 ? 1 : PROMPTS;
    if (s->workload != WORKLOAD_MIXED)
        s->image_share = s->workload != WORKLOAD_TEXT;
    if (s->turns == 0)
        s->turns = converses(s) ? TURNS : 1;
    if (s->concurrency == 0 && s->request_rate > 0)
        s->concurrency = OPEN_LOOP_CONCURRENCY;
    if (s->concurrency == 0)
        s->concurrency = s->soak ? SOAK_CONCURRENCY : 1;
    /* A fixed default would let a second run measure the server's caches. */
    if (s->seed == 0)
        s->seed = 1 + (int64_t)(rng_at((uint64_t)time(NULL), (uint64_t)getpid()) % 1000000000);
}

enum status settings_complete(struct settings *s, struct error *err) {
    const char *size = s->image_size;
    if (!read_side(&size, 'x', &s->image_width) || !read_side(&size, '\0', &s->image_height))
        return error_set(err, ST_INVALID, "--image-size: '%s' is not WxH with sides from %d to %d",
                         s->image_size, MIN_SIDE, MAX_SIDE);
    TRY(check_modes(s, err));
    fill_defaults(s);
    return ST_OK;
}

const char *settings_percentile(const struct settings *s) {
    static const char *const keys[] = {"p50", "p90", "p99"};
    return keys[s->percentile];
}

json_t *settings_json(const struct settings *s, size_t count) {
    static const char *const workloads[] = {"text", "image", "mixed", "chat", "agent"};
    json_t *json = json_object();
    json_object_set_new(json, "model", json_string(s->model));
    json_object_set_new(json, "workload",
                        json_string(s->soak     ? "soak"
                                    : s->replay ? "replay"
                                                : workloads[s->workload]));
    json_object_set_new(json, "num_prompts", json_integer((json_int_t)count));
    json_object_set_new(json, "duration", s->duration > 0 ? json_real(s->duration) : json_null());
    json_object_set_new(json, "num_warmups", json_integer(s->num_warmups));
    json_object_set_new(json, "concurrency", json_integer(s->concurrency));
    json_object_set_new(json, "request_rate",
                        s->request_rate > 0 ? json_real(s->request_rate) : json_null());
    json_object_set_new(json, "seed", json_integer(s->seed));
    json_object_set_new(json, "hang_up_share", json_real(s->hang_up_share));
    if (s->soak || s->replay)
        return json;
    json_object_set_new(json, "input_len", json_integer(s->input_len));
    json_object_set_new(json, "max_tokens", json_integer(s->max_tokens));
    json_object_set_new(json, "ignore_eos", json_boolean(s->ignore_eos));
    json_object_set_new(json, "temperature", json_real(s->temperature));
    if (s->workload == WORKLOAD_TEXT)
        return json;
    if (converses(s))
        json_object_set_new(json, "turns", json_integer(s->turns));
    json_object_set_new(json, "images_per_request", json_integer(s->images_per_request));
    json_object_set_new(json, "image_size", json_string(s->image_size));
    json_object_set_new(json, "image_format", json_string(picture_format_name(s->image_format)));
    json_object_set_new(json, "image_share", json_real(s->image_share));
    json_object_set_new(json, "distinct_images",
                        s->distinct_images ? json_integer(s->distinct_images) : json_null());
    return json;
}
