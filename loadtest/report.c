#include "loadtest/report.h"

#include <stdbool.h>
#include <string.h>

const struct latency_name report_latencies[LATENCIES] = {{"ttft_ms", "time to first token"},
                                                         {"first_text_ms", "time to first text"},
                                                         {"itl_ms", "between tokens"},
                                                         {"tpot_ms", "per output token"},
                                                         {"e2el_ms", "end to end"}};

const struct percentile report_percentiles[PERCENTILES] = {
    {"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}};

double report_number(const json_t *json, const char *key) {
    return json_number_value(json_object_get(json, key));
}

static void print_latencies(const json_t *tally, const char *kind, FILE *out) {
    if (report_number(tally, "completed") == 0)
        return;
    fprintf(out, "\n%-5s %-15s%10s", kind, "requests, ms", "mean");
    for (size_t p = 0; p < PERCENTILES; p++)
        fprintf(out, "%10s", report_percentiles[p].key);
    for (size_t i = 0; i < LATENCIES; i++) {
        const json_t *spread = json_object_get(tally, report_latencies[i].key);
        if (json_is_null(spread))
            continue;
        fprintf(out, "\n  %-19s%10.2f", report_latencies[i].title, report_number(spread, "mean"));
        for (size_t p = 0; p < PERCENTILES; p++)
            fprintf(out, "%10.2f", report_number(spread, report_percentiles[p].key));
    }
    fputc('\n', out);
}

static void print_search(const json_t *search, FILE *out) {
    double rate = report_number(search, "max_request_rate");
    if (rate == 0)
        fputs("Max rate    none of those tried; the last trial follows\n", out);
    else
        fprintf(out, "Max rate    %s%.2f requests/s; that trial follows\n",
                json_is_true(json_object_get(search, "bounded")) ? "" : "at least ", rate);
}

static void print_pools(json_t *pools, FILE *out) {
    const char *role;
    json_t *pool;
    json_object_foreach(pools, role, pool) {
        fprintf(out, "Pool        %g x %s: %.0f%% busy, after %.2f ms in the queue on average\n",
                report_number(pool, "members"), role, 100 * report_number(pool, "busy"),
                report_number(pool, "mean_queue_ms"));
    }
}

static void print_requests(const json_t *report, FILE *out) {
    const json_t *settings = json_object_get(report, "settings");
    fprintf(out, "Model       %s\nSeed        %.0f\n",
            json_string_value(json_object_get(settings, "model")), report_number(settings, "seed"));
    fprintf(out, "Requests    %.0f completed and %.0f failed in %.2f s",
            report_number(report, "completed"), report_number(report, "failed"),
            report_number(report, "duration_s"));
    if (report_number(report, "hung_up") > 0)
        fprintf(out, "; %.0f more hung up", report_number(report, "hung_up"));
    fputc('\n', out);
    if (strcmp(json_string_value(json_object_get(settings, "workload")), "soak") == 0)
        fprintf(out, "Answers     %.0f right and %.0f wrong\n", report_number(report, "completed"),
                report_number(report, "wrong"));
    const json_t *wrong = json_object_get(report, "wrong_answers");
    for (size_t i = 0; i < json_array_size(wrong); i++)
        fprintf(out, "Wrong       %s\n", json_string_value(json_array_get(wrong, i)));
}

void report_print(const json_t *report, FILE *out) {
    if (json_object_get(report, "search"))
        print_search(json_object_get(report, "search"), out);
    print_requests(report, out);
    fprintf(out, "Tokens      %.1f in and %.1f out, on average\n",
            report_number(report, "mean_input_tokens"),
            report_number(report, "mean_output_tokens"));
    if (report_number(report, "mean_cached_tokens") > 0)
        fprintf(out, "Cached      %.1f of the tokens in, on average\n",
                report_number(report, "mean_cached_tokens"));
    fprintf(out, "Throughput  %.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n",
            report_number(report, "request_throughput"), report_number(report, "output_throughput"),
            report_number(report, "total_token_throughput"));
    print_pools(json_object_get(report, "pools"), out);
    const char *cause;
    json_t *count;
    json_object_foreach(json_object_get(report, "errors"), cause, count) {
        fprintf(
            out, "Error       %.0f x %s: %s\n", json_number_value(count), cause,
            json_string_value(json_object_get(json_object_get(report, "error_messages"), cause)));
    }
    print_latencies(report, "All", out);
    const json_t *kinds = json_object_get(report, "by_kind");
    const json_t *text = json_object_get(kinds, "text"), *image = json_object_get(kinds, "image");
    if (report_number(text, "completed") > 0 && report_number(image, "completed") > 0) {
        print_latencies(text, "Text", out);
        print_latencies(image, "Image", out);
    }
    const json_t *turns = json_object_get(report, "by_turn");
    print_latencies(json_object_get(turns, "first"), "First", out);
    print_latencies(json_object_get(turns, "later"), "Later", out);
}
