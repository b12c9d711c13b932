#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "loadtest/pools.h"
#include "loadtest/results.h"

#define CHUNK(choice) "data: {\"choices\":[" choice "],\"usage\":null}\r\n\r\n"
#define TEXT(text) CHUNK("{\"delta\":{\"content\":\"" text "\"},\"finish_reason\":null}")

static const struct request any = {.has_images = true, .continues = true};

/* Starts at 1000 ms. The role comes 10 ms later, tokens at 30, 34 and 42, and the end at 50. */
static struct reply scripted_reply(bool with_usage) {
    static const struct {
        uint64_t ms;
        const char *bytes;
    } script[] = {
        {1005, ": a comment\n\n"},
        {1010, CHUNK("{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}")},
        {1030, CHUNK("{\"delta\":{\"reasoning\":\"a\"}}")},
        {1034, TEXT("")},
        {1042, TEXT("b") CHUNK("{\"delta\":{},\"finish_reason\":\"length\"}")},
        {1049, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":5,"
               "\"prompt_tokens_details\":{\"cached_tokens\":4}}}\n\n"
               "data: [DONE]\n\n"},
    };
    struct reply r = {.request = &any, .start_ns = 1000 * NS_PER_MS};
    for (size_t i = 0; i < COUNT_OF(script) - !with_usage; i++)
        for (const char *byte = script[i].bytes; *byte; byte++)
            assert_true(reply_read(&r, 200, byte, 1, script[i].ms * NS_PER_MS));
    reply_end(&r, 200, 1050 * NS_PER_MS);
    return r;
}

static void assert_figure(const json_t *json, const char *key, const char *inner, double want) {
    json = json_object_get(json, key);
    json = inner ? json_object_get(json, inner) : json;
    assert_true(json_is_number(json));
    if (!(fabs(json_number_value(json) - want) <= 1e-4))
        fail_msg("%s is %g, not %g", key, json_number_value(json), want);
}

static void test_first_and_later_turns_are_counted_apart(void **state) {
    (void)state;
    struct results results = {.seconds = 2};
    struct reply first = scripted_reply(false), later = scripted_reply(true);
    assert_string_equal(first.text.data, "b");
    later.request = &(struct request){.turn = 1};
    later.start_ns += 7 * NS_PER_MS;
    results_add(&results, &first, 0);
    results_add(&results, &later, 1);
    json_t *report = results_json(&results), *turns = json_object_get(report, "by_turn");
    assert_figure(report, "mean_cached_tokens", NULL, 2);
    assert_figure(turns, "later", "mean_cached_tokens", 4);
    assert_figure(json_object_get(turns, "first"), "ttft_ms", "max", 10);
    assert_figure(json_object_get(turns, "later"), "ttft_ms", "max", 3);
    json_decref(report);
    results_free(&results);
    reply_free(&first);
    reply_free(&later);
}

static void test_the_figures_of_a_stream(void **state) {
    (void)state;
    struct results results = {.seconds = 2};
    struct reply good = scripted_reply(true), bad = scripted_reply(true);
    reply_fail(&bad, "timeout", "too\nslow");
    results_add(&results, &good, 0);
    results_add(&results, &bad, 1);
    json_t *report = results_json(&results);
    assert_figure(report, "ttft_ms", "p50", 10);
    assert_figure(report, "first_text_ms", "p50", 30);
    assert_figure(report, "itl_ms", "mean", 6);
    assert_figure(report, "itl_ms", "max", 8);
    assert_figure(report, "tpot_ms", "mean", (42 - 10) / 4.0);
    assert_figure(report, "e2el_ms", "p99", 50);
    assert_figure(report, "request_throughput", NULL, 0.5);
    assert_figure(report, "output_throughput", NULL, 2.5);
    assert_figure(report, "total_token_throughput", NULL, 6);
    assert_figure(report, "errors", "timeout", 1);
    assert_figure(json_object_get(report, "by_kind"), "image", "mean_input_tokens", 7);
    assert_figure(json_object_get(report, "by_kind"), "text", "completed", 0);
    assert_string_equal(bad.failure.text, "too slow");
    json_decref(report);
    results_free(&results);
    reply_free(&good);
    reply_free(&bad);
}

static void test_without_usage_chunks_are_counted(void **state) {
    (void)state;
    struct reply r = scripted_reply(false);
    assert_string_equal(r.cause, "");
    assert_int_equal(r.output_tokens, 3);
    reply_free(&r);
}

static void test_an_endless_line_is_given_up(void **state) {
    (void)state;
    char block[4096];
    memset(block, 'x', sizeof block);
    for (long status = 200; status <= 500; status += 300) {
        struct reply r = {.request = &any};
        for (int blocks = 0; reply_read(&r, status, block, sizeof block, 1); blocks++)
            assert_true(blocks < 256);
        reply_end(&r, status, 2);
        assert_string_equal(r.cause, status == 200 ? "bad_stream" : "http_500");
        reply_free(&r);
    }
}

static void test_percentiles_interpolate(void **state) {
    (void)state;
    struct samples s = {0};
    for (int i = 0; i < 4; i++)
        samples_add(&s, 40 - 10 * i);
    samples_sort(&s);
    assert_true(samples_percentile(&s, 50) == 25);
    assert_true(fabs(samples_percentile(&s, 90) - 37) <= 1e-9);
    assert_true(samples_percentile(&s, 100) == 40);
    samples_free(&s);
}

#define END(reason) CHUNK("{\"delta\":{},\"finish_reason\":\"" reason "\"}")
#define USAGE(tokens) "data: {\"choices\":[],\"usage\":{\"completion_tokens\":" #tokens "}}\n"
#define WHOLE(text)                                                                                \
    "{\"choices\":[{\"message\":{\"content\":\"" text "\"},\"finish_reason\":\"stop\"}]}"

