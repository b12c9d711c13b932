/* tessera-loadtest: measures any server that speaks OpenAI's chat API. */
#include <curl/curl.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "loadtest/phase.h"

/* Otherwise the surplus connections would fail here, and be reported as the server's errors. */
static enum status allow_connections(int64_t count, struct error *err) {
    enum { OTHER_FILES = 16 };
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files) != 0 || (rlim_t)count + OTHER_FILES > files.rlim_cur)
        return error_set(err, ST_TOO_LARGE, "--concurrency is past the limit of %ju open files",
                         (uintmax_t)files.rlim_max);
    return ST_OK;
}

static enum status warm_up(const struct settings *s, const struct workload *workload,
                           struct client *client, struct error *err) {
    struct phase phase = {"Warming up", 0, (size_t)s->num_warmups, (size_t)s->concurrency, false};
    struct results results = {0};
    phase_run(&phase, workload, client, &results);
    enum status status = ST_OK;
    void *first = json_object_iter(results.error_messages);
    if (first)
        status = error_set(err, ST_UNAVAILABLE, "a warm-up request failed with %s: %s",
                           json_object_iter_key(first),
                           json_string_value(json_object_iter_value(first)));
    results_free(&results);
    return status;
}

static enum status write_report(const struct settings *s, struct results *results,
                                struct error *err) {
    json_t *report = results_json(results);
    json_object_set_new(report, "settings", settings_json(s));
    bool only_json = s->output_json && strcmp(s->output_json, "-") == 0;
    if (!only_json) {
        printf("Model       %s\nSeed        %jd\n", s->model, (intmax_t)s->seed);
        results_print(report, stdout);
    }
    size_t style = JSON_INDENT(2) | JSON_REAL_PRECISION(7);
    bool failed = only_json ? json_dumpf(report, stdout, style) || puts("") < 0 || fflush(stdout)
                            : s->output_json && json_dump_file(report, s->output_json, style);
    if (failed)
        error_set(err, ST_IO, "cannot write %s: %s", s->output_json, strerror(errno));
    json_decref(report);
    return failed ? ST_IO : ST_OK;
}

static enum status measure(const struct settings *s, const struct workload *workload,
                           struct client *client, struct error *err) {
    TRY(warm_up(s, workload, client, err));
    struct phase phase = {"Measuring", (size_t)s->num_warmups, (size_t)s->num_prompts,
                          (size_t)s->concurrency, s->request_rate > 0};
    struct results results = {0};
    phase_run(&phase, workload, client, &results);
    enum status status = write_report(s, &results, err);
    if (status == ST_OK && results.failed)
        status = error_set(err, ST_UNAVAILABLE, "%zu of %zu requests failed", results.failed,
                           phase.count);
    results_free(&results);
    return status;
}

static enum status run(struct settings *s, struct error *err) {
    TRY(settings_complete(s, err));
    TRY(allow_connections(s->concurrency, err));
    struct client *client = client_new(s);
    char *model = s->model ? NULL : client_first_model(client, err);
    s->model = s->model ? s->model : model;
    struct workload *workload = s->model ? workload_new(s, err) : NULL;
    enum status status = workload ? measure(s, workload, client, err) : err->code;
    workload_free(workload);
    client_free(client);
    free(model);
    return status;
}

int main(int argc, char **argv) {
    struct settings settings = {0};
    struct flag_group group = {"Options", settings_flags, &settings};
    struct command command = {.name = "tessera-loadtest",
                              .summary = "Measures a server that speaks OpenAI's chat API.",
                              .groups = &group,
                              .n_groups = 1,
                              .operand = "base-url"};
    flags_parse_or_exit(&command, argc, argv);
    signal(SIGPIPE, SIG_IGN);
    curl_global_init(CURL_GLOBAL_DEFAULT);
    struct error err = {0};
    enum status status = run(&settings, &err);
    curl_global_cleanup();
    if (status == ST_OK)
        return 0;
    fflush(stdout);
    fprintf(stderr, "%s: %s\n", command.name, err.text);
    return status == ST_INVALID || status == ST_TOO_LARGE ? 2 : 1;
}
