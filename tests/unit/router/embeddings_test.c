#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/mem.h"
#include "router/cache/memo.h"
#include "router/dispatch/embeddings.h"

enum { ROW_BYTES = 1000, COST = ROW_BYTES + EMBEDDING_OVERHEAD_BYTES };

#define KEY(n) (&(struct digest){{n}})

static void make(struct embeddings *c, uint8_t key, uint32_t rows, struct reader *reader) {
    embeddings_add(c, KEY(key), rows, (uint64_t)2 * rows * ROW_BYTES, reader);
    embeddings_put(c, reader->embedding,
                   (struct row_run){0, rows, .row_bytes = ROW_BYTES, xcalloc(rows, ROW_BYTES)});
}

static void pass(struct embeddings *c, uint8_t key, uint32_t rows) {
    struct reader reader = {0};
    make(c, key, rows, &reader);
    embeddings_release(c, &reader);
}

static void test_the_least_recently_used_goes(void **state) {
    (void)state;
    struct embeddings c;
    struct reader reader = {0};
    embeddings_init(&c, (uint64_t)2 * COST);
    for (uint8_t key = 1; key <= 2; key++) {
        pass(&c, key, 1);
        embeddings_remember(&c, KEY(10 + key), KEY(key));
    }
    embeddings_hold(&c, embeddings_recall(&c, KEY(11)), &reader);
    embeddings_release(&c, &reader);
    pass(&c, 3, 1);
    pass(&c, 4, 3); /* too large, so it evicts nothing */
    assert_true(embeddings_find(&c, KEY(1)) && embeddings_find(&c, KEY(3)));
    assert_false(embeddings_recall(&c, KEY(12)) || embeddings_find(&c, KEY(4)));
    assert_int_equal(c.cached_bytes, 2 * COST);
    assert_int_equal(c.passing_bytes, 0);
    embeddings_free(&c);
}

static void test_rows_with_a_reader_are_never_evicted(void **state) {
    (void)state;
    struct embeddings c;
    struct reader first = {0}, second = {0};
    embeddings_init(&c, COST);
    make(&c, 1, 1, &first);
    make(&c, 2, 1, &second);
    assert_ptr_equal(embeddings_find(&c, KEY(1)), first.embedding);
    assert_ptr_equal(embeddings_find(&c, KEY(2)), second.embedding);
    assert_int_equal(c.cached_bytes, COST);
    assert_int_equal(c.passing_bytes, ROW_BYTES);
    embeddings_release(&c, &first);
    embeddings_release(&c, &second);
    assert_true(!embeddings_find(&c, KEY(1)) && embeddings_find(&c, KEY(2)));
    embeddings_add(&c, KEY(3), 1, ROW_BYTES, &first);
    embeddings_release(&c, &first); /* before its rows came */
    assert_null(embeddings_find(&c, KEY(3)));
    assert_int_equal(c.passing_bytes, 0);
    embeddings_free(&c);
}

static void test_a_memo_keeps_what_was_last_used(void **state) {
    (void)state;
    struct memo *m = memo_new(1, 2, 2);
    memo_put(m, "a", "1");
    memo_put(m, "b", "2");
    memo_put(m, "b", "3");
    assert_string_equal(memo_get(m, "b"), "3");
    assert_string_equal(memo_get(m, "a"), "1");
    memo_put(m, "c", "4");
    assert_null(memo_get(m, "b"));
    assert_string_equal(memo_get(m, "a"), "1");
    assert_string_equal(memo_get(m, "c"), "4");
    memo_free(m);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_least_recently_used_goes),
        cmocka_unit_test(test_rows_with_a_reader_are_never_evicted),
        cmocka_unit_test(test_a_memo_keeps_what_was_last_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
