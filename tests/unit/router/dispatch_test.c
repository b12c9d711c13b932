#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "tests/unit/router/dispatch_world.h"

#define SHARING ((struct dispatch_config){.cross_request_batching = true})

static void settle_and_free(struct world *w) {
    world_settle(w);
    world_free(w);
}

static uint64_t batches_for_six_requests(bool cross_request_batching) {
    struct world *w =
        world_new((struct dispatch_config){.cross_request_batching = cross_request_batching});
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 16);
    world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    assert_int_equal(encoder->n_batches, 1); /* with no wait for company */
    for (int i = 0; i < 5; i++)
        world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    assert_int_equal(world_gauges(w).tile_queue_depth, 4);
    world_settle(w);
    uint64_t batches = w->metrics.encoder_batches;
    assert_int_equal(w->metrics.encoder_tiles, 6);
    world_free(w);
    return batches;
}

static void test_tiles_that_wait_share_a_batch(void **state) {
    (void)state;
    assert_int_equal(batches_for_six_requests(true), 3);
    assert_int_equal(batches_for_six_requests(false), 6);
}

static void test_a_huge_request_does_not_starve_a_small_one(void **state) {
    (void)state;
    struct world *w =
        world_new((struct dispatch_config){.cross_request_batching = true, .max_cuts = 1});
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    world_submit_wanted(w, 8, 8, 1);
    for (int i = 0; i < 4; i++)
        world_finish_cut(w, 0, true);
    struct client *small = world_submit(w, 1, 1, 1);
    world_ask(small, 1);
    for (int i = 0; i < 2; i++) /* the cut in progress, and the one that was next in turn */
        world_finish_cut(w, 0, true);
    assert_ptr_equal(w->cuts[0].client, small);
    world_finish_cuts(w);
    while (!world_generate(small))
        assert_true(world_encode_tile(encoder));
    /* The two batches in flight and one more turn of the huge request go first. */
    assert_int_equal(w->metrics.encoder_tiles, 3 * 4 + 1);
    settle_and_free(w);
}

static void test_a_request_alone_is_encoded_in_halves(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 16 * LARGE_TILE_PATCHES / TILE_PATCHES);
    w->tile_patches = LARGE_TILE_PATCHES;
    world_submit_wanted(w, 1, 9, 1);
    world_finish_cuts(w);
    assert_int_equal(encoder->batches[0].n_tiles, 4);
    assert_int_equal(encoder->batches[1].n_tiles, 2);
    /* With another request waiting, the next batch takes all that there is. */
    world_submit_wanted(w, 1, 9, 1);
    world_finish_cuts(w);
    for (int i = 0; i < 4; i++)
        assert_true(world_encode_tile(encoder));
    assert_int_equal(encoder->batches[1].n_tiles, 3 + 9);
    settle_and_free(w);
}

static void test_work_goes_to_the_least_loaded(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *first = world_add_worker(w), *second = world_add_worker(w);
    struct peer *encoders[] = {world_add_encoder(w, 4), world_add_encoder(w, 4)};
    assert_ptr_equal(world_submit_wanted(w, 1, 1, 1)->worker, first);
    assert_ptr_equal(world_submit_wanted(w, 1, 1, 1)->worker, second);
    world_finish_cuts(w);
    assert_int_equal(encoders[0]->n_batches, 1);
    assert_int_equal(encoders[1]->n_batches, 1);
    Pb__Message busy = *LINK_MESSAGE_OF(LOAD, load, (&(Pb__Load){.running = 3}));
    dispatch_receive(w->dispatch, first->member, &busy, w->now);
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, second);
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, second);
    world_drain(second);
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, first);
    settle_and_free(w);
}

static void test_rows_go_in_pieces_and_are_made_again(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    w->row_width = LINK_ROWS_PIECE_BYTES / 4; /* two rows to a piece */
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *c = world_submit(w, 1, 3, 2);
    assert_int_equal(c->n_cuts, 0);
    world_ask(c, 1);
    world_finish_cuts(w);
    while (world_encode_tile(encoder))
        continue;
    assert_int_equal(c->n_pieces, 2);
    world_ask(c, 3);
    assert_int_equal(c->n_pieces, 3 * 2);
    assert_int_equal(world_gauges(w).embedding_bytes, 0);
    world_generate(c);
    world_preempt(c);
    world_settle(w);
    world_expect_answer(c);
    assert_int_equal(c->n_cuts, 2);
    assert_int_equal(w->metrics.encoder_tiles, 6);
    world_free(w);
}

