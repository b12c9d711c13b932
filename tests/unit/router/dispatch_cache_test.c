/* What is decoded, encoded and sent when tiles come again, and where conversations go. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "router/dispatch/affinity.h"
#include "tests/unit/router/dispatch_world.h"

enum { AMPLE = 1 << 20 };

/* Peer 0 is a worker and peer 1 an encoder. Each request's first picture is file 1. */
static struct world *open_world(uint64_t cache_bytes) {
    struct world *w = world_new((struct dispatch_config){
        .cross_request_batching = true, .affinity = true, .embedding_cache_bytes = cache_bytes});
    world_add_worker(w);
    world_add_encoder(w, 1);
    w->files[0] = 1;
    return w;
}

static void finish(struct world *w) {
    world_settle(w);
    world_free(w);
}

static void answer(struct world *w, uint32_t file, uint32_t tiles) {
    w->files[0] = file;
    struct client *c = world_submit(w, 1, tiles, 1);
    world_settle(w);
    world_expect_answer(c);
}

static void expect_work(const struct world *w, uint64_t decoded, uint64_t encoded) {
    assert_int_equal(w->metrics.pictures_decoded, decoded);
    assert_int_equal(w->metrics.encoder_tiles, encoded);
}

static void test_only_new_files_are_decoded_and_new_tiles_encoded(void **state) {
    (void)state;
    struct world *w = open_world(AMPLE);
    answer(w, 1, 6);
    expect_work(w, 1, 4); /* two repeat */
    answer(w, 1, 6);
    expect_work(w, 1, 4);
    answer(w, 2, 6);
    expect_work(w, 2, 5);
    assert_int_equal(w->metrics.embedding_queries, 18);
    assert_int_equal(w->metrics.embedding_hits, 13);
    assert_int_equal(w->metrics.tiles_sent, 18);
    w->kind = JOB_ENCODE_ONLY;
    struct client *c = world_submit(w, 1, 6, 0);
    assert_true(dispatch_send_rows(w->dispatch));
    world_expect_answer(c);
    assert_int_equal(c->n_pieces, 6);
    expect_work(w, 2, 5);
    finish(w);
}

static void test_without_a_cache_nothing_is_shared(void **state) {
    (void)state;
    struct world *w = open_world(0);
    answer(w, 1, 6);
    answer(w, 1, 6);
    expect_work(w, 2, 12);
    assert_int_equal(w->metrics.embedding_queries + world_gauges(w).embedding_cache_bytes, 0);
    finish(w);
}

static void test_a_tile_is_encoded_while_the_next_is_cut(void **state) {
    (void)state;
    struct world *w = open_world(AMPLE);
    world_submit_wanted(w, 1, 3, 1);
    assert_false(world_encode_tile(&w->peers[1]));
    world_cut_tile(w, 0);
    assert_true(world_encode_tile(&w->peers[1]));
    expect_work(w, 0, 1);
    finish(w);
}

static void test_a_picture_that_is_being_cut_is_waited_for(void **state) {
    (void)state;
    for (int cached = 0; cached <= 1; cached++) {
        struct world *w = open_world(cached ? AMPLE : 0);
        const struct client *first = world_submit_wanted(w, 1, 3, 1);
        w->sibling = cached ? NULL : first;
        const struct client *second = world_submit_wanted(w, 1, 3, 1);
        assert_int_equal(w->n_cuts, 1);
        world_settle(w);
        world_expect_answer(second);
        expect_work(w, 1, 3);
        finish(w);
    }
}

static void test_spans_that_the_worker_holds_cost_nothing(void **state) {
    (void)state;
    struct world *w = open_world(0);
    struct client *c = world_submit(w, 2, 2, 1);
    c->rows_held[0] = c->rows_held[1] = c->rows_held[2] = TILE_ROWS;
    world_settle(w);
    world_expect_answer(c);
    expect_work(w, 1, 1);
    assert_int_equal(w->metrics.tiles_sent, 1);
    finish(w);
}

static void test_a_waiter_outlives_the_request_that_started_its_tiles(void **state) {
    (void)state;
    for (int fails = 0; fails < 2; fails++) {
        struct world *w = open_world(1);
        struct client *first = world_submit_wanted(w, 1, 4, 1);
        world_finish_cuts(w); /* two tiles are at the encoder, and two queued */
        struct client *waiter = world_submit_wanted(w, 1, 4, 1);
        world_encode_rows(&w->peers[1], 1);
        if (fails)
            world_refuse_batch(&w->peers[1], false);
        else
            dispatch_cancel(w->dispatch, first->job, w->now);
        assert_null(first->job);
        assert_false(w->peers[1].batches[0].cancelled);
        world_settle(w);
        world_expect_answer(waiter);
        expect_work(w, 1, 4);
        finish(w);
    }
}

