#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "loadtest/workload.h"

static struct error err;

/* The caller's flags, separated by spaces, after a few small ones. */
static struct settings settings_of(char *flags) {
    char *argv[32] = {"tessera-loadtest", "--model=a\"b", "--seed=1", "--image-size=16x8"};
    int argc = 4;
    for (char *flag; (flag = strsep(&flags, " "));)
        argv[argc++] = flag;
    struct settings s = {0};
    struct flag_group group = {"", settings_flags, &s};
    bool done;
    struct command command = {.name = "", .groups = &group, .n_groups = 1};
    assert_int_equal(flags_parse(&command, argc, argv, &done, &err), ST_OK);
    assert_int_equal(settings_complete(&s, &err), ST_OK);
    return s;
}

/* The content of the request's one message. */
static json_t *content_of(const struct workload *w, size_t request) {
    struct request r = {0};
    workload_request(w, request, &r);
    json_t *body = json_loadb(r.body.data, r.body.len, 0, NULL), *content;
    assert_int_equal(json_unpack(body, "{s:[{s:O}]}", "messages", "content", &content), 0);
    assert_string_equal(json_string_value(json_object_get(body, "model")), "a\"b");
    assert_int_equal(json_is_array(content), r.has_images);
    json_decref(body);
    request_free(&r);
    return content;
}

static void test_even_short_prompts_are_distinct(void **state) {
    (void)state;
    struct settings s = settings_of((char[]){"--input-len=2 --num-prompts=4000"});
    struct workload *w = workload_new(&s, &err);
    json_t *seen = json_object();
    for (size_t i = 0; i < 4000; i++) {
        json_t *content = content_of(w, i);
        const char *text = json_string_value(content);
        assert_non_null(strchr(text, ' '));
        assert_ptr_equal(strchr(text, ' '), strrchr(text, ' '));
        json_object_set_new(seen, text, content);
    }
    assert_int_equal(json_object_size(seen), 4000);
    json_decref(seen);
    workload_free(w);
}

static void check_pictures(struct settings s, size_t sent, size_t distinct) {
    struct workload *w = workload_new(&s, &err);
    json_t *seen = json_object();
    size_t count = 0;
    for (size_t i = 0; i < (size_t)(s.num_warmups + s.num_prompts); i++) {
        json_t *content = content_of(w, i);
        const char *url;
        for (size_t part = 0;
             json_unpack(json_array_get(content, part), "{s:{s:s}}", "image_url", "url", &url) == 0;
             part++, count++)
            json_object_set_new(seen, url, json_null());
        json_decref(content);
    }
    assert_int_equal(count, sent);
    assert_int_equal(json_object_size(seen), distinct);
    json_decref(seen);
    workload_free(w);
}

static void test_pictures_repeat_only_on_request(void **state) {
    (void)state;
    check_pictures(settings_of((char[]){"--workload=mixed --image-share=0.25 --num-prompts=38 "
                                        "--images-per-request=3 --image-format=png"}),
                   30, 30);
    check_pictures(settings_of((char[]){"--workload=image --num-prompts=8 --distinct-images=3"}),
                   10, 3);
}

/* Plays the conversation from that request to its end. Returns the last turn's messages. */
static json_t *converse(const struct workload *w, size_t number, const char *reply) {
    struct request r = {0};
    struct buf text = {0};
    buf_puts(&text, reply);
    workload_request(w, number, &r);
    while (r.continues) {
        struct request next = {0};
        workload_follow_up(w, ++number, &r, &text, &next);
        assert_int_equal(next.turn, r.turn + 1);
        assert_memory_equal(next.body.data, r.body.data, r.body.len - 2);
        request_free(&r);
        r = next;
    }
    json_t *body = json_loadb(r.body.data, r.body.len, 0, NULL), *messages;
    assert_int_equal(json_unpack(body, "{s:O}", "messages", &messages), 0);
    json_decref(body);
    request_free(&r);
    buf_free(&text);
    return messages;
}

