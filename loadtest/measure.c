#include "loadtest/measure.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "loadtest/phase.h"
#include "loadtest/pools.h"
#include "loadtest/search.h"

static enum status warm_up(const struct settings *s, const struct workload *workload,
                           struct client *client, struct error *err) {
    struct phase phase = {.title = "Warming up",
                          .count = (size_t)s->num_warmups,
                          .turns = 1,
                          .concurrency = (size_t)s->concurrency};
    struct results results = {0};
    phase_run(&phase, workload, client, &results);
    enum status status = ST_OK;
    void *first = json_object_iter(results.error_messages);
    if (results.wrong)
        status = error_set(err, ST_UNAVAILABLE,
                           "a warm-up answer was wrong, and --soak needs the colour model: %s",
                           json_string_value(json_array_get(results.wrong_answers, 0)));
    else if (first)
        status = error_set(err, ST_UNAVAILABLE, "a warm-up request failed with %s: %s",
                           json_object_iter_key(first),
                           json_string_value(json_object_iter_value(first)));
    results_free(&results);
    return status;
}

static json_t *measure_workload(const struct settings *s, const struct workload *workload,
                                struct client *client) {
    struct phase phase = {.title = "Measuring",
                          .first = (size_t)s->num_warmups,
                          .count = workload_count(workload),
                          .turns = (size_t)s->turns,
                          .seconds = s->duration,
                          .concurrency = (size_t)s->concurrency,
                          .open_loop = s->request_rate > 0};
    struct results results = {0};
    char *before = client_metrics(client);
    phase_run(&phase, workload, client, &results);
    char *after = client_metrics(client);
    json_t *report = results_json(&results);
    json_object_set_new(report, "pools", pools_json(before, after, results.seconds));
    json_object_set_new(report, "settings", settings_json(s, phase.count));
    results_free(&results);
    free(before);
    free(after);
    return report;
}

json_t *measure_once(const struct settings *s, struct client *client, struct error *err) {
    struct workload *workload = workload_new(s, err);
    json_t *report = NULL;
    if (workload && warm_up(s, workload, client, err) == ST_OK) {
        phase_catch_signals();
        report = measure_workload(s, workload, client);
    }
    workload_free(workload);
    return report;
}

/* Each has a seed of its own, or it would measure what the last one left in the server's caches. */
static json_t *run_trial(const struct settings *s, const struct search *search,
                         struct client *client, struct error *err) {
    struct settings trial = *s;
    trial.seed += search->trials;
    trial.request_rate = search->rate;
    trial.duration = 0;
    trial.num_prompts = (int64_t)MIN(ceil(search->rate * s->duration), MAX_PROMPTS);
    trial.num_prompts = MAX(trial.num_prompts, s->num_prompts);
    trial.num_warmups = search->trials ? 0 : s->num_warmups;
    return measure_once(&trial, client, err);
}

static json_t *search_json(const struct settings *s, const struct search *search, json_t *trials) {
    json_t *limits = json_object();
    for (size_t i = 0; i < LIMITS; i++)
        if (s->limit_ms[i] > 0)
            json_object_set_new(limits, limit_keys[i], json_real(s->limit_ms[i]));
    return json_pack("{s:o,s:b,s:s,s:o,s:O}", "max_request_rate",
                     search->passed > 0 ? json_real(search->passed) : json_null(), "bounded",
                     search->failed > 0, "percentile", settings_percentile(s), "limits", limits,
                     "trials", trials);
}

json_t *measure_max_rate(const struct settings *s, struct client *client, FILE *table,
                         struct error *err) {
    struct search search = {.rate = s->request_rate};
    json_t *best = NULL, *trials = json_array();
    while (search.rate > 0) {
        json_t *report = run_trial(s, &search, client, err);
        if (!report && best)
            fprintf(stderr, "The search ends early: %s\n", err->text);
        if (!report || phase_interrupted()) {
            if (report)
                error_set(err, ST_UNAVAILABLE, "stopped before the first trial ended");
            json_decref(report);
            break;
        }
        double rate = search.rate;
        json_t *trial = search_record(&search, s, report);
        json_array_append_new(trials, trial);
        if (table && !best)
            search_print_trial(NULL, s, table);
        if (table)
            search_print_trial(trial, s, table);
        bool better = search.passed == rate || search.passed == 0;
        json_decref(better ? best : report);
        best = better ? report : best;
    }
    if (best)
        json_object_set_new(best, "search", search_json(s, &search, trials));
    json_decref(trials);
    return best;
}
