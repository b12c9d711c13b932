#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/buf.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "router/api/form.h"
#include "router/api/json_body.h"

static const struct json_limits AMPLE = {128, 100000};

/* With no NUL after it, so that ASan sees a read past the end. */
static char *exact_copy(const char *text, size_t len) {
    return memcpy(xmalloc(len), text, len);
}

/* Each @ becomes a different long run of letters. */
static struct buf widen(const char *pattern) {
    struct buf out = {0};
    for (const char *c = pattern; *c; c++)
        for (int i = 0; i < (*c == '@' ? 1100 : 1); i++)
            buf_putc(&out, (char)(*c == '@' ? 'a' + (c - pattern + i) % 26 : *c));
    return out;
}

static void expect_same_as_jansson(const char *text, size_t len) {
    json_error_t why;
    json_t *want = json_loadb(text, len, JSON_ALLOW_NUL | JSON_DECODE_ANY, &why), *got;
    struct error err;
    char *copy = exact_copy(text, len);
    enum status status = json_body_parse("it", copy, len, AMPLE, &got, &err);
    assert_int_equal(status, json_is_object(want) ? ST_OK : ST_INVALID);
    assert_true(status != ST_OK || json_equal(got, want));
    if (!want) {
        char place[48];
        snprintf(place, sizeof place, "(line %d, byte %d)", why.line, why.position);
        assert_non_null(strstr(err.text, place));
    }
    json_decref(want);
    json_decref(got);
    free(copy);
}

static void test_long_strings_change_nothing(void **state) {
    (void)state;
    static const char *const patterns[] = {
        "{\"a\": \"@\", \"b\": [\"@\", {\"c\": \"@\"}, \"\", \"x\\\\\", 1],\n\"@\" : \"@\"}",
        "{\"a\": \"@\", \"a\": \"@\", \"b\": \"@\\n\\\"@\", \"c\": \"@\xC3\xA9\"}",
        "{\"a\": \"\\u00000\", \"b\": \"@\", \"c\": \"\\u00007\"}",
    };
    for (uint64_t p = 0; p < 3; p++) {
        struct buf text = widen(patterns[p]);
        expect_same_as_jansson(text.data, text.len);
        buf_free(&text);
        struct rng rng = {p, 0};
        for (int round = 0; round < 1000; round++) {
            char *pattern = xstrdup(patterns[p]);
            static const char noise[] = "\"\\{}[]:,@ \n\x80";
            pattern[rng_below(&rng, strlen(pattern))] = noise[rng_below(&rng, sizeof noise)];
            text = widen(pattern);
            expect_same_as_jansson(text.data ? text.data : "", text.len);
            buf_free(&text);
            free(pattern);
        }
    }
}

static enum status parse_within(const char *text, int64_t depth, int64_t values) {
    json_t *json;
    enum status status = json_body_parse(
        "it", text, strlen(text), (struct json_limits){depth, values}, &json, &(struct error){0});
    json_decref(json);
    return status;
}

static void test_limits_are_exact(void **state) {
    (void)state;
    const char *text = "\xEF\xBB\xBF{\"a\": [1, [ ], {}], \"b\": \"[[,,\"}";
    assert_int_equal(parse_within(text, 3, 6), ST_OK);
    assert_int_equal(parse_within(text, 2, 6), ST_TOO_LARGE);
    assert_int_equal(parse_within(text, 3, 5), ST_TOO_LARGE);
}

static enum status list_field(void *context, const char *name, const char *value, size_t len,
                              struct error *err) {
    (void)err;
    buf_printf(context, "%s=<", name);
    buf_append(context, value, len);
    buf_putc(context, '>');
    return ST_OK;
}

static enum status read_form(const char *type, const char *body, size_t len, struct buf *fields) {
    char *copy = exact_copy(body, len);
    fields->len = 0;
    enum status status = form_read(type, copy, len, list_field, fields, &(struct error){0});
    free(copy);
    return status;
}

static void test_multipart(void **state) {
    (void)state;
    const char *type = "Multipart/Form-Data; charset=utf-8; boundary=\"b;1\"";
    const char *body = "preamble\r\n--b;1\r\n"
                       "content-disposition: form-data; filename=\"a; name=x\"; name=files\r\n"
                       "Content-Type: image/png\r\n\r\n\r\n--b\r\n\r\n"
                       "--b;1\r\nContent-Disposition: form-data; name=\"text\"\r\n\r\n\r\n--b;1--";
    struct buf fields = {0};
    assert_int_equal(read_form(type, body, strlen(body), &fields), ST_OK);
    assert_string_equal(fields.data, "files=<\r\n--b\r\n>");
    for (size_t len = 0; len < strlen(body); len++)
        assert_int_equal(read_form(type, body, len, &fields), ST_INVALID);
    assert_int_equal(read_form("multipart/form-data", body, strlen(body), &fields), ST_INVALID);
    buf_free(&fields);
}

static void test_urlencoded(void **state) {
    (void)state;
    const char *type = "application/x-www-form-urlencoded", *body = "t%65xt=a+b%2B%zz=&flag&c=5%4";
    struct buf fields = {0};
    assert_true(form_is_form(type, body, strlen(body)));
    assert_false(form_is_form(type, "{}", 2));
    assert_int_equal(read_form(type, body, strlen(body), &fields), ST_OK);
    assert_string_equal(fields.data, "text=<a b+%zz=>c=<5%4>");
    buf_free(&fields);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_long_strings_change_nothing),
        cmocka_unit_test(test_limits_are_exact),
        cmocka_unit_test(test_multipart),
        cmocka_unit_test(test_urlencoded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