static void test_answers_are_checked(void **state) {
    (void)state;
    static const struct {
        const char *bytes, *wrong, *cause;
    } cases[] = {
        {TEXT("a") TEXT(" b") END("stop") USAGE(3), "", ""},
        {TEXT("a") TEXT("a") TEXT(" b") END("stop"), "after \"a\" came \"a\", not \" b\"", ""},
        {TEXT("a b") TEXT("\\n") END("stop"), "after \"a b\" came \" \", not \"\"", ""},
        {TEXT("a") END("stop"), "it ended with \"stop\" after 1 of 3 bytes", ""},
        {TEXT("a b") END("length"), "it ended with \"length\" after 3 of 3 bytes", ""},
        {TEXT("a b") END("stop") USAGE(4), "usage counts 4 tokens, not 3", ""},
        {TEXT("a"), "", "unfinished"},
        {TEXT("b"), "after \"\" came \"b\", not \"a b\"", "unfinished"},
        {WHOLE("a b"), "", ""},
        {WHOLE("a c"), "after \"a \" came \"c\", not \"b\"", ""},
        {"{}", "", "bad_reply"},
    };
    struct results results = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct request request = {.unstreamed = *cases[i].bytes == '{', .answer_tokens = 3};
        buf_puts(&request.answer, "a b");
        struct reply r = {.request = &request};
        reply_read(&r, 200, cases[i].bytes, strlen(cases[i].bytes), 1);
        reply_end(&r, 200, 2);
        assert_string_equal(r.wrong.text, cases[i].wrong);
        assert_string_equal(r.cause, cases[i].cause);
        results_add(&results, &r, i);
        reply_free(&r);
        request_free(&request);
    }
    assert_true(results.all.completed == 2 && results.wrong == 7 && results.failed == 2);
    assert_int_equal(results.all.ms[LATENCY_TTFT].len, 1);
    results_free(&results);
}

static void test_endless_samples_take_fixed_memory(void **state) {
    (void)state;
    struct samples s = {0};
    for (int i = 1; i <= 2 * SAMPLES_KEPT; i++)
        samples_add(&s, i);
    samples_sort(&s);
    assert_int_equal(s.capacity, SAMPLES_KEPT);
    assert_true(samples_mean(&s) == SAMPLES_KEPT + 0.5);
    assert_true(samples_percentile(&s, 100) == 2 * SAMPLES_KEPT);
    assert_true(fabs(samples_percentile(&s, 50) / SAMPLES_KEPT - 1) <= 0.01);
    samples_free(&s);
}

/* Each second a request ends that has made 30 tokens, and every other one is slow. */
static void test_a_timeline_keeps_its_rates_as_it_grows(void **state) {
    (void)state;
    struct timeline *t = timeline_new();
    for (int i = 0; i < 996; i++)
        timeline_add(t, i, i + 0.99, 30, (double[]){i % 2 ? 500 : 20, -1, 0});
    timeline_add_failure(t, 995);
    json_t *rows = timeline_json(t, 996);
    assert_int_equal(json_array_size(rows), 996 / 16);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i), *ttft = json_object_get(row, "ttft_ms");
        bool last = i + 1 == json_array_size(rows);
        assert_figure(row, "time_s", NULL, last ? 996 : 16.0 * (double)(i + 1));
        assert_figure(row, "request_throughput", NULL, 1);
        assert_figure(row, "output_throughput", NULL, 30);
        assert_figure(row, "failure_rate", NULL, last ? 1 / 20.0 : 0);
        assert_true(fabs(report_number(ttft, "p50") / 20 - 1) <= 0.023);
        assert_true(fabs(report_number(ttft, "p99") / 500 - 1) <= 0.023);
        assert_true(json_is_null(json_object_get(row, "tpot_ms")));
    }
    json_decref(rows);
    timeline_free(t);
}

#define METRICS(busy, waited, waits)                                                               \
    "# TYPE\ntessera_members{role=\"encoder\"} 0\ntessera_members{role=\"worker\"} 2\n"            \
    "tessera_busy_seconds_total{role=\"encoder\"} 0\n"                                             \
    "tessera_busy_seconds_total{role=\"worker\"} " #busy "\n"                                      \
    "tessera_request_queue_time_seconds_sum " #waited "\n"                                         \
    "tessera_request_queue_time_seconds_count " #waits "\n"

static void test_a_pool_is_busy_by_its_members_mean(void **state) {
    (void)state;
    json_t *pools = pools_json(METRICS(5, 1, 10), METRICS(20, 3, 50), 10);
    assert_int_equal(json_object_size(pools), 1);
    assert_figure(pools, "worker", "busy", 0.75);
    assert_figure(pools, "worker", "mean_queue_ms", 50);
    json_decref(pools);
    assert_true(json_is_null(pools_json("vllm:x 1\n", "vllm:x 2\n", 10)));
    assert_true(json_is_null(pools_json(METRICS(5, 1, 10), NULL, 10)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_figures_of_a_stream),
        cmocka_unit_test(test_first_and_later_turns_are_counted_apart),
        cmocka_unit_test(test_without_usage_chunks_are_counted),
        cmocka_unit_test(test_an_endless_line_is_given_up),
        cmocka_unit_test(test_percentiles_interpolate),
        cmocka_unit_test(test_answers_are_checked),
        cmocka_unit_test(test_endless_samples_take_fixed_memory),
        cmocka_unit_test(test_a_timeline_keeps_its_rates_as_it_grows),
        cmocka_unit_test(test_a_pool_is_busy_by_its_members_mean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
