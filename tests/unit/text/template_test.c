/* The stored cases are those of transformers; tests/reference checks that. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/text/template.h"

static struct error err;

static enum status render(const char *source, const struct template_input *in, struct marked *out) {
    struct chat_template *tpl = template_compile(source, strlen(source), &err);
    enum status status = tpl ? template_render(tpl, in, out, &err) : err.code;
    template_free(tpl);
    return status;
}

static void test_stored_cases(void **state) {
    (void)state;
    json_t *stored, *row;
    assert_int_equal(json_read_file("tests/fixtures/text", "templates.json", &stored, &err), ST_OK);
    struct template_input in = {.user = json_object_get(stored, "variables"), .max_bytes = 4096};
    size_t i;
    json_array_foreach(json_object_get(stored, "cases"), i, row) {
        const char *source = json_string_value(json_object_get(row, "template"));
        const json_t *text = json_object_get(row, "text");
        struct marked out = {0};
        if ((render(source, &in, &out) == ST_OK) != json_is_string(text))
            fail_msg("%s: %s", source, json_is_string(text) ? err.text : "it should fail");
        if (json_is_string(text)) {
            assert_int_equal(out.text.len, json_string_length(text));
            assert_memory_equal(out.text.data, json_string_value(text), out.text.len);
        }
        marked_free(&out);
    }
    assert_true(i > 0);
    json_decref(stored);
}

static void test_marks_follow_the_users_bytes(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"{{ own }}{{ u }}{{ hidden }}", "<o> Ab h", "...uuuuu"},
        {"{{ ('[' + u + own)[2:6] }}", "Ab <", "uuu."},
        {"{{ (u ~ own)|trim|upper }}", "AB <O>", "uuu..."},
        {"{{ (own + u).split('A')|reverse|join('-') }}", "b -<o> ", "uu....u"},
        {"{{ u|replace('A', own) }}", " <o>b ", "u...uu"},
        {"{{ [d, own]|tojson }}", "[{\"k\": \"\\n\"}, \"<o>\"]", "...u....uu.........."},
        {"{{ d }}", "{'k': '\\n'}", "..u....uu.."},
        {"{% macro m(x) %}<{{ x }}>{% endmacro %}{% set t %}{{ m(u) }}{% endset %}{{ t[::-1] }}",
         "> bA <", ".uuuu."},
    };
    json_t *own = json_pack("{s:s,s:s}", "own", "<o>", "hidden", "not this");
    json_t *user = json_pack("{s:s,s:s,s:{s:s}}", "u", " Ab ", "hidden", "h", "d", "k", "\n");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct marked out = {0};
        assert_int_equal(render(cases[i][0], &(struct template_input){own, user, 99}, &out), ST_OK);
        for (size_t at = 0; at < out.marks.len; at++)
            out.marks.data[at] = out.marks.data[at] ? 'u' : '.';
        assert_string_equal(out.text.data, cases[i][1]);
        assert_string_equal(out.marks.data, cases[i][2]);
        marked_free(&out);
    }
    json_decref(own);
    json_decref(user);
}

static void test_only_the_templates_placeholders_are_found(void **state) {
    (void)state;
    json_t *user = json_pack("{s:[s,s,s]}", "parts", "<image>", "<im", "age>");
    struct template_input in = {.user = user, .max_bytes = 99};
    struct marked out = {0};
    assert_int_equal(render("{{ parts|join }}<image>{{ parts[1] }}age>", &in, &out), ST_OK);
    assert_int_equal(marked_find_token(&out, 0, "<image>"), 14);
    assert_int_equal(marked_find_token(&out, 15, "<image>"), out.text.len);
    marked_free(&out);
    json_decref(user);
}

static void assert_fails(const char *source, enum status status, const char *message) {
    struct marked out = {0};
    assert_int_equal(render(source, &(struct template_input){.max_bytes = 100}, &out), status);
    if (!strstr(err.text, message))
        fail_msg("'%s' lacks '%s'", err.text, message);
    marked_free(&out);
}

static void test_failures_say_where_and_why(void **state) {
    (void)state;
    assert_fails("{{ raise_exception('No messages.') }}", ST_INVALID, "No messages.");
    assert_string_equal(err.text, "No messages.");
    assert_fails("a\n\n{{ user.name }}", ST_INVALID, "line 3 of the chat template: 'user' is");
    assert_fails("\n{{ 'a' + [] }}", ST_INVALID, "line 2 of the chat template: cannot add a");
    assert_fails("{% include 'x' %}", ST_INVALID, "the tag 'include' is not supported");
    assert_fails("{{ 1|wordwrap }}", ST_INVALID, "the filter 'wordwrap' is not supported");
    assert_fails("{% for a in b %}", ST_INVALID, "'endfor' is missing");
    assert_fails("{{ 2 ** 63 }}", ST_INVALID, "does not fit");
    assert_fails("\xFF", ST_INVALID, "not UTF-8");
}

/* Copying the list at each step would pass the bound on memory. */
static void test_a_list_grows_in_place_and_its_holders_see_no_change(void **state) {
    (void)state;
    struct marked out = {0};
    assert_int_equal(render("{% set n = namespace(l=[]) %}{% for i in range(20000) %}"
                            "{% set n.l = n.l + [i] %}{% endfor %}{{ n.l | sum }} "
                            "{% set a = [1, 2, 3] + [4] %}{% set b = a + [5] %}"
                            "{{ a + [6] }}{{ b }}{{ a }}{{ b[:2] + b }}",
                            &(struct template_input){.max_bytes = 999}, &out),
                     ST_OK);
    assert_string_equal(out.text.data, "199990000 [1, 2, 3, 4, 6][1, 2, 3, 4, 5][1, 2, 3, 4]"
                                       "[1, 2, 1, 2, 3, 4, 5]");
    marked_free(&out);
}

