#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "loadtest/results.h"

#define CHUNK(choice) "data: {\"choices\":[" choice "],\"usage\":null}\r\n\r\n"
#define TEXT(text) CHUNK("{\"delta\":{\"content\":\"" text "\"},\"finish_reason\":null}")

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
        {1049, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":5}}\n\n"
               "data: [DONE]\n\n"},
    };
    struct reply r = {.start_ns = 1000 * NS_PER_MS};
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

static void test_the_figures_of_a_stream(void **state) {
    (void)state;
    struct results results = {.seconds = 2};
    struct reply good = scripted_reply(true), bad = scripted_reply(true);
    reply_fail(&bad, "timeout", "too\nslow");
    results_add(&results, &good, true);
    results_add(&results, &bad, false);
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
        struct reply r = {0};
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_figures_of_a_stream),
        cmocka_unit_test(test_without_usage_chunks_are_counted),
        cmocka_unit_test(test_an_endless_line_is_given_up),
        cmocka_unit_test(test_percentiles_interpolate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
