#include "deploy/probe.h"

#include <stdlib.h>
#include <string.h>

#include "deploy/private_cluster.h"
#include "deploy/probe_report.h"
#include "deploy/pull.h"
#include "deploy/router_client.h"
#include "deploy/swatch.h"
#include "lib/base/base64.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/options/device.h"
#include "lib/options/worker.h"

struct probe {
    const char *question, *url, *api_key;
    const char *image, *solid, *halves, *size;
    bool none;
    const char *expect_ids, *mm_processor_kwargs, *chat_template_kwargs;
    int64_t max_tokens;
    double timeout;

    const char *model, *revision;
    struct device_options device;
    struct worker_options worker;

    json_t *request, *expected;
    json_t *images; /* the picture's data URL, if there is one */
};

#define AT(field) offsetof(struct probe, field)

static const struct flag probe_flags[] = {
    {"question", FLAG_STRING, AT(question), "QUESTION", .help = "what to ask"},
    {"url", FLAG_STRING, AT(url), "URL", .help = "a running router, in place of MODEL"},
    {"api-key", FLAG_STRING, AT(api_key), "KEY", .help = "that router's key"},
    {"image", FLAG_STRING, AT(image), "FILE", .help = "ask about this picture"},
    {"solid", FLAG_STRING, AT(solid), "COLOUR", .help = "ask about a picture of one colour"},
    {"halves", FLAG_STRING, AT(halves), "LEFT:RIGHT", .help = "ask about a picture of two colours"},
    {"none", FLAG_BOOL, AT(none), .help = "ask without a picture"},
    {"size", FLAG_STRING, AT(size), "WxH", .help = "of --solid or --halves (default: 512x512)"},
    {"expect-ids", FLAG_STRING, AT(expect_ids), "FILE",
     .help = "compare with these token ids: the prompt's, and then any of the answer's"},
    {"max-tokens", FLAG_INT, AT(max_tokens), "N", "64", .help = "the longest answer", .min = 1,
     .max = 1 << 20},
    {"mm-processor-kwargs", FLAG_STRING, AT(mm_processor_kwargs), "JSON",
     .help = "image settings for the request"},
    {"chat-template-kwargs", FLAG_STRING, AT(chat_template_kwargs), "JSON",
     .help = "template variables for the request"},
    {"timeout", FLAG_REAL, AT(timeout), "SECONDS", "600", .help = "how long to wait for a reply",
     .min = 0.1, .max = 86400},
    {0},
};

static const struct flag model_flags[] = {
    {"model", FLAG_STRING, AT(model), "MODEL",
     .help = "start a cluster of this model, just for this"},
    {"revision", FLAG_STRING, AT(revision), "REV", "main", .help = "its branch, tag or commit"},
    {0},
};

/* Leaves the file empty for --none. */
static enum status get_picture(const struct probe *p, struct buf *file, struct error *err) {
    const char *size = p->size ? p->size : "512x512";
    if ((p->image != NULL) + (p->solid != NULL) + (p->halves != NULL) + p->none != 1)
        return error_set(err, ST_INVALID, "give one of --image, --solid, --halves and --none");
    if (p->size && !p->solid && !p->halves)
        return error_set(err, ST_INVALID, "--size is only for --solid and --halves");
    if (p->solid)
        return swatch_make(p->solid, p->solid, size, file, err);
    if (!p->halves)
        return p->image ? file_read(p->image, file, err) : ST_OK;
    const char *colon = strchr(p->halves, ':');
    if (!colon)
        return error_set(err, ST_INVALID, "--halves: '%s' is not LEFT:RIGHT", p->halves);
    char *left = xmemdup(p->halves, (size_t)(colon - p->halves));
    enum status status = swatch_make(left, colon + 1, size, file, err);
    free(left);
    return status;
}

static enum status add_picture(const struct probe *p, json_t *parts, struct error *err) {
    struct buf file = {0}, url = {0};
    enum status status = get_picture(p, &file, err);
    if (status == ST_OK && !p->none) {
        buf_puts(&url, "data:image/png;base64,"); /* the router goes by the bytes, not the label */
        base64_encode(&url, file.data, file.len);
        json_array_append_new(
            parts, json_pack("{ss s{ss}}", "type", "image_url", "image_url", "url", url.data));
        json_array_append_new(p->images, json_string(url.data));
    }
    buf_free(&file);
    buf_free(&url);
    return status;
}

static enum status add_object(json_t *request, const char *key, const char *text,
                              struct error *err) {
    if (text && json_object_set_new(request, key, json_loads(text, 0, NULL)) != 0)
        return error_set(err, ST_INVALID, "%s: '%s' is not JSON", key, text);
    return ST_OK;
}

static enum status prepare(struct probe *p, struct error *err) {
    if (!p->question || (!p->model && !p->url))
        return error_set(err, ST_INVALID, "give MODEL or --url, and a question");
    json_t *parts = json_array();
    p->images = json_array();
    p->request = json_pack("{s[{ss so}] sI si sb}", "messages", "role", "user", "content", parts,
                           "max_tokens", (json_int_t)p->max_tokens, "temperature", 0,
                           "return_token_ids", true);
    /* A probe that a cache answered would say nothing of the encoders. */
    json_object_set_new(p->request, "cache_salt", json_sprintf("probe %ju", (uintmax_t)clock_ns()));
    TRY(add_picture(p, parts, err));
    if (json_array_append_new(parts, json_pack("{ss ss}", "type", "text", "text", p->question)))
        return error_set(err, ST_INVALID, "the question is not UTF-8");
    TRY(add_object(p->request, "mm_processor_kwargs", p->mm_processor_kwargs, err));
    TRY(add_object(p->request, "chat_template_kwargs", p->chat_template_kwargs, err));
    return p->expect_ids ? probe_read_ids(p->expect_ids, &p->expected, err) : ST_OK;
}