static void test_everything_is_bounded(void **state) {
    (void)state;
    assert_fails("{{ 'ab' * 10 ** 15 }}", ST_TOO_LARGE, "longer than 100 bytes");
    assert_fails("{{ 'a' * 100 }}b", ST_TOO_LARGE, "longer than 100 bytes");
    assert_fails("{{ [1] * 10 ** 15 }}", ST_TOO_LARGE, "more memory");
    assert_fails("{% set r = range(9999) %}{% for a in r %}{{ '' if -1 in r }}{% endfor %}"
                 "{% for a in r %}{{ '' if -1 in r }}{% endfor %}",
                 ST_TOO_LARGE, "more steps");
    assert_fails("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", ST_TOO_LARGE, "deep");
    assert_fails("{% set n = namespace(l=[]) %}{% for a in range(999) %}{% set n.l = [n.l] %}"
                 "{% endfor %}{{ n.l == n.l }}",
                 ST_TOO_LARGE, "deep");
    static const char *const nests[][2] = {
        {"{{ ", "("}, {"{{ ", "not "}, {"{{ ", "-"}, {"{% set ", "("}, {"", "{% if 1 %}"}};
    for (size_t i = 0; i < COUNT_OF(nests); i++) {
        struct buf source = {0};
        buf_puts(&source, nests[i][0]);
        for (int n = 0; n < 2000; n++)
            buf_puts(&source, nests[i][1]);
        buf_puts(&source, i < 3 ? "1 }}" : "a %}");
        assert_fails(source.data, ST_TOO_LARGE, "deep");
        buf_free(&source);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_stored_cases),
        cmocka_unit_test(test_marks_follow_the_users_bytes),
        cmocka_unit_test(test_only_the_templates_placeholders_are_found),
        cmocka_unit_test(test_failures_say_where_and_why),
        cmocka_unit_test(test_a_list_grows_in_place_and_its_holders_see_no_change),
        cmocka_unit_test(test_everything_is_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