/* One warm-up, a conversation of three turns, and one that --num-prompts cuts to two. */
static void check_conversations(struct settings s, size_t pictures) {
    static const size_t starts[] = {0, 1, 4}, lengths[] = {1, 5, 3};
    static const char *const replies[] = {"", "a \"b\"\n\u00e9", ""};
    struct workload *w = workload_new(&s, &err);
    json_t *seen = json_object();
    for (size_t c = 0; c < 3; c++) {
        json_t *messages = converse(w, starts[c], replies[c]);
        assert_int_equal(json_array_size(messages), lengths[c]);
        for (size_t i = 0; i < lengths[c]; i++) {
            json_t *content = json_object_get(json_array_get(messages, i), "content");
            const char *url;
            if (i % 2)
                assert_string_equal(json_string_value(content), replies[c]);
            else if (json_unpack(content, "[{s:{s:s}}]", "image_url", "url", &url) == 0)
                json_object_set_new(seen, url, json_null());
        }
        json_decref(messages);
    }
    assert_int_equal(json_object_size(seen), pictures);
    json_decref(seen);
    workload_free(w);
}

static void test_conversations_resend_their_history(void **state) {
    (void)state;
    check_conversations(
        settings_of((char[]){"--workload=chat --turns=3 --num-warmups=1 --num-prompts=5"}), 3);
    check_conversations(
        settings_of((char[]){
            "--workload=agent --turns=3 --num-warmups=1 --num-prompts=5 --image-format=png"}),
        6);
}

static void test_arrivals_are_poisson(void **state) {
    (void)state;
    enum { COUNT = 20000 };
    struct settings s = settings_of((char[]){"--request-rate=50"});
    struct workload *w = workload_new(&s, &err);
    double seconds = 0, longer_than_mean = 0;
    for (size_t i = 0; i < COUNT; i++) {
        seconds += workload_gap(w, i);
        longer_than_mean += workload_gap(w, i) > 1 / 50.0;
    }
    assert_true(fabs(COUNT / seconds - 50) <= 1);
    assert_true(fabs(longer_than_mean / COUNT - exp(-1)) <= 0.01);
    workload_free(w);
}

static void test_a_soak_has_every_kind_of_request(void **state) {
    (void)state;
    enum { COUNT = 600 };
    struct settings s = settings_of((char[]){"--soak --hang-up-share=0.25"});
    struct workload *w = workload_new(&s, &err);
    size_t kinds[3][2][2] = {0}, hang_ups[4] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        struct request r = {0};
        workload_request(w, i, &r);
        size_t pictures = 0;
        for (const char *at = r.body.data; (at = strstr(at, "data:image/")); at++)
            pictures++;
        assert_in_range(pictures, r.has_images, 2 * r.has_images);
        kinds[pictures][r.answer_tokens >= 200][r.unstreamed]++;
        hang_ups[r.hang_up]++;
        request_free(&r);
    }
    for (size_t pictures = 0; pictures < 3; pictures++)
        for (size_t is_long = 0; is_long <= (pictures < 2); is_long++)
            assert_true(kinds[pictures][is_long][0] && kinds[pictures][is_long][1]);
    assert_in_range(hang_ups[HANG_UP_NEVER], 0.7 * COUNT, 0.8 * COUNT);
    assert_true(hang_ups[HANG_UP_AFTER_BYTES] && hang_ups[HANG_UP_AFTER_MS] &&
                hang_ups[HANG_UP_AFTER_CHUNKS]);
    workload_free(w);
}

/* Photographs take about 1 to 4 bits a pixel as JPEG, and 8 to 20 as PNG. */
static void test_files_are_as_large_as_photographs(void **state) {
    (void)state;
    struct buf jpeg = {0}, png = {0};
    picture_make(1, 320, 200, PICTURE_JPEG, &jpeg);
    picture_make(1, 320, 200, PICTURE_PNG, &png);
    assert_in_range(jpeg.len, 8000 * 1, 8000 * 4);
    assert_in_range(png.len, 8000 * 8, 8000 * 20);
    buf_free(&jpeg);
    buf_free(&png);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_even_short_prompts_are_distinct),
        cmocka_unit_test(test_pictures_repeat_only_on_request),
        cmocka_unit_test(test_conversations_resend_their_history),
        cmocka_unit_test(test_arrivals_are_poisson),
        cmocka_unit_test(test_a_soak_has_every_kind_of_request),
        cmocka_unit_test(test_files_are_as_large_as_photographs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