static enum status chat(const struct probe *p, const struct router_client *client,
                        struct error *err) {
    json_t *plan = NULL, *completion = NULL;
    enum status status = router_client_call(client, "/tokenize", p->request, &plan, err);
    uint64_t sent = clock_ns();
    if (status == ST_OK) {
        probe_report_plan(plan);
        status = router_client_call(client, "/v1/chat/completions", p->request, &completion, err);
    }
    if (status == ST_OK) {
        probe_report_answer(completion, http_header(client->http, "Server-Timing"),
                            clock_seconds(clock_ns() - sent) * 1e3);
        if (p->expected && !probe_report_ids(p->expected, completion))
            status = error_set(err, ST_INVALID, "the ids differ from %s", p->expect_ids);
    }
    json_decref(completion);
    json_decref(plan);
    return status;
}

/* d3 writes no text, so it gets the question as one of yes or no. */
static enum status decide(const struct probe *p, const struct router_client *client,
                          struct error *err) {
    if (p->expect_ids || p->mm_processor_kwargs || p->chat_template_kwargs)
        return error_set(err, ST_INVALID,
                         "--expect-ids, --mm-processor-kwargs and --chat-template-kwargs are not "
                         "for a decision model");
    json_t *reply = NULL,
           *request = json_pack("{sO s{s{ss ss}}}", "images", p->images, "questions", "probe",
                                "type", "noul", "instructions", p->question);
    uint64_t sent = clock_ns();
    enum status status = router_client_call(client, "/v1/systemone", request, &reply, err);
    const json_t *answer = json_object_get(json_object_get(reply, "answers"), "probe");
    const char *failure = json_string_value(json_object_get(answer, "message"));
    if (failure)
        status = error_set(err, ST_INVALID, "%s", failure);
    if (status == ST_OK)
        probe_report_decision(reply, answer, http_header(client->http, "Server-Timing"),
                              clock_seconds(clock_ns() - sent) * 1e3);
    json_decref(reply);
    json_decref(request);
    return status;
}

static enum status ask(const struct probe *p, const char *url, struct error *err) {
    struct router_client client = router_client_open(url, p->api_key, p->timeout);
    json_t *model = router_client_decision_model(&client);
    enum status status =
        json_says(model, "contract", "d3") ? decide(p, &client, err) : chat(p, &client, err);
    fflush(stdout);
    json_decref(model);
    router_client_close(&client);
    return status;
}

static enum status ask_privately(const struct probe *p, struct error *err) {
    /* Here and not in the quiet cluster, so that a long download shows its progress. */
    char *dir = NULL;
    TRY(pull_if_needed(p->model, p->revision, p->device.load_format != LOAD_DUMMY, &dir, err));
    free(dir);
    setenv("TESSERA_MODEL", p->model, 1);
    struct private_cluster cluster;
    TRY(private_cluster_start(&cluster, err));
    enum status status = ask(p, cluster.url, err);
    private_cluster_stop(&cluster);
    return status;
}

/* The parser takes one bare argument, so a leading one is set aside first. */
static enum status parse(struct probe *p, int argc, char **argv, struct error *err) {
    const struct flag_group groups[] = {
        {"Probe", probe_flags, p},
        {"With MODEL", model_flags, p},
        {"With MODEL: the device", device_flags, &p->device},
        {"With MODEL: the worker", worker_flags, &p->worker},
    };
    const struct command command = {
        .name = "tessera probe",
        .summary =
            "  tessera probe (MODEL | --url URL)\n"
            "      (--image FILE | --solid COLOUR | --halves LEFT:RIGHT | --none) QUESTION\n\n"
            "Sends one question through a cluster, and prints what the prompt became, each\n"
            "stage's time and the answer. A d3 decision model answers yes or no.",
        .groups = groups,
        .n_groups = COUNT_OF(groups),
        .operand = "question",
        .export_given = true,
    };
    const char *first = argc > 1 && argv[1][0] != '-' ? argv[1] : NULL;
    flags_parse_or_exit(&command, argc - (first != NULL), argv + (first != NULL));
    if (first && p->url && p->question)
        return error_set(err, ST_INVALID, "give MODEL or --url, not both");
    if (first)
        *(p->question ? &p->model : &p->question) = first;
    return ST_OK;
}

int probe_main(int argc, char **argv) {
    struct probe p = {0};
    struct error err;
    int exit_status = 0;
    log_init("probe", LOG_LEVEL_INFO);
    if (parse(&p, argc, argv, &err) != ST_OK || prepare(&p, &err) != ST_OK)
        exit_status = 2;
    else if ((p.url ? ask(&p, p.url, &err) : ask_privately(&p, &err)) != ST_OK)
        exit_status = 1;
    if (exit_status)
        fprintf(stderr, "tessera probe: %s\n", err.text);
    json_decref(p.request);
    json_decref(p.expected);
    json_decref(p.images);
    return exit_status;
}
