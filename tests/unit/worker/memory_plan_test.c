#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "worker/kv_plan.h"
#include "worker/memory_plan.h"

#define GIB (UINT64_C(1) << 30)

static void test_every_layer_has_a_place_of_its_own(void **state) {
    (void)state;
    for (uint32_t n = 1; n <= 100; n++)
        for (uint32_t period = 1; period <= 13; period++) {
            uint32_t windows[100];
            for (uint32_t i = 0; i < n; i++)
                windows[i] = (i + 1) % period ? 4096 : 0;
            struct kv_layout kv;
            struct kv_place places[100];
            bool taken[KV_MAX_GROUPS][100] = {{0}};
            uint32_t planes = kv_plan_layers(windows, n, &kv, places);
            assert_in_range(kv.n_groups, 1, KV_MAX_GROUPS);
            for (uint32_t i = 0; i < n; i++) {
                assert_true(places[i].group < kv.n_groups && places[i].plane < planes);
                assert_int_equal(kv.window[places[i].group], windows[i]);
                assert_false(taken[places[i].group][places[i].plane]);
                taken[places[i].group][places[i].plane] = true;
            }
            if (n == 32 && period == 4) /* Command A+ wastes nothing */
                assert_true(planes == 8 && kv.n_groups == 4);
        }
}

static struct runner_info info;
static struct error error;
static uint64_t slot_bytes;

static enum status plan(struct runner_config config, uint64_t available) {
    info = (struct runner_info){.kv = {2, {32, 0}}, .max_seqs = 256, .max_batched_tokens = 16};
    struct memory_facts facts = {true,       80 * GIB, available, 30 * GIB, GIB / 16,
                                 slot_bytes, 100000,   1,         1};
    return memory_plan(&config, &facts, &info, &error);
}

static void test_pages_take_what_the_budget_leaves(void **state) {
    (void)state;
    assert_int_equal(plan((struct runner_config){.gpu_share = 0.5, .gpu_reserved = GIB}, 48 * GIB),
                     ST_OK);
    assert_int_equal(info.kv_pages, 8 * 16);
    assert_int_equal(info.max_model_len, (128 - 4) * KV_PAGE_TOKENS); /* the window needs 4 */
    assert_int_equal(info.max_seqs, 128 / (8 + 4));
}

static void test_what_does_not_fit_names_a_flag(void **state) {
    (void)state;
    assert_int_equal(plan((struct runner_config){.gpu_share = 0.3}, 48 * GIB), ST_NO_MEMORY);
    assert_non_null(strstr(error.text, "--gpu-memory-utilization gives 24576 MiB"));
    assert_int_equal(plan((struct runner_config){.gpu_share = 0.9}, GIB), ST_NO_MEMORY);
    assert_non_null(strstr(error.text, "only 1024 MiB of the GPU are free"));
    assert_int_equal(plan((struct runner_config){.kv_pages = 10, .max_model_len = 97}, GIB),
                     ST_NO_MEMORY);
    assert_non_null(strstr(error.text, "only 96 tokens"));
    assert_int_equal(plan((struct runner_config){.max_model_len = 100001}, GIB), ST_INVALID);
}

static void test_recurrent_slots_share_the_budget(void **state) {
    (void)state;
    slot_bytes = GIB / 4;
    assert_int_equal(plan((struct runner_config){.kv_bytes = 4 * GIB}, 48 * GIB), ST_OK);
    assert_int_equal(info.kv_pages, 2 * 16);
    assert_in_range(info.max_seqs, 1, 8);
    assert_int_equal(plan((struct runner_config){.kv_bytes = 4 * GIB, .max_seqs = 256}, 48 * GIB),
                     ST_NO_MEMORY);
    assert_non_null(strstr(error.text, "lower --max-num-seqs"));
    slot_bytes = 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_layer_has_a_place_of_its_own),
        cmocka_unit_test(test_pages_take_what_the_budget_leaves),
        cmocka_unit_test(test_what_does_not_fit_names_a_flag),
        cmocka_unit_test(test_recurrent_slots_share_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
