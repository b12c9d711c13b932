/* The stored cases are those of the `tokenizers` library; tests/reference checks that. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/text/detokenizer.h"
#include "lib/text/span.h"

#define BYTES "tests/fixtures/text/bytes"
#define PIECES "tests/fixtures/text/pieces"

static struct error err;

static int load_bytes(void **state) {
    *state = tokenizer_load(BYTES, &err);
    return *state == NULL;
}

static int unload(void **state) {
    tokenizer_free(*state);
    return 0;
}

static void check_encoding(const struct tokenizer *tok, const json_t *row) {
    const char *text = json_string_value(json_object_get(row, "text"));
    const json_t *ids = json_object_get(row, "ids");
    struct encode_options options = {.add_special_tokens = true, .limit = json_array_size(ids)};
    struct token_list list = {0};
    assert_int_equal(tokenizer_encode(tok, text, strlen(text), options, &list, &err), ST_OK);
    assert_int_equal(list.len, json_array_size(ids));
    for (size_t i = 0; i < list.len; i++)
        assert_int_equal(list.ids[i], json_integer_value(json_array_get(ids, i)));
    list.len = 0;
    if (--options.limit > 0)
        assert_int_equal(tokenizer_encode(tok, text, strlen(text), options, &list, &err),
                         ST_TOO_LARGE);
    free(list.ids);
}

static void check_decoding(const struct tokenizer *tok, const json_t *row) {
    const json_t *ids = json_object_get(row, "ids");
    struct detokenizer d = {.tokenizer = tok};
    struct buf text = {0};
    buf_puts(&text, "");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        detokenizer_push(&d, (int32_t)json_integer_value(json_array_get(ids, i)), &text);
        assert_int_equal(utf8_valid_prefix(text.data, text.len), text.len);
    }
    detokenizer_finish(&d, &text);
    assert_string_equal(text.data, json_string_value(json_object_get(row, "text")));
    buf_free(&text);
}

static void check_cases(const char *dir) {
    struct tokenizer *tok = tokenizer_load(dir, &err);
    json_t *cases, *row;
    assert_non_null(tok);
    assert_int_equal(json_read_file(dir, "cases.json", &cases, &err), ST_OK);
    size_t i;
    json_array_foreach(json_object_get(cases, "encode"), i, row) {
        check_encoding(tok, row);
    }
    assert_true(i > 0);
    json_array_foreach(json_object_get(cases, "decode"), i, row) {
        check_decoding(tok, row);
    }
    assert_true(i > 0);
    json_decref(cases);
    tokenizer_free(tok);
}

static void test_stored_cases(void **state) {
    (void)state;
    check_cases(BYTES);
    check_cases(PIECES);
}

/* How many times `spelling` comes out as its token. `marks` has a u under the user's bytes. */
static int count_token(const struct tokenizer *tok, const char *spelling, const char *text,
                       const char *marks) {
    struct marked in = {0};
    for (size_t i = 0; text[i]; i++)
        marked_append(&in, text + i, 1, marks[i] == 'u');
    struct token_list list = {0};
    struct encode_options options = {.marks = in.marks.data};
    assert_int_equal(tokenizer_encode(tok, text, in.text.len, options, &list, &err), ST_OK);
    int count = 0;
    for (size_t i = 0; i < list.len; i++)
        count += list.ids[i] == tokenizer_find(tok, spelling);
    free(list.ids);
    marked_free(&in);
    return count;
}

static void test_a_user_cannot_spell_a_special_token(void **state) {
    assert_int_equal(count_token(*state, "<end>", "<end><end>", "uuuuu....."), 1);
    assert_int_equal(count_token(*state, "<end>", "<end><end>", "u........u"), 0);
    assert_int_equal(count_token(*state, "<end>", "<end>", ".uuu."), 1);
    assert_int_equal(count_token(*state, "<s>", "<s>>", "...u"), 1);
    assert_int_equal(count_token(*state, "<t>", "<t>", "uuu"), 1); /* added, but not special */
}

static void test_look_ups(void **state) {
    const struct tokenizer *tok = *state;
    size_t len;
    const char *bytes = tokenizer_bytes(tok, tokenizer_find(tok, "Ġthe"), &len);
    assert_int_equal(len, 4);
    assert_memory_equal(bytes, " the", 4);
    assert_int_equal(tokenizer_find(tok, "absent"), -1);
    assert_int_equal(tokenizer_find(tok, "hat"), tokenizer_size(tok) - 1);
    assert_true(tokenizer_is_special(tok, tokenizer_find(tok, "<end>")));
    const int32_t nothing[] = {-1, tokenizer_size(tok), INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(nothing); i++) {
        tokenizer_bytes(tok, nothing[i], &len);
        assert_int_equal(len, 0);
        assert_false(tokenizer_is_special(tok, nothing[i]));
    }
}