static void test_wanted_rows_push_out_early_ones(void **state) {
    (void)state;
    struct world *w =
        world_new((struct dispatch_config){.embedding_memory = UINT64_C(2) * TILE_ROWS * 4 * 4});
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *early = world_submit(w, 1, 2, 1), *wanted = world_submit(w, 1, 2, 1);
    world_ask(early, 1);
    world_finish_cuts(w);
    while (world_encode_tile(encoder))
        continue;
    assert_int_equal(wanted->n_cuts, 0);
    world_ask(wanted, 2);
    assert_int_equal(wanted->n_cuts, 1);
    world_expect_failure(world_submit(w, 1, 3, 1), ST_TOO_LARGE, "--embedding-memory");
    world_settle(w);
    world_expect_answer(early);
    world_expect_answer(wanted);
    assert_int_equal(early->n_cuts, 2);
    world_free(w);
}

static void test_a_stream_moves_with_its_tokens_and_its_pause(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w);
    struct client *c = world_submit(w, 0, 0, 5);
    world_generate(c);
    dispatch_pause(w->dispatch, c->job, true);
    world_lose(worker);
    world_expect_failure(world_submit(w, 0, 0, 1), ST_UNAVAILABLE, "no worker");
    world_wait(w, 59 * NS_PER_S);
    worker = world_add_worker(w);
    assert_true(c->paused);
    world_send_stale(c, worker, 0);
    dispatch_pause(w->dispatch, c->job, false);
    world_settle(w);
    world_expect_answer(c);
    assert_int_equal(w->metrics.migrations, 1);
    world_free(w);
}

static void test_the_wait_for_an_empty_pool_is_bounded(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w), *encoder = world_add_encoder(w, 4);
    struct client *picture = world_submit_wanted(w, 1, 1, 1), *text = world_submit(w, 0, 0, 1);
    world_finish_cuts(w);
    world_lose(encoder);
    world_expect_failure(world_submit(w, 1, 1, 1), ST_UNAVAILABLE, "no encoder");
    world_wait(w, 61 * NS_PER_S);
    world_expect_failure(picture, ST_UNAVAILABLE, "no encoder became ready");
    world_lose(worker);
    world_wait(w, 61 * NS_PER_S);
    world_expect_failure(text, ST_UNAVAILABLE, "no worker became ready");
    world_free(w);
}

static void test_refusals(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *first = world_add_worker(w);
    struct client *fresh = world_submit(w, 0, 0, 3), *begun = world_submit(w, 0, 0, 3);
    world_give_back(fresh, PB__FINISH__FINISH_REFUSED);
    world_expect_failure(fresh, ST_BUSY, "as the test says");
    world_generate(begun);
    world_give_back(begun, PB__FINISH__FINISH_REFUSED);
    assert_null(begun->worker);
    world_wait(w, NS_PER_S);
    assert_ptr_equal(begun->worker, first);
    struct peer *second = world_add_worker(w);
    world_give_back(begun, PB__FINISH__FINISH_REFUSED);
    assert_ptr_equal(begun->worker, second);
    world_give_back(begun, PB__FINISH__FINISH_INVALID);
    world_expect_failure(begun, ST_INVALID, "as the test says");
    w->kind = JOB_GIVEN_ROWS;
    for (uint32_t n_given = 0; n_given < 2; n_given++) {
        struct client *c = world_submit(w, n_given, 1, 1);
        world_give_back(c, PB__FINISH__FINISH_NOT_FINITE);
        world_expect_failure(c, n_given ? ST_INVALID : ST_INTERNAL, "as the test says");
    }
    world_free(w);
}

static void test_a_refused_batch_fails_only_who_is_refused_alone(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *bad = world_submit_wanted(w, 1, 1, 1), *good = world_submit_wanted(w, 1, 1, 1);
    world_lose(encoder);
    world_finish_cuts(w);
    encoder = world_add_encoder(w, 4);
    assert_int_equal(encoder->batches[0].n_tiles, 2);
    world_refuse_batch(encoder, false);
    world_refuse_batch(encoder, false);
    world_expect_failure(bad, ST_INVALID, "wrong shape");
    world_settle(w);
    world_expect_answer(good);
    world_free(w);
}

static void test_small_tiles_pass_large_ones(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    w->tile_patches = LARGE_TILE_PATCHES + 1;
    world_expect_failure(world_submit(w, 1, 1, 1), ST_TOO_LARGE, "--max-tile-patches");
    w->tile_patches = LARGE_TILE_PATCHES;
    struct client *large = world_submit_wanted(w, 2, 1, 1);
    w->tile_patches = TILE_PATCHES;
    struct client *small = world_submit_wanted(w, 2, 3, 1);
    world_finish_cuts(w);
    while (!world_generate(small))
        assert_true(world_encode_tile(encoder));
    assert_int_equal(w->metrics.encoder_tiles, 6);
    assert_int_equal(world_gauges(w).tile_queue_depth, 1);
    assert_int_equal(world_add_encoder(w, 4)->n_batches, 1);
    world_settle(w);
    world_expect_answer(large);
    world_free(w);
}