static void test_a_waiter_lends_its_priority(void **state) {
    (void)state;
    struct world *w = open_world(AMPLE);
    w->priority = 1;
    w->files[0] = 0;
    world_submit_wanted(w, 1, 20, 1);
    w->priority = 2;
    w->files[0] = 1;
    world_submit_wanted(w, 1, 3, 1);
    world_finish_cuts(w);
    w->priority = 0;
    struct client *urgent = world_submit_wanted(w, 1, 3, 1);
    while (!world_generate(urgent))
        assert_true(world_encode_tile(&w->peers[1]));
    expect_work(w, 2, WORLD_BATCHES + 3);
    finish(w);
}

static void test_a_waiter_does_not_wait_for_ever_for_an_encoder(void **state) {
    (void)state;
    struct world *w = open_world(AMPLE);
    world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    struct client *waiter = world_submit_wanted(w, 1, 1, 1);
    world_lose(&w->peers[1]);
    world_wait(w, 30 * NS_PER_S);
    dispatch_cancel(w->dispatch, w->clients[0].job, w->now);
    world_wait(w, 31 * NS_PER_S);
    world_expect_failure(waiter, ST_UNAVAILABLE, "no encoder became ready");
    finish(w);
}

static void test_poison_does_not_fail_those_that_share_its_other_tiles(void **state) {
    (void)state;
    struct world *w = open_world(AMPLE);
    w->files[0] = POISON_FILE;
    struct client *poison = world_submit_wanted(w, 1, 4, 1);
    w->files[0] = 1;
    struct client *other = world_submit_wanted(w, 1, 4, 1);
    for (int i = 0; i < DEATHS_TO_SUSPECT + DEATHS_TO_FAIL; i++) {
        world_settle(w);
        world_add_encoder(w, 1);
    }
    world_expect_failure(poison, ST_INVALID, "3 encoders");
    world_settle(w);
    world_expect_answer(other);
    finish(w);
}

static struct peer *worker_for(struct world *w, uint64_t conversation) {
    w->conversation = conversation;
    return world_submit(w, 0, 0, 1)->worker;
}

static void test_a_conversation_goes_back_unless_its_worker_is_much_busier(void **state) {
    (void)state;
    struct world *w = open_world(0);
    struct peer *first = &w->peers[0], *second = world_add_worker(w);
    for (uint64_t conversation = 1; conversation <= 6; conversation++)
        assert_ptr_equal(worker_for(w, conversation), conversation % 2 ? first : second);
    world_settle(w);
    second->others = 2;
    world_report(second);
    assert_ptr_equal(worker_for(w, 2), second);
    assert_ptr_equal(worker_for(w, 4), first);
    world_settle(w);
    second->others = 0;
    world_report(second);
    world_hold(second, 7);
    assert_ptr_equal(worker_for(w, 7), second);
    world_settle(w);
    world_lose(second);
    assert_ptr_equal(worker_for(w, 7), first);
    finish(w);
}

static void test_affinity_is_bounded_and_passes_a_full_or_draining_worker(void **state) {
    (void)state;
    struct world *w = open_world(0);
    struct member *first = w->peers[0].member, *second = world_add_worker(w)->member;
    const struct pool *pool = dispatch_pool(w->dispatch);
    struct affinity *a = affinity_new();
    for (uint64_t conversation = 0; conversation <= AFFINITY_CONVERSATIONS + 1; conversation++)
        affinity_note(a, conversation, second);
    assert_ptr_equal(affinity_pick_worker(a, pool, 0, 1, NO_NEEDS), first);
    assert_ptr_equal(affinity_pick_worker(a, pool, 1, 1, NO_NEEDS), first);
    assert_ptr_equal(affinity_pick_worker(a, pool, 2, 1, NO_NEEDS), second);
    second->for_others = second->hello->max_num_seqs - 1;
    assert_ptr_equal(affinity_pick_worker(a, pool, 2, 1, NO_NEEDS), first);
    assert_ptr_equal(affinity_pick_worker(a, pool, 2, 4000, NO_NEEDS), second);
    second->for_others++;
    assert_ptr_equal(affinity_pick_worker(a, pool, 2, 4000, NO_NEEDS), first);
    second->for_others = 0;
    world_drain(&w->peers[2]);
    assert_ptr_equal(affinity_pick_worker(a, pool, 2, 4000, NO_NEEDS), first);
    affinity_free(a);
    finish(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_new_files_are_decoded_and_new_tiles_encoded),
        cmocka_unit_test(test_without_a_cache_nothing_is_shared),
        cmocka_unit_test(test_a_tile_is_encoded_while_the_next_is_cut),
        cmocka_unit_test(test_a_picture_that_is_being_cut_is_waited_for),
        cmocka_unit_test(test_spans_that_the_worker_holds_cost_nothing),
        cmocka_unit_test(test_a_waiter_outlives_the_request_that_started_its_tiles),
        cmocka_unit_test(test_a_waiter_lends_its_priority),
        cmocka_unit_test(test_a_waiter_does_not_wait_for_ever_for_an_encoder),
        cmocka_unit_test(test_poison_does_not_fail_those_that_share_its_other_tiles),
        cmocka_unit_test(test_a_conversation_goes_back_unless_its_worker_is_much_busier),
        cmocka_unit_test(test_affinity_is_bounded_and_passes_a_full_or_draining_worker),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
