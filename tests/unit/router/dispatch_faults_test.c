/* Who gets work, who waits and for how long, and who is blamed when members die. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "tests/unit/router/dispatch_world.h"

#define SHARING ((struct dispatch_config){.cross_request_batching = true})

static void report(struct peer *peer, Pb__Load load) {
    Pb__Message message = *LINK_MESSAGE_OF(LOAD, load, &load);
    dispatch_receive(peer->world->dispatch, peer->member, &message, peer->world->now);
}

static void finish(struct world *w) {
    world_settle(w);
    for (uint32_t i = 0; i < w->n_clients; i++)
        if (w->clients[i].failure.code == ST_OK)
            world_expect_answer(&w->clients[i]);
    world_free(w);
}

static void test_workers_are_weighed_by_prompts_and_speed(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *first = world_add_worker(w), *second = world_add_worker(w);
    report(first, (Pb__Load){.running = 1, .backlog = 5000});
    report(second, (Pb__Load){.running = 3});
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, second);
    world_settle(w);
    report(first, (Pb__Load){0});
    report(first, (Pb__Load){.steps = 10, .busy_us = 9000});
    report(second, (Pb__Load){.steps = 10, .busy_us = 1000});
    for (int i = 0; i < 4; i++)
        assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, second);
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, first);
    world_settle(w);
    world_wait(w, 11 * NS_PER_S);
    assert_ptr_equal(world_submit(w, 0, 0, 1)->worker, first);
    finish(w);
}

static void test_tiles_wait_a_while_for_a_much_faster_encoder(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *slow = world_add_encoder(w, 1), *fast = world_add_encoder(w, 1);
    report(slow, (Pb__Load){0});
    report(fast, (Pb__Load){0});
    report(slow, (Pb__Load){.done = TILE_PATCHES, .busy_us = 1000000});
    report(fast, (Pb__Load){.done = TILE_PATCHES, .busy_us = 1000});
    world_submit_wanted(w, 1, 4, 1);
    world_finish_cuts(w);
    assert_int_equal(fast->n_batches, 2);
    assert_int_equal(slow->n_batches, 0);
    world_wait(w, NS_PER_S);
    assert_int_equal(slow->n_batches, 2);
    finish(w);
}

static void test_a_slower_encoder_is_judged_by_the_half_that_it_would_take(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    uint32_t most = 16 * LARGE_TILE_PATCHES / TILE_PATCHES;
    w->tile_patches = LARGE_TILE_PATCHES;
    world_add_worker(w);
    struct peer *fast = world_add_encoder(w, most);
    for (int i = 0; i < WORLD_BATCHES; i++) {
        world_submit_wanted(w, 1, 1, 1);
        world_finish_cuts(w);
    }
    struct peer *slow = world_add_encoder(w, most);
    report(slow, (Pb__Load){0});
    report(fast, (Pb__Load){0});
    report(slow, (Pb__Load){.done = TILE_PATCHES, .busy_us = 4000});
    report(fast, (Pb__Load){.done = TILE_PATCHES, .busy_us = 1000});
    world_submit_wanted(w, 1, 10, 1);
    world_finish_cuts(w);
    assert_int_equal(slow->batches[0].n_tiles, 5);
    finish(w);
}

static void test_priority_orders_cuts_and_tiles(void **state) {
    (void)state;
    struct world *w =
        world_new((struct dispatch_config){.cross_request_batching = true, .max_cuts = 1});
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    w->priority = 1;
    for (int i = 0; i < 6; i++)
        world_ask(world_submit(w, 2, 4, 1), 8);
    for (int i = 0; i < 6; i++)
        world_finish_cut(w, 0, true);
    w->priority = 0;
    struct client *urgent = world_submit_wanted(w, 3, 4, 1);
    for (int i = 0; i < 3; i++) {
        world_finish_cut(w, 0, true);
        assert_ptr_equal(w->cuts[0].client, urgent);
    }
    world_finish_cuts(w);
    while (!world_generate(urgent))
        assert_true(world_encode_tile(encoder));
    assert_int_equal(w->metrics.encoder_tiles, WORLD_BATCHES * 4 + 12);
    finish(w);
}

static void test_a_full_encoder_is_asked_again_later(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *c = world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    for (int i = 0; i < 20; i++) {
        assert_true(world_refuse_batch(encoder, true));
        assert_int_equal(encoder->n_batches, 0);
        world_wait(w, NS_PER_S);
    }
    assert_non_null(c->job);
    finish(w);
}

static void test_a_batch_is_cancelled_when_its_last_client_leaves(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    world_add_worker(w);
    struct peer *encoder = world_add_encoder(w, 4);
    struct client *first = world_submit_wanted(w, 1, 2, 1),
                  *second = world_submit_wanted(w, 1, 2, 1);
    world_part(encoder);
    world_finish_cuts(w);
    encoder = world_add_encoder(w, 4);
    world_encode_tile(encoder);
    dispatch_cancel(w->dispatch, second->job, w->now);
    assert_false(encoder->batches[0].cancelled);
    dispatch_cancel(w->dispatch, first->job, w->now);
    assert_true(encoder->batches[0].cancelled);
    world_refuse_batch(encoder, true);
    struct client *next = world_submit(w, 1, 1, 1);
    world_settle(w); /* with no time for a rest */
    world_expect_answer(next);
    world_free(w);
}

