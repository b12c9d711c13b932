/* What a worker does with grammars and vocabularies that no router of ours would send. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/grammar/grammar.h"
#include "lib/grammar/matcher.h"
#include "lib/grammar/vocabulary.h"

enum { A, B, AB, A_AGAIN, MARKER, TOKENS };

static struct buf packed_vocabulary(void) {
    struct token_text tokens[] = {{(const uint8_t *)"b", 1, B},
                                  {(const uint8_t *)"ab", 2, AB},
                                  {(const uint8_t *)"a", 1, A},
                                  {(const uint8_t *)"a", 1, A_AGAIN},
                                  {NULL, 0, MARKER}};
    struct buf packed = {0};
    vocabulary_pack(tokens, COUNT_OF(tokens), &packed);
    return packed;
}

static int set_up(void **state) {
    struct buf packed = packed_vocabulary();
    *state = matcher_pool_new(packed.data, packed.len, TOKENS, &(struct error){0});
    buf_free(&packed);
    return !*state;
}

static int tear_down(void **state) {
    matcher_pool_free(*state);
    return 0;
}

/* A grammar of one state with these edges. */
static struct matcher *loop(struct matcher_pool *pool, struct grammar_edge *edges, uint32_t n,
                            struct error *err) {
    struct buf packed = {0};
    grammar_pack(&(struct grammar){&(struct grammar_state){0, n, 0}, edges, 1, .n_edges = n},
                 &packed);
    struct matcher *m = matcher_new(pool, packed.data, packed.len, err);
    buf_free(&packed);
    return m;
}

static uint32_t mask_of(struct matcher *m) {
    uint32_t mask;
    assert_int_equal(matcher_mask(m, &mask, &(struct error){0}), ST_OK);
    return mask;
}

static void tokens_with_the_same_bytes_are_all_allowed(void **state) {
    struct error err;
    struct matcher *m = loop(*state, &(struct grammar_edge){.low = 'a', .high = 'a'}, 1, &err);
    matcher_pool_free(*state); /* which its matcher keeps alive */
    *state = NULL;
    assert_int_equal(mask_of(m), 1 << A | 1 << A_AGAIN);
    assert_int_equal(matcher_advance(m, A_AGAIN, &err), ST_OK);
    assert_int_equal(matcher_advance(m, UINT32_MAX, &err), ST_INVALID);
    matcher_free(m);
}

static void other_tokens_are_those_that_are_not_named(void **state) {
    struct error err;
    struct grammar_edge edges[] = {{.kind = EDGE_OTHER_TOKEN},
                                   {.kind = EDGE_TOKEN, .value = MARKER}};
    struct grammar_state states[] = {{0, 1, 0}, {1, 1, 0}};
    struct buf packed = {0};
    grammar_pack(&(struct grammar){states, edges, 2, .n_edges = 2}, &packed);
    struct matcher *m = matcher_new(*state, packed.data, packed.len, &err);
    assert_int_equal(mask_of(m), (1 << MARKER) - 1);
    assert_int_equal(matcher_advance(m, AB, &err), ST_OK);
    assert_int_equal(matcher_advance(m, MARKER, &err), ST_INVALID);
    matcher_free(m);
    for (size_t len = 0; len < packed.len; len++)
        assert_null(matcher_new(*state, packed.data, len, &err));
    packed.data[0]++;
    assert_null(matcher_new(*state, packed.data, packed.len, &err));
    assert_non_null(strstr(err.text, "version 2"));
    buf_free(&packed);
}

static void a_dead_end_fails_and_masks_nothing(void **state) {
    struct error err;
    struct matcher *m = loop(*state, &(struct grammar_edge){.low = 'z', .high = 'z'}, 1, &err);
    uint32_t mask = 0;
    assert_int_equal(matcher_mask(m, &mask, &err), ST_INVALID);
    assert_int_equal(mask, UINT32_MAX);
    matcher_free(m);
}

static void malformed_and_endless_grammars_are_refused(void **state) {
    struct {
        struct grammar_edge edge;
        const char *words;
    } cases[] = {{{.kind = EDGE_RETURN + 1}, "malformed"},
                 {{.target = 1}, "malformed"},
                 {{.low = 2, .high = 1}, "malformed"},
                 {{.kind = EDGE_TOKEN, .value = TOKENS}, "malformed"},
                 {{.kind = EDGE_CALL, .value = 1}, "malformed"},
                 {{.kind = EDGE_CALL, .least = 1}, "malformed"},
                 {{.kind = EDGE_CALL}, "too costly"}}; /* which calls itself for ever */
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error err;
        assert_null(loop(*state, &cases[i].edge, 1, &err));
        assert_non_null(strstr(err.text, cases[i].words));
    }
}

static void malformed_vocabularies_are_refused(void **state) {
    (void)state;
    struct error err;
    struct buf packed = packed_vocabulary();
    assert_null(matcher_pool_new(packed.data, packed.len - 1, TOKENS, &err));
    assert_null(matcher_pool_new(packed.data, packed.len, A_AGAIN, &err));
    packed.data[packed.len - 1] = 'A';
    assert_null(matcher_pool_new(packed.data, packed.len, TOKENS, &err));
    assert_non_null(strstr(err.text, "out of order"));
    buf_free(&packed);
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(tokens_with_the_same_bytes_are_all_allowed),
        TEST(other_tokens_are_those_that_are_not_named),
        TEST(a_dead_end_fails_and_masks_nothing),
        TEST(malformed_and_endless_grammars_are_refused),
        TEST(malformed_vocabularies_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