static void test_a_tile_that_was_half_sent_is_finished(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w), *encoder = world_add_encoder(w, 4);
    struct client *c = world_submit(w, 1, 1, 1);
    world_ask(c, 1);
    world_finish_cuts(w);
    world_encode_rows(encoder, 1);
    assert_int_equal(c->rows_held[0], 1);
    world_lose(encoder);
    world_encode_rows(world_add_encoder(w, 4), 2);
    assert_int_equal(c->rows_held[0], 2);
    world_lose(worker);
    world_add_worker(w);
    world_ask(c, 1);
    assert_int_equal(c->rows_held[0], 2);
    world_settle(w);
    world_expect_answer(c);
    assert_int_equal(c->n_cuts, 1);
    world_free(w);
}

static void test_rows_of_the_wrong_size_fail_their_request(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *c = world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    w->row_width *= 2;
    world_encode_tile(encoder);
    world_expect_failure(c, ST_INTERNAL, "do not match");
    world_free(w);
}

static void test_each_kind_of_job_needs_only_its_own_pool(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *encoder = world_add_encoder(w, 4);
    w->kind = JOB_ENCODE_ONLY;
    struct client *c = world_submit(w, 2, 3, 0);
    world_settle(w);
    world_expect_answer(c);
    assert_int_equal(c->n_pieces, 6);
    world_lose(encoder);
    world_add_worker(w);
    w->kind = JOB_GIVEN_ROWS;
    c = world_submit(w, 2, 3, 2);
    world_settle(w);
    world_expect_answer(c);
    world_free(w);
}

static void test_members_are_checked_and_counted_once(void **state) {
    (void)state;
    struct metrics metrics = {0};
    struct pool pool;
    struct error err;
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.fingerprint = "abc";
    assert_int_equal(pool_check_hello(&hello, "abc", 64, &err), ST_INVALID);
    hello.max_model_len = hello.max_num_seqs = 8;
    assert_int_equal(pool_check_hello(&hello, "abc", 64, &err), ST_OK);
    assert_int_equal(pool_check_hello(&hello, "abd", 64, &err), ST_INVALID);
    Pb__Hello encoder = hello;
    encoder.role = PB__ROLE__ROLE_ENCODER;
    encoder.max_batch_patches = encoder.batch_slots = encoder.row_width = 32;
    assert_int_equal(pool_check_hello(&encoder, "abc", 32, &err), ST_OK);
    assert_int_equal(pool_check_hello(&encoder, "abc", 64, &err), ST_INVALID);

    pool_init(&pool, &metrics);
    /* The same process dials again, and then a new one takes its name. What each did before it
     * first joined does not count. */
    const struct { uint32_t pid, reported, total; } lives[] = {{1, 5, 1}, {1, 9, 5}, {2, 9, 6}};
    for (size_t i = 0; i < 3; i++) {
        hello.pid = lives[i].pid;
        struct member *member = pool_join(&pool, &hello, NULL);
        assert_int_equal(member->last_exit != NULL, i > 0);
        pool_report(&pool, member, &(Pb__Load){.experts_touched = lives[i].reported - 1}, 0);
        pool_report(&pool, member, &(Pb__Load){.experts_touched = lives[i].reported}, 0);
        pool_leave(&pool, member, "killed");
        assert_int_equal(metrics.experts_touched, lives[i].total);
    }
    pool_free(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tiles_that_wait_share_a_batch),
        cmocka_unit_test(test_a_huge_request_does_not_starve_a_small_one),
        cmocka_unit_test(test_a_request_alone_is_encoded_in_halves),
        cmocka_unit_test(test_work_goes_to_the_least_loaded),
        cmocka_unit_test(test_rows_go_in_pieces_and_are_made_again),
        cmocka_unit_test(test_wanted_rows_push_out_early_ones),
        cmocka_unit_test(test_a_stream_moves_with_its_tokens_and_its_pause),
        cmocka_unit_test(test_the_wait_for_an_empty_pool_is_bounded),
        cmocka_unit_test(test_refusals),
        cmocka_unit_test(test_a_refused_batch_fails_only_who_is_refused_alone),
        cmocka_unit_test(test_small_tiles_pass_large_ones),
        cmocka_unit_test(test_a_tile_that_was_half_sent_is_finished),
        cmocka_unit_test(test_rows_of_the_wrong_size_fail_their_request),
        cmocka_unit_test(test_each_kind_of_job_needs_only_its_own_pool),
        cmocka_unit_test(test_members_are_checked_and_counted_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