static void test_only_time_in_a_queue_is_bounded(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w);
    world_add_encoder(w, 1);
    struct client *stream = world_submit(w, 0, 0, 2), *text = world_submit(w, 0, 0, 1);
    struct client *picture = world_submit(w, 1, 3, 1);
    world_ask(picture, 3);
    world_finish_cuts(w);
    world_generate(stream);
    report(worker, (Pb__Load){.running = 1, .waiting = 2});
    assert_int_equal(world_gauges(w).worker_queue_depth, 1);
    report(worker, (Pb__Load){.running = 3});
    world_wait(w, 301 * NS_PER_S);
    world_expect_failure(picture, ST_BUSY, "--queue-timeout");
    assert_non_null(text->job); /* in a long prefill */
    report(worker, (Pb__Load){.running = 1, .waiting = 1});
    world_wait(w, 1);
    world_expect_failure(text, ST_BUSY, "--queue-timeout");
    assert_non_null(stream->job);
    finish(w);
}

static void test_rows_go_out_a_few_megabytes_a_turn(void **state) {
    (void)state;
    for (enum job_kind kind = JOB_PICTURES; kind <= JOB_GIVEN_ROWS; kind += JOB_GIVEN_ROWS) {
        struct world *w = world_new(SHARING);
        w->row_width = 1 << 19; /* a row, and so a piece, of 1 MiB */
        w->rows_wait = true;
        w->kind = kind;
        world_add_worker(w);
        struct peer *encoder = world_add_encoder(w, 4);
        struct client *c = world_submit_wanted(w, 1, 2, 1);
        world_finish_cuts(w);
        while (world_encode_tile(encoder))
            continue;
        assert_true(dispatch_send_rows(w->dispatch));
        assert_int_equal(c->n_pieces, 4);
        assert_false(dispatch_send_rows(w->dispatch));
        assert_int_equal(c->n_pieces, 2 * TILE_ROWS);
        finish(w);
    }
}

static void test_drains_are_never_held_against_a_request(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w), *encoder = world_add_encoder(w, 4);
    struct client *c = world_submit_wanted(w, 1, 1, 1);
    world_finish_cuts(w);
    for (int i = 0; i < 20; i++) {
        world_drain(worker);
        if (i % 2)
            world_give_back(c, PB__FINISH__FINISH_REFUSED);
        world_part(worker);
        world_part(encoder);
        worker = world_add_worker(w);
        encoder = world_add_encoder(w, 4);
    }
    assert_ptr_equal(c->worker, worker);
    assert_int_equal(w->metrics.workers.isolations + w->metrics.encoders.isolations, 0);
    assert_int_equal(w->metrics.workers.lost + w->metrics.encoders.lost, 0);
    finish(w);
}

/* Kills a worker twice under whatever it has, and returns the third. */
static struct peer *lose_twice(struct peer *worker) {
    for (int i = 0; i < DEATHS_TO_SUSPECT; i++) {
        world_lose(worker);
        worker = world_add_worker(worker->world);
    }
    return worker;
}

static void test_a_trial_is_short_and_waits_for_no_reader(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *worker = world_add_worker(w);
    struct client *first = world_submit(w, 0, 0, 100), *second = world_submit(w, 0, 0, 100);
    dispatch_pause(w->dispatch, first->job, true);
    worker = lose_twice(worker);
    struct client *newcomer = world_submit(w, 0, 0, 1);
    assert_null(first->worker); /* the worker has not shown that it is awake */
    for (struct client *c = first; c <= second; c++) {
        world_report(worker);
        for (int i = 0; i < 8; i++) {
            assert_int_equal(world_count_clients(worker), 1);
            assert_true(world_generate(c));
        }
    }
    assert_int_equal(world_count_clients(worker), 3);
    assert_true(first->paused && newcomer->worker && !worker->held);
    dispatch_pause(w->dispatch, first->job, false);
    finish(w);
}

static void test_a_busy_worker_is_emptied_only_after_a_wait(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *doomed = world_add_worker(w);
    struct client *suspect = world_submit(w, 0, 0, 1);
    world_lose(doomed);
    doomed = world_add_worker(w);
    struct peer *busy = world_add_worker(w);
    struct client *bystander = world_submit(w, 0, 0, 1);
    busy->others = 1;
    world_lose(doomed);
    assert_ptr_equal(bystander->worker, busy);
    world_wait(w, 2 * NS_PER_S);
    world_report(busy);
    assert_int_equal(world_count_clients(busy), 0); /* until the other router's has gone */
    busy->others = 0;
    world_report(busy);
    assert_ptr_equal(suspect->worker, busy);
    struct peer *third = world_add_worker(w);
    assert_ptr_equal(bystander->worker, third);
    third->held_for_others = true;
    world_report(third);
    assert_null(bystander->worker);
    finish(w);
}

