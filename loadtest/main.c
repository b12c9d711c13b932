/* tessera-loadtest: measures any server that speaks OpenAI's chat API. */
#include <curl/curl.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "loadtest/html.h"
#include "loadtest/measure.h"
#include "loadtest/report.h"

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

static bool is_stdout(const char *path) {
    return path && strcmp(path, "-") == 0;
}

static void json_write(const json_t *report, FILE *out) {
    json_dumpf(report, out, JSON_INDENT(2) | JSON_REAL_PRECISION(7));
    fputc('\n', out);
}

/* Mode "a" with nothing to write tries the path, so that a long run is not lost to a wrong one. */
static enum status write_file(const char *path, void (*write)(const json_t *, FILE *),
                              const json_t *report, struct error *err) {
    if (!path)
        return ST_OK;
    FILE *out = is_stdout(path) ? stdout : fopen(path, report ? "w" : "a");
    if (out && report)
        write(report, out);
    if (!out || (ferror(out) | (out == stdout ? fflush(out) : fclose(out))))
        return error_set(err, report ? ST_IO : ST_INVALID, "cannot write %s: %s", path,
                         strerror(errno));
    return ST_OK;
}

static enum status write_files(const struct settings *s, const json_t *report, struct error *err) {
    TRY(write_file(s->output_json, json_write, report, err));
    return write_file(s->output_html, html_write, report, err);
}

static enum status judge(const json_t *report, struct error *err) {
    const json_t *search = json_object_get(report, "search");
    if (search && json_is_null(json_object_get(search, "max_request_rate")))
        return error_set(err, ST_UNAVAILABLE, "no rate that was tried is within the limits");
    double failed = report_number(report, "failed"), wrong = report_number(report, "wrong");
    double sent =
        failed + wrong + report_number(report, "completed") + report_number(report, "hung_up");
    if (wrong > 0)
        return error_set(err, ST_UNAVAILABLE, "of %.0f answers %.0f were wrong and %.0f failed",
                         sent, wrong, failed);
    if (failed > 0)
        return error_set(err, ST_UNAVAILABLE, "%.0f of %.0f requests failed", failed, sent);
    return ST_OK;
}

static enum status measure(const struct settings *s, struct client *client, struct error *err) {
    FILE *table = is_stdout(s->output_json) || is_stdout(s->output_html) ? NULL : stdout;
    json_t *report =
        s->find_max_rate ? measure_max_rate(s, client, table, err) : measure_once(s, client, err);
    if (!report)
        return err->code;
    if (table)
        report_print(report, table);
    enum status status = write_files(s, report, err);
    if (status == ST_OK)
        status = judge(report, err);
    json_decref(report);
    return status;
}

static enum status run(struct settings *s, struct error *err) {
    TRY(settings_complete(s, err));
    TRY(allow_connections(s->concurrency, err));
    TRY(write_files(s, NULL, err));
    struct client *client = client_new(s);
    char *model = s->model ? NULL : client_first_model(client, err);
    s->model = s->model ? s->model : model;
    enum status status = s->model ? measure(s, client, err) : err->code;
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
