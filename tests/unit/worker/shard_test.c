#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "worker/models/shard.h"

static void test_shards_cover_everything_once(void **state) {
    (void)state;
    static const uint32_t vocabs[] = {571, 49280, 248094, 248320},
                          widths[] = {64, 104, 4304, 17408};
    for (uint32_t size = 1; size <= MAX_RANKS; size++)
        for (size_t i = 0; i < COUNT_OF(vocabs); i++) {
            uint32_t tokens = 0, width = 0;
            for (struct group g = {.size = size}; g.rank < size; g.rank++) {
                struct shard v = shard_vocab(&g, vocabs[i]), w = shard_width(&g, widths[i], 8);
                assert_true(v.first == tokens && v.n > 0 && v.first % 8 == 0);
                assert_true(w.first == width && w.n > 0 && w.n % 8 == 0);
                tokens += v.n;
                width += w.n;
            }
            assert_true(tokens == vocabs[i] && width == widths[i]);
        }
}

static void test_a_rank_has_the_kv_heads_of_its_queries(void **state) {
    (void)state;
    static const uint32_t heads[][2] = {{128, 8}, {24, 4}, {16, 2}, {48, 16}, {9, 3}, {15, 5}};
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        for (uint32_t size = 1; size <= MAX_RANKS; size++) {
            struct error err;
            struct shard_limits limits = {heads[i][0], heads[i][1], 0, 0, 512, 49280, 64, 8};
            if (shard_check(&limits, size, &err) != ST_OK)
                continue;
            for (struct group g = {.size = size}; g.rank < size; g.rank++) {
                struct shard q = shard_heads(&g, heads[i][0]), kv = shard_heads(&g, heads[i][1]);
                for (uint32_t h = 0; h < q.n; h++)
                    assert_int_equal(kv.first + h * kv.n / q.n, (q.first + h) * kv.total / q.total);
            }
        }
}

static void test_published_shapes_name_their_degrees(void **state) {
    (void)state;
    struct error err;
    assert_int_equal(
        shard_check(&(struct shard_limits){24, 4, 48, 16, 17408, 248320, 256, 8}, 3, &err),
        ST_INVALID);
    assert_non_null(strstr(err.text, "can be 1, 2, 4, 8"));
    assert_int_equal(shard_check(&(struct shard_limits){9, 3, 0, 0, 1536, 49280, 64, 8}, 2, &err),
                     ST_INVALID);
    assert_string_equal(strstr(err.text, "can be"), "can be 1, 3");
}

static void test_fp8_blocks_are_never_cut(void **state) {
    (void)state;
    struct error err;
    struct shard_limits narrow_experts = {16, 2, 32, 16, 512, 248320, 256, SCALE_BLOCK};
    assert_int_equal(shard_check(&narrow_experts, 8, &err), ST_INVALID);
    assert_string_equal(strstr(err.text, "FP8"),
                        "FP8 blocks; --tensor-parallel-size can be 1, 2, 4");
    struct shard_limits narrow_heads = {32, 8, 0, 0, 8192, 49280, 64, SCALE_BLOCK};
    assert_int_equal(shard_check(&narrow_heads, 8, &err), ST_INVALID);
    assert_string_equal(strstr(err.text, "can be"), "can be 1, 2, 4");
    struct shard last = shard_width(&(struct group){.rank = 1, .size = 2}, 384, SCALE_BLOCK);
    assert_true(last.first == 128 && last.n == 256);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shards_cover_everything_once),
        cmocka_unit_test(test_a_rank_has_the_kv_heads_of_its_queries),
        cmocka_unit_test(test_published_shapes_name_their_degrees),
        cmocka_unit_test(test_fp8_blocks_are_never_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
