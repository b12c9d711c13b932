#include "deploy/serve.h"

#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "deploy/child.h"
#include "deploy/greeting.h"
#include "deploy/http.h"
#include "deploy/pull.h"
#include "deploy/supervisor.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/hub.h"
#include "lib/options/common.h"
#include "lib/options/device.h"
#include "lib/options/encoder.h"
#include "lib/options/router.h"
#include "lib/options/worker.h"

struct serve {
    int64_t encoders, workers;
    bool small_pictures;
    struct common_options common;
    struct device_options device;
    struct router_options router;
    struct encoder_options encoder;
    struct worker_options worker;

    int64_t encoder_bytes; /* on a GPU, for each */
    uint64_t started_ns;
    char *url_file;    /* where the router writes its URL */
    char *url;         /* NULL until it has */
    struct http *http; /* likewise */
};

static const struct flag serve_flags[] = {
    {"encoders", FLAG_INT, offsetof(struct serve, encoders), "N", "1",
     .help = "encoder processes; a text-only model gets none", .min = 0, .max = 64},
    {"workers", FLAG_INT, offsetof(struct serve, workers), "N", "1",
     .help = "worker processes, each with a copy of the model", .min = 1, .max = 64},
    {"small-pictures", FLAG_BOOL, offsetof(struct serve, small_pictures),
     .help = "shrink pictures to about 512x512, which a CPU answers in seconds, unless "
             "--mm-processor-kwargs is given"},
    {0},
};

/* Each family has its own word for it. */
static const struct {
    const char *model_type, *kwargs;
} small_picture_settings[] = {
    {"cohere2_vision", "{\"max_patches\": 1}"},  {"idefics3", "{\"do_image_splitting\": false}"},
    {"minicpmv4_6", "{\"max_slice_nums\": 1}"},  {"qwen3_5", "{\"max_pixels\": 262144}"},
    {"minicpmv4_7", "{\"max_slice_nums\": 1}"},  {"qwen3_5", "{\"max_pixels\": 262144}"},
    {"qwen3_5_moe", "{\"max_pixels\": 262144}"}, {"smolvlm", "{\"do_image_splitting\": false}"},
};

static bool says(const json_t *object, const char *key, const char *value) {
    const char *text = json_string_value(json_object_get(object, key));
    return text && strcmp(text, value) == 0;
}

/* A config that cannot be read is left for the members to refuse. */
static void shrink_pictures(const char *dir) {
    json_t *config;
    json_read_file(dir, "config.json", &config, &(struct error){0});
    for (size_t i = 0; i < COUNT_OF(small_picture_settings); i++) {
        const char *kwargs = small_picture_settings[i].kwargs;
        if (says(config, "model_type", small_picture_settings[i].model_type)) {
            log_info("pictures are kept small, for speed: --mm-processor-kwargs '%s'", kwargs);
            setenv("TESSERA_MM_PROCESSOR_KWARGS", kwargs, 1);
        }
    }
    json_decref(config);
}

static enum status find_model(const struct serve *s, struct error *err) {
    const char *model = s->common.model;
    char *dir = NULL;
    TRY(pull_if_needed(model, s->common.revision, s->device.load_format != LOAD_DUMMY, &dir, err));
    /* A member that restarts must load the same commit, though a later pull moves the branch. */
    if (!hub_is_path(model))
        setenv("TESSERA_REVISION", strrchr(dir, '/') + 1, 1);
    if (s->small_pictures && !s->router.mm_processor_kwargs)
        shrink_pictures(dir);
    free(dir);
    return ST_OK;
}

static enum status size_encoders(struct serve *s, struct error *err) {
    struct buf out = {0};
    enum status status =
        child_run((char *[]){"tessera-encoder", "--print-gpu-bytes", NULL}, &out, err);
    char *text = buf_take(&out), *end;
    s->encoder_bytes = strtoll(text, &end, 10);
    if (status == ST_OK && (end == text || s->encoder_bytes < 0))
        status = error_set(err, ST_INTERNAL, "tessera-encoder gave '%s' as its size", text);
    free(text);
    TRY(status);
    if (s->encoder_bytes == 0)
        s->encoders = 0;
    else if (s->encoders == 0)
        return error_set(err, ST_INVALID, "--encoders: %s takes pictures and needs at least one",
                         s->common.model);
    return ST_OK;
}

static struct job member_job(const struct serve *s, const char *role, int64_t index) {
    const char *prefix = s->worker.member_id;
    return (struct job){role,
                        {xasprintf("tessera-%s", role),
                         xasprintf("--member-id=%s%s%s-%" PRId64, prefix ? prefix : "",
                                   prefix ? "-" : "", role, index)}};
}

/* Every flag that was given reaches the children in the environment; these override it. */
static void plan_jobs(const struct serve *s, struct job *jobs) {
    *jobs++ = (struct job){"router",
                           {xstrdup("tessera-router"), xasprintf("--url-file=%s", s->url_file)}};
    for (int64_t i = 0; i < s->encoders; i++)
        *jobs++ = member_job(s, "encoder", i);
    int64_t reserved = s->worker.gpu_memory_reserved + s->encoders * s->encoder_bytes;
    for (int64_t i = 0; i < s->workers; i++, jobs++) {
        *jobs = member_job(s, "worker", i);
        jobs->argv[2] = xasprintf("--gpu-memory-utilization=%.9g",
                                  s->worker.gpu_memory_utilization / (double)s->workers);
        jobs->argv[3] = xasprintf("--gpu-memory-reserved=%" PRId64, CEIL_DIV(reserved, s->workers));
    }
}

