#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/macros.h"
#include "lib/base/rng.h"
#include "router/output/answer.h"
#include "router/output/json_out.h"

static size_t random_word(struct rng *rng, char *out, size_t most) {
    size_t len = 1 + rng_below(rng, (uint32_t)most);
    for (size_t i = 0; i < len; i++)
        out[i] = (char)('a' + rng_below(rng, 2));
    return len;
}

/* The longest prefix of any stop string that the text ends with: a whole one, or a proper one. */
static size_t longest_ending(const struct stops *s, const char *text, size_t len, bool whole) {
    size_t longest = 0;
    for (const struct stop *stop = s->items; stop < s->items + s->count; stop++)
        for (size_t n = 1; n <= MIN(len, stop->len); n++)
            if ((n == stop->len) == whole && memcmp(text + len - n, stop->text, n) == 0)
                longest = MAX(longest, n);
    return longest;
}

static void test_stops_equal_a_plain_search(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        struct rng rng = {seed, 0};
        struct stops stops = {0};
        char text[64];
        for (int i = 0; i < 3; i++)
            stops_add(&stops, text, random_word(&rng, text, 9));
        size_t len = random_word(&rng, text, sizeof text);
        for (size_t at = 0, used; at < len; at += used) {
            size_t piece = 1 + rng_below(&rng, 5);
            const struct stop *found = stops_read(&stops, text + at, MIN(piece, len - at), &used);
            for (size_t end = at + 1; end < at + used; end++)
                assert_int_equal(longest_ending(&stops, text, end, true), 0);
            assert_int_equal(found ? found->len : 0, longest_ending(&stops, text, at + used, true));
            assert_int_equal(stops_in_doubt(&stops),
                             longest_ending(&stops, text, at + used, false));
        }
        stops_free(&stops);
    }
}

/* Plays the text's tokens and checks what is sent, with a bar after each token. */
static void expect_pieces(struct answer a, const char *text, const char *stop, const char *pieces) {
    struct error err;
    struct tokenizer *tokenizer = tokenizer_load("tests/fixtures/colour", &err);
    struct token_list tokens = {0};
    assert_non_null(tokenizer);
    assert_int_equal(
        tokenizer_encode(tokenizer, text, strlen(text), (struct encode_options){0}, &tokens, &err),
        ST_OK);
    a.detokenizer.tokenizer = tokenizer;
    a.max_tokens = a.max_tokens ? a.max_tokens : (uint32_t)tokens.len;
    stops_add(&a.stops, stop, strlen(stop));
    struct buf sent = {0};
    for (size_t i = 0; !a.finish; i++) {
        answer_push(&a, &(Pb__Output){.token = (uint32_t)tokens.ids[i]});
        assert_int_equal(answer_picks(&a, 0)->token, tokens.ids[i]);
        buf_append(&sent, a.text.data, a.n_ready);
        buf_putc(&sent, '|');
        answer_sent(&a);
    }
    assert_string_equal(sent.data, pieces);
    buf_free(&sent);
    answer_free(&a);
    free(tokens.ids);
    tokenizer_free(tokenizer);
}

static void test_text_is_held_only_while_in_doubt(void **state) {
    (void)state;
    struct answer plain = {0};
    expect_pieces(plain, " red and blue", "d and b", " re|||");
    expect_pieces(plain, " red and blue", "d and g", " re||d and blue|");
    expect_pieces(plain, " red and", "d and g", " re|d and|");
    expect_pieces((struct answer){.include_stop = true}, " red and blue", "d and b",
                  " red| and| b|");
    expect_pieces((struct answer){.min_tokens = 1}, " red and red", "red", " red| and| |");
    expect_pieces(plain, "\xE2\x82\xAC red", "x", "||\xE2\x82\xAC| red|");
    expect_pieces((struct answer){.max_tokens = 2}, "\xE2\x82\xAC", "x", "|\xEF\xBF\xBD|");
}

static void test_json_is_valid_whatever_the_bytes(void **state) {
    (void)state;
    struct buf out = {0};
    static const char bytes[] = "a\"\\\n\0\x1f\xC3\xA9\xFF\xE2\x80\xA8\xE2\x82";
    assert_int_equal(json_out_bytes(&out, bytes, sizeof bytes - 1), 10);
    json_out_logprob(&out, -INFINITY);
    json_out_logprob(&out, NAN);
    json_out_logprob(&out, -0.25F);
    assert_string_equal(out.data,
                        "\"a\\\"\\\\\\n\\u0000\\u001f\xC3\xA9\xEF\xBF\xBD\\u2028\xEF\xBF\xBD\""
                        "-9999.0-9999.0-0.25");
    buf_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_stops_equal_a_plain_search),
        cmocka_unit_test(test_text_is_held_only_while_in_doubt),
        cmocka_unit_test(test_json_is_valid_whatever_the_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