static void test_decoding_options(void **state) {
    (void)state;
    struct tokenizer *tok = tokenizer_load(PIECES, &err);
    struct detokenizer d = {.tokenizer = tok, .skip_special_tokens = true, .mid_text = true};
    struct buf text = {0};
    static const char *const tokens[] = {"▁the", "<0xC3>", "<end>", "<0xA9>", "<t>"};
    static const char *const so_far[] = {" the", " the", " the", " theé", " theé<t>"};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        detokenizer_push(&d, tokenizer_find(tok, tokens[i]), &text);
        assert_string_equal(text.data, so_far[i]);
    }
    buf_free(&text);
    tokenizer_free(tok);
}

/* A quadratic stage would not get through these before the test is given up. */
static void test_long_runs(void **state) {
    enum { REPEATS = 300000 };
    static const struct {
        const char *unit;
        size_t tokens;
    } runs[] = {{"a", REPEATS / 4 + 1},
                {"1", REPEATS + 1},
                {" ", REPEATS / 2 + 2},
                {"\u0301\u0323", 4 * REPEATS + 1}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        struct buf text = {0};
        for (int n = 0; n < REPEATS; n++)
            buf_puts(&text, runs[i].unit);
        buf_putc(&text, 'b');
        struct token_list list = {0};
        struct encode_options options = {.limit = 100};
        assert_int_equal(tokenizer_encode(*state, text.data, text.len, options, &list, &err),
                         ST_TOO_LARGE);
        assert_in_range(list.len, 0, 1000);
        list.len = options.limit = 0;
        assert_int_equal(tokenizer_encode(*state, text.data, text.len, options, &list, &err),
                         ST_OK);
        assert_int_equal(list.len, runs[i].tokens);
        free(list.ids);
        buf_free(&text);
    }
}

static void test_text_must_be_utf8(void **state) {
    struct token_list list = {0};
    assert_int_equal(tokenizer_encode(*state, "ab\xC3", 3, (struct encode_options){0}, &list, &err),
                     ST_INVALID);
    assert_string_equal(err.text, "the text is not UTF-8 at byte 2");
}

static void test_what_is_not_supported_is_named(void **state) {
    (void)state;
    static const char *const changes[][3] = {
        {"\"BPE\"", "\"Unigram\"", "model.type 'Unigram' is not supported"},
        {"\"NFC\"", "\"Lowercase\"", "normalizer.type 'Lowercase' is not supported"},
        {"\"Split\"", "\"Whitespace\"", "pre_tokenizer.type 'Whitespace' is not supported"},
        {"\"TemplateProcessing\"", "\"BertProcessing\"", "'BertProcessing' is not supported"},
        {"\"dropout\": null", "\"dropout\": 0.1", "model.dropout is not supported"},
        {"(?i:", "\\\\h(?i:", "\\h is not supported"},
        {"(?i:", "((?i:", "pre_tokenizer.pattern cannot be used"},
        {"[\"th\", \"e\"]", "[\"th\", \"a\"]", "model.merges[1]"},
        {"\"a\": 0", "\"a\": 99999999999", "model.vocab"},
    };
    struct buf good = {0};
    assert_int_equal(file_read(BYTES "/tokenizer.json", &good, &err), ST_OK);
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        const char *at = strstr(good.data, changes[i][0]);
        assert_non_null(at);
        struct buf bad = {0};
        buf_printf(&bad, "%.*s%s%s", (int)(at - good.data), good.data, changes[i][1],
                   at + strlen(changes[i][0]));
        assert_null(tokenizer_parse(bad.data, bad.len, &err));
        if (!strstr(err.text, changes[i][2]))
            fail_msg("'%s' lacks '%s'", err.text, changes[i][2]);
        buf_free(&bad);
    }
    for (size_t len = 0; len < good.len - 1; len += 7)
        assert_null(tokenizer_parse(good.data, len, &err));
    buf_free(&good);
    assert_null(tokenizer_load("tests/fixtures/text", &err));
    assert_int_equal(err.code, ST_NOT_FOUND);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_user_cannot_spell_a_special_token),
        cmocka_unit_test(test_look_ups),
        cmocka_unit_test(test_decoding_options),
        cmocka_unit_test(test_long_runs),
        cmocka_unit_test(test_text_must_be_utf8),
        cmocka_unit_test(test_what_is_not_supported_is_named),
        cmocka_unit_test(test_stored_cases),
    };
    return cmocka_run_group_tests(tests, load_bytes, unload);
}