static bool learn_url(struct serve *s) {
    struct buf text = {0};
    if (file_read(s->url_file, &text, &(struct error){0}) != ST_OK || !strchr(text.data, ':') ||
        text.data[text.len - 1] != '\n') {
        buf_free(&text);
        return false;
    }
    text.data[text.len - 1] = '\0';
    s->url = buf_take(&text);
    s->http = http_new(s->url, s->router.api_key, 1);
    /* A router that restarts must keep the port that `--port 0` found. */
    setenv("TESSERA_PORT", strrchr(s->url, ':') + 1, 1);
    return true;
}

/* NULL unless the router answers with 200. */
static json_t *ask_router(const struct serve *s, const char *route) {
    char *url = xasprintf("%s%s", s->url, route);
    json_t *reply = NULL;
    http_get_json(s->http, url, &reply, &(struct error){0});
    free(url);
    return reply;
}

static bool is_whole(const struct serve *s) {
    json_t *health = ask_router(s, "/health"), *member;
    json_t *cluster = says(health, "status", "healthy") ? ask_router(s, "/v1/cluster") : NULL;
    int64_t ready = 0;
    size_t i;
    json_array_foreach(json_object_get(cluster, "members"), i, member) {
        ready += says(member, "state", "ready");
    }
    json_decref(cluster);
    json_decref(health);
    return ready >= s->encoders + s->workers;
}

static void write_url_file(const char *path, const char *url) {
    FILE *file = fopen(path, "we");
    if (file)
        fprintf(file, "%s\n", url);
    if (!file || fclose(file) != 0)
        log_warning("cannot write %s: %s", path, strerror(errno));
}

static bool announce_if_ready(void *context) {
    struct serve *s = context;
    if ((!s->url && !learn_url(s)) || !is_whole(s))
        return false;
    if (s->router.url_file)
        write_url_file(s->router.url_file, s->url);
    greeting_print(s->url, s->encoders > 0, s->router.api_key != NULL,
                   clock_seconds(clock_ns() - s->started_ns));
    http_free(s->http);
    s->http = NULL;
    return true;
}

static enum status run_in(struct serve *s, const char *dir, struct error *err) {
    if (!s->common.router) {
        char *address = xasprintf("ipc://%s/router", dir);
        setenv("TESSERA_ROUTER", address, 1);
        free(address);
    }
    s->url_file = xasprintf("%s/url", dir);
    size_t n_jobs = (size_t)(1 + s->encoders + s->workers);
    struct job *jobs = xcalloc(n_jobs, sizeof *jobs);
    plan_jobs(s, jobs);
    struct supervision plan = {jobs, n_jobs, s->router.shutdown_timeout, announce_if_ready, s};
    enum status status = supervisor_run(&plan, err);
    for (size_t i = 0; i < n_jobs; i++)
        for (char **arg = jobs[i].argv; *arg; arg++)
            free(*arg);
    free(jobs);
    if (s->http)
        http_free(s->http);
    free(s->url);
    free(s->url_file);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static enum status serve(struct serve *s, struct error *err) {
    TRY(find_model(s, err));
    s->started_ns = clock_ns();
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, no exit status would reach us */
    TRY(size_encoders(s, err));

    supervisor_hold_signals();
    const char *tmp = getenv("TMPDIR");
    char *dir = xasprintf("%s/tessera-XXXXXX", tmp && *tmp == '/' ? tmp : "/tmp");
    enum status status;
    if (mkdtemp(dir)) {
        status = run_in(s, dir, err);
        nftw(dir, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    } else {
        status = error_set(err, ST_IO, "cannot create %s: %s", dir, strerror(errno));
    }
    free(dir);
    return status;
}

int serve_main(int argc, char **argv) {
    struct serve s = {0};
    const struct flag_group groups[] = {
        {"Cluster", common_flags, &s.common}, {"Launcher", serve_flags, &s},
        {"Device", device_flags, &s.device},  {"Router", router_flags, &s.router},
        {"Workers", worker_flags, &s.worker}, {"Encoders", encoder_flags, &s.encoder},
    };
    const struct command command = {
        .name = "tessera serve",
        .summary =
            "Serves a model from this machine: pulls it if need be, starts a router, "
            "encoders\nand workers, and restarts any that die. SIGTERM or Ctrl-C stops them.",
        .groups = groups,
        .n_groups = COUNT_OF(groups),
        .operand = "model",
        .export_given = true,
    };
    flags_parse_or_exit(&command, argc, argv);
    if (!s.common.model) {
        fputs("tessera serve: name a model (see --help)\n", stderr);
        return 2;
    }
    log_init("serve", s.common.log_level);
    struct error err;
    if (serve(&s, &err) == ST_OK)
        return 0;
    fprintf(stderr, "tessera serve: %s\n", err.text);
    return 1;
}
