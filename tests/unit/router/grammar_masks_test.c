/* Masks take short cuts: by alphabet, by forgetting far counts, and through what a pool has learnt.
 * Advancing takes none of the first two, so each token's bit is checked against that. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "lib/grammar/masks.h"
#include "lib/grammar/matcher.h"
#include "router/grammar/constraint.h"

enum { TOKENS = 2500, STOP = TOKENS - 1, WORDS = CEIL_DIV(TOKENS, 32) };

static struct buf vocabulary;

/* Each byte, and runs of pieces from one list or two, some of them long. */
static int make_vocabulary(void **state) {
    (void)state;
    static const char *const pieces[][6] = {
        {"a", "b", "c", "x", "z", "foo"},
        {"A", "a", "Z", "b", "Q", "e"},
        {"é", "中", "я", "a", "한", "B"},
        {"1", "0", "-", ".", " ", "_"},
        {"\"", ",", "]", "}", ":", "["},
        {"\\", "n", "\n", "<", "\\u00", "\xE4\xB8"},
        {"\\uD83d", "\\ude00", "\\ud83d\\uDE00", "\\ud7ff", "\\\"", "\""},
        {"😀", "\u2028", "\u3000", "٣", "…", "!"}};
    static struct buf texts[STOP];
    static struct token_text tokens[STOP];
    struct rng rng = {1, 0};
    for (uint32_t id = 0; id < STOP; id++) {
        uint32_t lists[] = {rng_below(&rng, COUNT_OF(pieces)), rng_below(&rng, COUNT_OF(pieces))};
        uint32_t n = id < 256 ? 0 : 1 + rng_below(&rng, id % 4 ? 4 : 30);
        if (id < 256 || id % 3 == 0)
            buf_putc(&texts[id], (char)(id < 256 ? id : ' '));
        for (uint32_t i = 0; i < n; i++)
            buf_puts(&texts[id], pieces[lists[id % 5 == 0 && i == n - 1]][rng_below(&rng, 6)]);
        tokens[id] = (struct token_text){(uint8_t *)texts[id].data, (uint32_t)texts[id].len, id};
    }
    vocabulary_pack(tokens, STOP, &vocabulary);
    return 0;
}

static struct buf compile(const char *schema) {
    static const uint32_t stop = STOP;
    struct answer_frame frame = {-1, -1, -1, -1, -1, -1, CALL_SYNTAX_NONE, &stop, 1};
    json_t *json = json_loads(schema, 0, NULL);
    struct constraint c = {.content = CONTENT_SCHEMA, .rule = json, .field = "schema"};
    struct buf packed = {0};
    struct error err;
    if (constraint_compile(&c, &frame, &packed, &err) != ST_OK)
        fail_msg("%s: %s", schema, err.text);
    json_decref(json);
    return packed;
}

