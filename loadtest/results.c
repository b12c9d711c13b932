#include "loadtest/results.h"

#include "lib/base/clock.h"

enum { WRONG_ANSWERS_SHOWN = 10 };

static double ms_between(uint64_t from_ns, uint64_t to_ns) {
    return 1000 * clock_seconds(to_ns - from_ns);
}

/* Below 0 where there was nothing to measure, as in an answer that was not streamed. */
static void latencies_of(const struct reply *r, double ms[TRACES]) {
    ms[TRACE_TTFT] = r->first_ns ? ms_between(r->start_ns, r->first_ns) : -1;
    ms[TRACE_TPOT] = r->first_ns && r->output_tokens > 1
                         ? ms_between(r->first_ns, r->last_ns) / (double)(r->output_tokens - 1)
                         : -1;
    ms[TRACE_E2E] = ms_between(r->start_ns, r->end_ns);
}

static void tally_add(struct tally *t, const struct reply *r, const double ms[TRACES]) {
    t->completed++;
    t->input_tokens += r->input_tokens;
    t->cached_tokens += r->cached_tokens;
    t->output_tokens += r->output_tokens;
    if (ms[TRACE_TTFT] >= 0)
        samples_add(&t->ms[LATENCY_TTFT], ms[TRACE_TTFT]);
    if (r->first_text_ns)
        samples_add(&t->ms[LATENCY_FIRST_TEXT], ms_between(r->start_ns, r->first_text_ns));
    samples_add_all(&t->ms[LATENCY_ITL], &r->gaps_ms);
    if (ms[TRACE_TPOT] >= 0)
        samples_add(&t->ms[LATENCY_TPOT], ms[TRACE_TPOT]);
    samples_add(&t->ms[LATENCY_E2E], ms[TRACE_E2E]);
}

static void add_success(struct results *r, const struct reply *reply) {
    double ms[TRACES];
    latencies_of(reply, ms);
    tally_add(&r->all, reply, ms);
    tally_add(reply->request->has_images ? &r->image : &r->text, reply, ms);
    if (reply->request->turn || reply->request->continues)
        tally_add(reply->request->turn ? &r->later_turns : &r->first_turns, reply, ms);
    uint64_t first_ns = reply->first_ns ? reply->first_ns : reply->start_ns;
    timeline_add(r->timeline, clock_seconds(first_ns - r->start_ns),
                 clock_seconds(reply->end_ns - r->start_ns), (double)reply->output_tokens, ms);
}

static void add_wrong(struct results *r, const struct reply *reply, size_t number) {
    if (r->wrong++ == 0)
        r->wrong_answers = json_array();
    if (r->wrong <= WRONG_ANSWERS_SHOWN)
        json_array_append_new(r->wrong_answers,
                              json_sprintf("request %zu: %s", number, reply->wrong.text));
}

static void add_failure(struct results *r, const struct reply *reply) {
    if (r->failed++ == 0) {
        r->errors = json_object();
        r->error_messages = json_object();
    }
    json_int_t earlier = json_integer_value(json_object_get(r->errors, reply->cause));
    json_object_set_new(r->errors, reply->cause, json_integer(earlier + 1));
    if (earlier == 0)
        json_object_set_new(r->error_messages, reply->cause, json_string(reply->failure.text));
}

void results_add(struct results *r, const struct reply *reply, size_t number) {
    r->timeline = r->timeline ? r->timeline : timeline_new();
    if (reply->wrong.code)
        add_wrong(r, reply, number);
    else if (*reply->cause)
        add_failure(r, reply);
    else if (reply->hung_up)
        r->hung_up++;
    else
        add_success(r, reply);
    if (reply->wrong.code || *reply->cause)
        timeline_add_failure(r->timeline, clock_seconds(reply->end_ns - r->start_ns));
}

static json_t *spread_json(struct samples *s) {
    if (s->len == 0)
        return json_null();
    samples_sort(s);
    json_t *json = json_pack("{s:f}", "mean", samples_mean(s));
    for (size_t i = 0; i < PERCENTILES; i++)
        json_object_set_new(json, report_percentiles[i].key,
                            json_real(samples_percentile(s, report_percentiles[i].percent)));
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
    set_ratio(json, "mean_cached_tokens", (double)t->cached_tokens, (double)t->completed);
    set_ratio(json, "mean_output_tokens", (double)t->output_tokens, (double)t->completed);
    for (size_t i = 0; i < LATENCIES; i++)
        json_object_set_new(json, report_latencies[i].key, spread_json(&t->ms[i]));
    return json;
}

json_t *results_json(struct results *r) {
    json_t *json = tally_json(&r->all);
    json_object_set_new(json, "failed", json_integer((json_int_t)r->failed));
    json_object_set_new(json, "errors", r->failed ? json_incref(r->errors) : json_object());
    json_object_set_new(json, "error_messages",
                        r->failed ? json_incref(r->error_messages) : json_object());
    json_object_set_new(json, "wrong", json_integer((json_int_t)r->wrong));
    json_object_set_new(json, "wrong_answers",
                        r->wrong ? json_incref(r->wrong_answers) : json_array());
    json_object_set_new(json, "hung_up", json_integer((json_int_t)r->hung_up));
    json_object_set_new(json, "duration_s", json_real(r->seconds));
    set_ratio(json, "request_throughput", (double)r->all.completed, r->seconds);
    set_ratio(json, "output_throughput", (double)r->all.output_tokens, r->seconds);
    set_ratio(json, "total_token_throughput", (double)(r->all.input_tokens + r->all.output_tokens),
              r->seconds);
    json_object_set_new(
        json, "by_kind",
        json_pack("{s:o,s:o}", "text", tally_json(&r->text), "image", tally_json(&r->image)));
    json_object_set_new(json, "by_turn",
                        json_pack("{s:o,s:o}", "first", tally_json(&r->first_turns), "later",
                                  tally_json(&r->later_turns)));
    json_object_set_new(json, "timeline",
                        r->timeline ? timeline_json(r->timeline, r->seconds) : json_array());
    return json;
}

void results_free(struct results *r) {
    for (size_t i = 0; i < LATENCIES; i++) {
        samples_free(&r->all.ms[i]);
        samples_free(&r->text.ms[i]);
        samples_free(&r->image.ms[i]);
        samples_free(&r->first_turns.ms[i]);
        samples_free(&r->later_turns.ms[i]);
    }
    timeline_free(r->timeline);
    json_decref(r->wrong_answers);
    json_decref(r->errors);
    json_decref(r->error_messages);
}