static void test_poison_fails_after_five_deaths_and_alone(void **state) {
    (void)state;
    for (int of_encoders = 0; of_encoders < 2; of_encoders++) {
        struct world *w = world_new(SHARING);
        world_add_worker(w);
        world_add_encoder(w, 16);
        struct client *poison = world_submit_wanted(w, 1, 2, 20),
                      *other = world_submit_wanted(w, 1, 2, 20);
        poison->kills_encoders = of_encoders;
        poison->kills_at_token = of_encoders ? 0 : 12;
        for (int i = 0; i < DEATHS_TO_SUSPECT + DEATHS_TO_FAIL; i++) {
            assert_non_null(poison->job);
            world_settle(w);
            of_encoders ? world_add_encoder(w, 16) : world_add_worker(w);
        }
        world_expect_failure(poison, ST_INVALID, of_encoders ? "3 encoders" : "3 workers");
        world_settle(w);
        world_expect_answer(other);
        world_free(w);
    }
}

static void test_a_request_waits_for_a_worker_that_it_fits(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *lost = world_add_worker(w);
    struct client *longest = world_submit(w, 0, 0, 11), *longer = world_submit(w, 0, 0, 10),
                  *exact = world_submit(w, 0, 0, 9); /* each after a prompt of one token */
    world_lose(lost);
    struct peer *small = world_add_worker_of(w, 10);
    assert_null(longest->worker);
    assert_null(longer->worker);
    assert_ptr_equal(exact->worker, small);
    world_wait(w, w->config.pool_wait_ns);
    struct peer *larger = world_add_worker_of(w, 11);
    assert_ptr_equal(longer->worker, larger);
    world_wait(w, 1);
    world_expect_failure(longest, ST_UNAVAILABLE, "a context of 12 tokens");
    world_settle(w);
    world_expect_answer(longer);
    world_expect_answer(exact);
    world_free(w);
}

static void test_an_open_ended_request_needs_room_for_one_token(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *lost = world_add_worker(w);
    w->open_ended = true;
    struct client *c = world_submit(w, 0, 0, 20);
    for (int i = 0; i < 3; i++)
        assert_true(world_generate(c));
    world_lose(lost);
    world_add_worker_of(w, 4);
    assert_null(c->worker);
    struct peer *larger = world_add_worker_of(w, 5);
    assert_ptr_equal(c->worker, larger);
    finish(w);
}

static void test_a_conversation_leaves_a_worker_that_it_outgrows(void **state) {
    (void)state;
    struct world *w = world_new((struct dispatch_config){.affinity = true});
    struct peer *large = world_add_worker(w), *small = world_add_worker_of(w, 10);
    world_hold(small, w->conversation = 1);
    assert_ptr_equal(world_submit(w, 0, 0, 9)->worker, small);
    world_settle(w);
    assert_ptr_equal(world_submit(w, 0, 0, 10)->worker, large);
    finish(w);
}

static void test_a_suspect_is_tried_on_a_worker_that_it_fits(void **state) {
    (void)state;
    struct world *w = world_new(SHARING);
    struct peer *lost = world_add_worker(w);
    struct client *longer = world_submit(w, 0, 0, 10), *shorter = world_submit(w, 0, 0, 9);
    world_lose(lost);
    world_lose(world_add_worker(w));
    struct peer *small = world_add_worker_of(w, 10);
    world_report(small);
    assert_null(longer->worker);
    assert_ptr_equal(shorter->worker, small);
    struct peer *large = world_add_worker(w);
    dispatch_cancel(w->dispatch, shorter->job, w->now);
    assert_false(small->held);
    world_report(large);
    assert_ptr_equal(longer->worker, large);
    world_settle(w);
    world_expect_answer(longer);
    world_free(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_workers_are_weighed_by_prompts_and_speed),
        cmocka_unit_test(test_tiles_wait_a_while_for_a_much_faster_encoder),
        cmocka_unit_test(test_a_slower_encoder_is_judged_by_the_half_that_it_would_take),
        cmocka_unit_test(test_priority_orders_cuts_and_tiles),
        cmocka_unit_test(test_a_full_encoder_is_asked_again_later),
        cmocka_unit_test(test_a_batch_is_cancelled_when_its_last_client_leaves),
        cmocka_unit_test(test_only_time_in_a_queue_is_bounded),
        cmocka_unit_test(test_rows_go_out_a_few_megabytes_a_turn),
        cmocka_unit_test(test_drains_are_never_held_against_a_request),
        cmocka_unit_test(test_a_trial_is_short_and_waits_for_no_reader),
        cmocka_unit_test(test_a_busy_worker_is_emptied_only_after_a_wait),
        cmocka_unit_test(test_poison_fails_after_five_deaths_and_alone),
        cmocka_unit_test(test_a_request_waits_for_a_worker_that_it_fits),
        cmocka_unit_test(test_an_open_ended_request_needs_room_for_one_token),
        cmocka_unit_test(test_a_conversation_leaves_a_worker_that_it_outgrows),
        cmocka_unit_test(test_a_suspect_is_tried_on_a_worker_that_it_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
