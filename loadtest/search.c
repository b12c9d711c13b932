#include "loadtest/search.h"

#include <math.h>

#include "lib/base/macros.h"
#include "loadtest/report.h"

#define PRECISION 1.05

/* Halving is held short, because a trial takes longer the lower its rate. */
enum { MAX_TRIALS = 24, MAX_HALVINGS = 4 };

static void move_on(struct search *search, bool passed) {
    *(passed ? &search->passed : &search->failed) = search->rate;
    search->trials++;
    if (search->failed == 0)
        search->rate = 2 * search->passed <= MAX_REQUEST_RATE ? 2 * search->passed : 0;
    else if (search->passed == 0)
        search->rate = search->trials <= MAX_HALVINGS ? search->failed / 2 : 0;
    else if (search->failed > PRECISION * search->passed)
        search->rate = sqrt(search->passed * search->failed);
    else
        search->rate = 0;
    if (search->trials == MAX_TRIALS)
        search->rate = 0;
}

json_t *search_record(struct search *search, const struct settings *s, const json_t *report) {
    static const char *const copied[] = {"completed", "failed", "request_throughput",
                                         "output_throughput", "pools"};
    json_t *trial = json_pack("{s:f}", "request_rate", search->rate), *over = json_array();
    for (size_t i = 0; i < COUNT_OF(copied); i++)
        json_object_set(trial, copied[i], json_object_get(report, copied[i]));
    if (report_number(report, "failed") + report_number(report, "wrong") > 0)
        json_array_append_new(over, json_string("failed"));
    for (size_t i = 0; i < LIMITS; i++) {
        const json_t *spread = json_object_get(report, limit_keys[i]);
        json_t *ms = json_object_get(spread, settings_percentile(s));
        json_object_set(trial, limit_keys[i], ms ? ms : json_null());
        if (s->limit_ms[i] > 0 && json_number_value(ms) > s->limit_ms[i])
            json_array_append_new(over, json_string(limit_keys[i]));
    }
    move_on(search, json_array_size(over) == 0);
    json_object_set_new(trial, "over", over);
    return trial;
}

static void print_pool(const json_t *trial, const char *role, FILE *out) {
    const json_t *pool = json_object_get(json_object_get(trial, "pools"), role);
    if (pool)
        fprintf(out, "%9.0f%%", 100 * report_number(pool, "busy"));
    else
        fprintf(out, "%10s", "-");
}

void search_print_trial(const json_t *trial, const struct settings *s, FILE *out) {
    if (!trial) {
        fprintf(out, "%20s%10s%*s%20s\n", "requests/s", "", 10 * LIMITS, settings_percentile(s),
                "busy");
        fprintf(out, "%10s%10s%10s", "sent", "done", "tokens/s");
        for (size_t i = 0; i < LIMITS; i++)
            fprintf(out, "%10s", limit_keys[i]);
        fprintf(out, "%10s%10s\n", "encoders", "workers");
        return;
    }
    fprintf(out, "%10.2f%10.2f%10.0f", report_number(trial, "request_rate"),
            report_number(trial, "request_throughput"), report_number(trial, "output_throughput"));
    for (size_t i = 0; i < LIMITS; i++)
        fprintf(out, "%10.1f", report_number(trial, limit_keys[i]));
    print_pool(trial, "encoder", out);
    print_pool(trial, "worker", out);
    const json_t *over = json_object_get(trial, "over");
    fputs(json_array_size(over) ? "  over:" : "  within", out);
    for (size_t i = 0; i < json_array_size(over); i++)
        fprintf(out, " %s", json_string_value(json_array_get(over, i)));
    fputc('\n', out);
    fflush(out);
}
