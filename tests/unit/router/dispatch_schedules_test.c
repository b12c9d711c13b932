/* Seeded schedules of work and faults, under budgets small enough to bind. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "tests/unit/router/dispatch_world.h"

enum { SCHEDULES = 5000, EVENTS = 400, MOST_TILES = 5 };

struct run {
    struct world *w;
    struct rng rng;
    bool faulty;
    bool excused[WORLD_CLIENTS]; /* from giving a whole answer */
};

struct seen {
    uint64_t answers, migrations, remade;
};

static bool chance(struct run *r, uint32_t percent) {
    return rng_below(&r->rng, 100) < percent;
}

static void add_peer(struct run *r, bool encoder) {
    if (encoder)
        world_add_encoder(r->w, 1 + rng_below(&r->rng, 8));
    else
        world_add_worker(r->w);
}

static void peer_event(struct run *r, struct peer *peer) {
    if (!peer->member)
        return;
    if (r->faulty && chance(r, 4))
        world_lose(peer);
    else if (r->faulty && chance(r, 2))
        world_drain(peer);
    else if (r->faulty && chance(r, 2))
        world_refuse_batch(peer);
    else
        while (world_encode_rows(peer, 1 + rng_below(&r->rng, 4)) && chance(r, 75))
            continue;
}

static void client_event(struct run *r, struct client *c) {
    if (!c->job)
        return;
    if (chance(r, 2)) {
        r->excused[c->number] = true;
        dispatch_cancel(r->w->dispatch, c->job, r->w->now);
    } else if (chance(r, 6)) {
        dispatch_pause(r->w->dispatch, c->job, chance(r, 40));
    } else if (c->worker && r->faulty && chance(r, 4)) {
        world_give_back(c, PB__FINISH__FINISH_REFUSED);
    } else if (c->worker && chance(r, 4)) {
        world_send_stale(c, c->worker, c->key.attempt - 1);
    } else if (chance(r, 4)) {
        world_preempt(c);
    } else if (!world_generate(c)) {
        world_ask(c, 1 + rng_below(&r->rng, 8));
    }
}

static void submit(struct run *r) {
    r->w->kind = chance(r, 75) ? JOB_PICTURES : chance(r, 50) ? JOB_ENCODE_ONLY : JOB_GIVEN_ROWS;
    r->w->tile_patches = chance(r, 15) ? LARGE_TILE_PATCHES : TILE_PATCHES;
    struct client *c = world_submit(r->w, rng_below(&r->rng, 4), 1 + rng_below(&r->rng, MOST_TILES),
                                    1 + rng_below(&r->rng, 8));
    c->stop_after = chance(r, 20) ? 1 + rng_below(&r->rng, c->settings.max_tokens) : 0;
}

static void event(struct run *r) {
    struct world *w = r->w;
    if (chance(r, 5) && w->n_clients < WORLD_CLIENTS)
        submit(r);
    else if (chance(r, 2) && w->n_peers < WORLD_PEERS - 2)
        add_peer(r, chance(r, 50));
    else if (chance(r, 5))
        world_wait(w, rng_below(&r->rng, 2000) * NS_PER_MS);
    else if (chance(r, 20) && w->n_cuts)
        world_finish_cut(w, rng_below(&r->rng, w->n_cuts), !r->faulty || chance(r, 97));
    else if (chance(r, 40))
        peer_event(r, &w->peers[rng_below(&r->rng, w->n_peers)]);
    else if (w->n_clients)
        client_event(r, &w->clients[rng_below(&r->rng, w->n_clients)]);
    struct gauges g = world_gauges(w);
    assert_true(g.pixel_bytes <= w->config.pixel_memory);
    assert_true(g.embedding_bytes <= w->config.embedding_memory);
}

static bool is_whole(const struct client *c) {
    if (c->kind != JOB_ENCODE_ONLY)
        return c->n_tokens == (c->stop_after ? c->stop_after : c->settings.max_tokens);
    return memchr(c->asked, true, c->prompt.n_spans) == NULL;
}

/* Once the faults stop, whatever has not failed yet must finish. */
static void heal_and_check(struct run *r, struct seen *seen) {
    struct world *w = r->w;
    for (uint32_t i = 0; i < w->n_clients; i++) {
        struct client *c = &w->clients[i];
        r->excused[i] |= r->faulty && c->failure.code != ST_OK;
        if (c->job)
            dispatch_pause(w->dispatch, c->job, false);
    }
    add_peer(r, true);
    add_peer(r, false);
    world_settle(w);
    for (uint32_t i = 0; i < w->n_clients; i++) {
        const struct client *c = &w->clients[i];
        if (!r->excused[i] && !is_whole(c))
            fail_msg("seed %ju: client %u got %u tokens (%s)", (uintmax_t)r->rng.seed, i,
                     c->n_tokens, c->failure.text);
        seen->answers += !r->excused[i];
        seen->remade += c->n_cuts > c->prompt.n_pictures;
    }
    seen->migrations += w->metrics.migrations;
}

static void test_every_job_ends_once_and_nothing_is_left(void **state) {
    (void)state;
    struct seen seen = {0};
    for (uint64_t seed = 0; seed < SCHEDULES; seed++) {
        struct run r = {.rng = {seed}, .faulty = seed % 4 != 0};
        struct dispatch_config config = {.cross_request_batching = chance(&r, 80)};
        config.max_cuts = 1 + rng_below(&r.rng, 4);
        config.pixel_memory = (uint64_t)CUT_BYTES_A_TILE * (MOST_TILES + rng_below(&r.rng, 20));
        config.embedding_memory =
            (uint64_t)TILE_ROWS * 4 * 4 * (MOST_TILES + rng_below(&r.rng, 20));
        r.w = world_new(config);
        add_peer(&r, true);
        add_peer(&r, false);
        for (int i = 0; i < EVENTS; i++)
            event(&r);
        heal_and_check(&r, &seen);
        world_free(r.w);
    }
    print_message("%ju answers, %ju migrations, %ju requests cut again\n", (uintmax_t)seen.answers,
                  (uintmax_t)seen.migrations, (uintmax_t)seen.remade);
    assert_true(seen.answers > SCHEDULES && seen.migrations > SCHEDULES && seen.remade > SCHEDULES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_job_ends_once_and_nothing_is_left)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