static bool allows(const uint32_t *mask, uint32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static uint32_t pick(struct rng *rng, const uint32_t *mask) {
    for (;;) {
        uint32_t token = rng_below(rng, TOKENS);
        if (allows(mask, token))
            return token;
    }
}

static void check_walk(struct automaton *a, const struct vocabulary *v, struct rng *rng) {
    uint32_t *scratch = xcalloc(v->n_words, sizeof *scratch), mask[WORDS];
    a->work_left = INT64_MAX;
    uint32_t place = automaton_start(a);
    for (uint32_t step = 0, token = 0; step < 60 && token != STOP; step++) {
        assert_true(masks_write(a, v, place, scratch, mask));
        for (uint32_t t = 0; t < TOKENS; t++)
            if (allows(mask, t) != (automaton_read(a, place, vocabulary_token(v, t)) != PLACE_DEAD))
                fail_msg("step %u: the mask is wrong about token %u", step, t);
        token = pick(rng, mask);
        place = automaton_read(a, place, vocabulary_token(v, token));
        if (step % 16 == 15) {
            automaton_compact(a, &place, 1);
            a->work_left = INT64_MAX;
        }
    }
    free(scratch);
}

static void a_mask_allows_just_what_advancing_does(void **state) {
    (void)state;
    static const char *const schemas[] = {
        "{}",
        "{\"items\": {\"minLength\": 3, \"maxLength\": 26}, \"minItems\": 4, \"maxItems\": 9}",
        "{\"minLength\": 200, \"maxLength\": 260}",
        "{\"items\": {\"enum\": [1, \"a\"]}, \"minItems\": 130, \"maxItems\": 140}",
        "{\"pattern\": \"^[a-z ]{30,90}$\"}",
        "{\"pattern\": \"^\\\\S+( \\\\S+)*$\", \"minLength\": 180, \"maxLength\": 200}",
        "{\"pattern\": \"^[^,!]*foo\\\\D{0,5}$\", \"maxLength\": 150}",
        "{\"pattern\": \"^.{20,70}$\"}",
        "{\"items\": {\"pattern\": \"^[^,]*$\", \"maxLength\": 7}, \"minItems\": 20}",
        ("{\"items\": {\"anyOf\": [{\"maxLength\": 2}, {\"minLength\": 4, \"maxLength\": 9}]},"
         "\"minItems\": 20}"),
        "{\"items\": {\"maxLength\": 2}, \"minItems\": 30}",
        "{\"items\": {\"format\": \"email\", \"maxLength\": 40}, \"minItems\": 3}",
    };
    struct vocabulary v;
    struct error err;
    assert_int_equal(vocabulary_unpack(vocabulary.data, vocabulary.len, TOKENS, &v, &err), ST_OK);
    for (size_t i = 0; i < COUNT_OF(schemas); i++) {
        struct buf packed = compile(schemas[i]);
        struct grammar g;
        assert_int_equal(grammar_unpack(packed.data, packed.len, TOKENS, &g, &err), ST_OK);
        struct automaton a;
        automaton_init(&a, &g);
        for (uint64_t seed = 0; seed < 4; seed++)
            check_walk(&a, &v, &(struct rng){seed, 0});
        automaton_free(&a);
        grammar_free(&g);
        buf_free(&packed);
    }
    vocabulary_free(&v);
}

static void feed(struct matcher *m, const char *text, int times) {
    struct error err;
    for (int i = 0; i < times; i++)
        for (const char *c = text; *c; c++)
            if (matcher_advance(m, (uint8_t)*c, &err) != ST_OK)
                fail_msg("%s", err.text);
}

static void assert_next(struct matcher *m, char allowed, char barred) {
    uint32_t mask[WORDS];
    assert_int_equal(matcher_mask(m, mask, &(struct error){0}), ST_OK);
    assert_true(allows(mask, (uint8_t)allowed));
    assert_false(allows(mask, (uint8_t)barred));
}

/* The long string makes more places than an automaton can number. */
static void matchers_keep_their_places_when_a_grammar_starts_afresh(void **state) {
    (void)state;
    struct error err;
    struct matcher_pool *pool = matcher_pool_new(vocabulary.data, vocabulary.len, TOKENS, &err);
    struct buf packed =
        compile("{\"anyOf\": [{\"items\": {\"$ref\": \"#\"}}, {\"maxLength\": 70000}]}");
    struct matcher *idle = matcher_new(pool, packed.data, packed.len, &err);
    struct matcher *busy = matcher_new(pool, packed.data, packed.len, &err);
    feed(idle, "[", 3);
    feed(busy, "[\"", 1);
    feed(busy, "a", 69999);
    assert_next(busy, 'a', '\n');
    feed(busy, "a", 1);
    assert_next(busy, '"', 'a');
    feed(idle, "]", 2);
    assert_next(idle, ']', '[');
    feed(idle, "]", 1);
    assert_int_equal(matcher_advance(idle, STOP, &err), ST_OK);
    matcher_free(idle);
    matcher_free(busy);
    matcher_pool_free(pool);
    buf_free(&packed);
}

static void branches_that_begin_alike_do_not_multiply_with_depth(void **state) {
    (void)state;
    struct error err;
    struct matcher_pool *pool = matcher_pool_new(vocabulary.data, vocabulary.len, TOKENS, &err);
    struct buf packed =
        compile("{\"anyOf\": [{\"const\": 0},"
                "{\"prefixItems\": [{\"$ref\": \"#\"}, {\"const\": 1}], \"minItems\": 2},"
                "{\"prefixItems\": [{\"$ref\": \"#\"}, {\"const\": 2}], \"minItems\": 2}]}");
    struct matcher *m = matcher_new(pool, packed.data, packed.len, &err);
    feed(m, "[", 500);
    feed(m, "0", 1);
    feed(m, ",1],2]", 249);
    feed(m, ",2],", 1);
    assert_next(m, '1', '3');
    matcher_free(m);
    matcher_pool_free(pool);
    buf_free(&packed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mask_allows_just_what_advancing_does),
        cmocka_unit_test(matchers_keep_their_places_when_a_grammar_starts_afresh),
        cmocka_unit_test(branches_that_begin_alike_do_not_multiply_with_depth),
    };
    return cmocka_run_group_tests(tests, make_vocabulary, NULL);
}
