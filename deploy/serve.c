#include "deploy/serve.h"

#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "deploy/greeting.h"
#include "deploy/jobs.h"
#include "deploy/pull.h"
#include "deploy/router_client.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/notify.h"
#include "lib/checkpoint/hub.h"
#include "lib/options/api_keys.h"

struct serve {
    struct serve_options o;
    struct api_keys keys;
    struct layout layout;
    struct job *jobs;
    size_t n_jobs;
    uint64_t started_ns;
    char *url_file;              /* where the router writes its URL */
    struct router_client router; /* empty until it has */
};

#define AT(field) offsetof(struct serve_options, field)

static const struct flag serve_flags[] = {
    {"encoders", FLAG_INT, AT(encoders), "N",
     .help = "encoder processes; a text-only model gets none (default: 1, or by --encoder-gpus)",
     .min = 0, .max = MAX_POOL},
    {"workers", FLAG_INT, AT(workers), "N",
     .help = "workers, each with a copy of the model (default: 1, or by --worker-gpus)", .min = 1,
     .max = MAX_POOL},
    {"encoder-gpus", FLAG_STRING, AT(encoder_gpus), "LIST",
     .help = "a GPU for each encoder, such as 2,3 (default: spare ones, or else the workers')"},
    {"worker-gpus", FLAG_STRING, AT(worker_gpus), "LIST",
     .help = "a GPU for each rank of each worker in turn, such as 0,1 (default: the largest)"},
    {"small-pictures", FLAG_BOOL, AT(small_pictures),
     .help = "shrink pictures to about 512x512, which a CPU answers in seconds, unless "
             "--mm-processor-kwargs is given"},
    {0},
};

/* Each family has its own word for it. */
static const struct {
    const char *model_type, *kwargs;
} small_picture_settings[] = {
    {"cohere2_vision", "{\"max_patches\": 1}"},     {"idefics3", "{\"do_image_splitting\": false}"},
    {"minicpmv4_6", "{\"max_slice_nums\": 1}"},     {"minicpmv4_7", "{\"max_slice_nums\": 1}"},
    {"qwen3_5", "{\"max_pixels\": 262144}"},        {"qwen3_5_moe", "{\"max_pixels\": 262144}"},
    {"smolvlm", "{\"do_image_splitting\": false}"},
};

/* A config that cannot be read is left for the members to refuse. */
static void shrink_pictures(const char *dir) {
    json_t *config;
    json_read_file(dir, "config.json", &config, &(struct error){0});
    for (size_t i = 0; i < COUNT_OF(small_picture_settings); i++) {
        const char *kwargs = small_picture_settings[i].kwargs;
        if (json_says(config, "model_type", small_picture_settings[i].model_type)) {
            log_info("pictures are kept small, for speed: --mm-processor-kwargs '%s'", kwargs);
            setenv("TESSERA_MM_PROCESSOR_KWARGS", kwargs, 1);
        }
    }
    json_decref(config);
}

static enum status find_model(const struct serve_options *s, struct error *err) {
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

static bool learn_url(struct serve *s) {
    struct buf text = {0};
    if (file_read(s->url_file, &text, &(struct error){0}) != ST_OK || !strchr(text.data, ':') ||
        text.data[text.len - 1] != '\n') {
        buf_free(&text);
        return false;
    }
    text.data[text.len - 1] = '\0';
    s->router = router_client_open(text.data, s->keys.first, 1);
    http_skip_verification(s->router.http);
    /* A router that restarts must keep the port that `--port 0` found. */
    setenv("TESSERA_PORT", strrchr(text.data, ':') + 1, 1);
    buf_free(&text);
    return true;
}

/* Members of other hosts may be there too, and stand in for none of ours. */
static bool is_whole(const struct serve *s) {
    json_t *health = NULL, *cluster = NULL, *member;
    struct error err;
    if (router_client_call(&s->router, "/health", NULL, &health, &err) == ST_OK &&
        json_says(health, "status", "healthy"))
        router_client_call(&s->router, "/v1/cluster", NULL, &cluster, &err);
    size_t ready = 0, i;
    json_array_foreach(json_object_get(cluster, "members"), i, member) {
        for (size_t k = 1; k < s->n_jobs; k++)
            ready += json_says(member, "id", s->jobs[k].member_id) &&
                     json_says(member, "state", "ready");
    }
    json_decref(cluster);
    json_decref(health);
    return ready + 1 >= s->n_jobs;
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
    if ((!s->router.base && !learn_url(s)) || !is_whole(s))
        return false;
    if (s->o.router.url_file)
        write_url_file(s->o.router.url_file, s->router.base);
    greeting_print(&s->router, s->layout.request.encoders > 0, s->keys.count > 0,
                   clock_seconds(clock_ns() - s->started_ns));
    router_client_close(&s->router);
    return true;
}

static enum status run_in(struct serve *s, const char *dir, struct error *err) {
    s->url_file = xasprintf("%s/url", dir);
    s->jobs = jobs_new(&s->o, &s->layout, dir, s->url_file, &s->n_jobs);
    double drain_seconds = s->o.router.shutdown_delay + s->o.router.shutdown_timeout;
    struct supervision plan = {s->jobs, s->n_jobs, drain_seconds, announce_if_ready, s};
    enum status status = supervisor_run(&plan, err);
    jobs_free(s->jobs, s->n_jobs);
    router_client_close(&s->router);
    free(s->url_file);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

/* It reaches the children as a variable, and they take an empty one for none. */
static enum status check_not_empty(const char *flag, const char *value, struct error *err) {
    return value && !*value ? error_set(err, ST_INVALID, "%s is empty", flag) : ST_OK;
}

static enum status serve(struct serve *s, struct error *err) {
    notify_disown();
    TRY(check_not_empty("--lora", s->o.common.lora, err));
    TRY(check_not_empty("--ssl-certfile", s->o.router.ssl_certfile, err));
    TRY(check_not_empty("--allowed-media-domains", s->o.router.allowed_media_domains, err));
    TRY(api_keys_load(&s->keys, &s->o.router, err));
    TRY(find_model(&s->o, err));
    s->started_ns = clock_ns();
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, no exit status would reach us */
    TRY(jobs_lay_out(&s->o, &s->layout, err));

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
    struct serve s = {.o = {.encoders = -1, .workers = -1}};
    const struct flag_group groups[] = {
        {"Cluster", common_flags, &s.o.common},
        {"Launcher", serve_flags, &s.o},
        {"Device", device_flags, &s.o.device},
        {"Router", router_flags, &s.o.router},
        {"Members", member_flags, &s.o.member},
        {"Members' own pages (encoders, then workers, take ports from this one on)", admin_flags,
         &s.o.member},
        {"Workers", worker_flags, &s.o.worker},
        {"Encoders", encoder_flags, &s.o.encoder},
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
    if (!s.o.common.model) {
        fputs("tessera serve: name a model (see --help)\n", stderr);
        return 2;
    }
    log_init("serve", s.o.common.log_level);
    struct error err;
    enum status status = serve(&s, &err);
    api_keys_free(&s.keys);
    if (status == ST_OK)
        return 0;
    fprintf(stderr, "tessera serve: %s\n", err.text);
    return 1;
}
