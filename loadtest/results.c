#include "loadtest/results.h"

#include "lib/base/clock.h"
#include "lib/base/macros.h"

static const struct {
    const char *key, *title;
} latencies[LATENCIES] = {{"ttft_ms", "time to first token"},
                          {"first_text_ms", "time to first text"},
                          {"itl_ms", "between tokens"},
                          {"tpot_ms", "per output token"},
                          {"e2el_ms", "end to end"}};

static const struct {
    const char *key;
    double percent;
} percentiles[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}};

static double ms_between(uint64_t from_ns, uint64_t to_ns) {
    return 1000 * clock_seconds(to_ns - from_ns);
}

static void tally_add(struct tally *t, const struct reply *r) {
    t->completed++;
    t->input_tokens += r->input_tokens;
    t->output_tokens += r->output_tokens;
    samples_add(&t->ms[LATENCY_TTFT], ms_between(r->start_ns, r->first_ns));
    if (r->first_text_ns)
        samples_add(&t->ms[LATENCY_FIRST_TEXT], ms_between(r->start_ns, r->first_text_ns));
    samples_add_all(&t->ms[LATENCY_ITL], &r->gaps_ms);
    if (r->output_tokens > 1)
        samples_add(&t->ms[LATENCY_TPOT],
                    ms_between(r->first_ns, r->last_ns) / (double)(r->output_tokens - 1));
    samples_add(&t->ms[LATENCY_E2E], ms_between(r->start_ns, r->end_ns));
}

void results_add(struct results *r, const struct reply *reply, bool has_images) {
    if (!*reply->cause) {
        tally_add(&r->all, reply);
        tally_add(has_images ? &r->image : &r->text, reply);
        return;
    }
    if (r->failed++ == 0) {
        r->errors = json_object();
        r->error_messages = json_object();
    }
    json_int_t earlier = json_integer_value(json_object_get(r->errors, reply->cause));
    json_object_set_new(r->errors, reply->cause, json_integer(earlier + 1));
    if (earlier == 0)
        json_object_set_new(r->error_messages, reply->cause, json_string(reply->failure.text));
}

static json_t *spread_json(struct samples *s) {
    if (s->len == 0)
        return json_null();
    samples_sort(s);
    json_t *json = json_pack("{s:f}", "mean", samples_mean(s));
    for (size_t i = 0; i < COUNT_OF(percentiles); i++)
        json_object_set_new(json, percentiles[i].key,
                            json_real(samples_percentile(s, percentiles[i].percent)));
    return json;
}

static void set_ratio(json_t *json, const char *key, double total, double over) {
    json_object_set_new(json, key, json_real(over > 0 ? total / over : 0));
}

static json_t *tally_json(struct tally *t) {
    json_t *json = json_object();
    json_object_set_new(json, "completed", json_integer((json_int_t)t->completed));
    json_object_set_new(json, "total_input_tokens", json_integer(t->input_tokens));
    json_object_set_new(json, "total_output_tokens", json_integer(t->output_tokens));
    set_ratio(json, "mean_input_tokens", (double)t->input_tokens, (double)t->completed);
    set_ratio(json, "mean_output_tokens", (double)t->output_tokens, (double)t->completed);
    for (size_t i = 0; i < LATENCIES; i++)
        json_object_set_new(json, latencies[i].key, spread_json(&t->ms[i]));
    return json;
}

json_t *results_json(struct results *r) {
    json_t *json = tally_json(&r->all);
    json_object_set_new(json, "failed", json_integer((json_int_t)r->failed));
    json_object_set_new(json, "errors", r->failed ? json_incref(r->errors) : json_object());
    json_object_set_new(json, "error_messages",
                        r->failed ? json_incref(r->error_messages) : json_object());
    json_object_set_new(json, "duration_s", json_real(r->seconds));
    set_ratio(json, "request_throughput", (double)r->all.completed, r->seconds);
    set_ratio(json, "output_throughput", (double)r->all.output_tokens, r->seconds);
    set_ratio(json, "total_token_throughput", (double)(r->all.input_tokens + r->all.output_tokens),
              r->seconds);
    json_object_set_new(
        json, "by_kind",
        json_pack("{s:o,s:o}", "text", tally_json(&r->text), "image", tally_json(&r->image)));
    return json;
}

static double number(const json_t *json, const char *key) {
    return json_number_value(json_object_get(json, key));
}

static void print_latencies(const json_t *tally, const char *kind, FILE *out) {
    if (number(tally, "completed") == 0)
        return;
    fprintf(out, "\n%-5s %-15s%10s", kind, "requests, ms", "mean");
    for (size_t p = 0; p < COUNT_OF(percentiles); p++)
        fprintf(out, "%10s", percentiles[p].key);
    for (size_t i = 0; i < LATENCIES; i++) {
        const json_t *spread = json_object_get(tally, latencies[i].key);
        if (json_is_null(spread))
            continue;
        fprintf(out, "\n  %-19s%10.2f", latencies[i].title, number(spread, "mean"));
        for (size_t p = 0; p < COUNT_OF(percentiles); p++)
            fprintf(out, "%10.2f", number(spread, percentiles[p].key));
    }
    fputc('\n', out);
}

void results_print(const json_t *report, FILE *out) {
    fprintf(out, "Requests    %.0f completed and %.0f failed in %.2f s\n",
            number(report, "completed"), number(report, "failed"), number(report, "duration_s"));
    fprintf(out, "Tokens      %.1f in and %.1f out, on average\n",
            number(report, "mean_input_tokens"), number(report, "mean_output_tokens"));
    fprintf(out, "Throughput  %.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n",
            number(report, "request_throughput"), number(report, "output_throughput"),
            number(report, "total_token_throughput"));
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
    if (number(text, "completed") > 0 && number(image, "completed") > 0) {
        print_latencies(text, "Text", out);
        print_latencies(image, "Image", out);
    }
}

void results_free(struct results *r) {
    for (size_t i = 0; i < LATENCIES; i++) {
        samples_free(&r->all.ms[i]);
        samples_free(&r->text.ms[i]);
        samples_free(&r->image.ms[i]);
    }
    json_decref(r->errors);
    json_decref(r->error_messages);
}
