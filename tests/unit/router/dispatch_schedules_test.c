/* Seeded schedules of work and faults, under budgets small enough to bind. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "tests/unit/router/dispatch_world.h"

enum { SCHEDULES = 14000, EVENTS = 500, MOST_TILES = 5 };

struct run {
    struct world *w;
    struct rng rng;
    bool faulty;
    uint32_t sharing;            /* the percentage of pictures that come from a few common files */
    bool excused[WORLD_CLIENTS]; /* from giving a whole answer */
    bool may_be_wrong[WORLD_CLIENTS]; /* its picture would not cut, or its batch was found wrong */
    bool may_be_busy[WORLD_CLIENTS];  /* a worker was full before its first token */
    uint32_t trials_killed[2];        /* by chance, at workers and at encoders */
};

struct seen {
    uint64_t answers, migrations, remade, isolations, verdicts, schedules, hits, shared_verdicts;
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

/* Chance that strikes often enough during trials cannot be told from poison. Any other death,
 * however many there are, must fail nobody. */
static void kill_peer(struct run *r, struct peer *peer) {
    if (!peer->held || !world_count_clients(peer) ||
        ++r->trials_killed[peer->is_encoder] < DEATHS_TO_FAIL)
        world_lose(peer);
    if (!peer->member && chance(r, 70))
        add_peer(r, peer->is_encoder);
}

static void refuse_batch(struct run *r, struct peer *encoder) {
    bool only_full = chance(r, 70);
    if (!only_full && encoder->n_batches)
        r->may_be_wrong[encoder->batches[0].sender] = true;
    world_refuse_batch(encoder, only_full);
}

/* Another router holds the member, or gives it work, or stops doing so. */
static void share(struct run *r, struct peer *peer) {
    peer->held_for_others = !peer->held && chance(r, 30);
    peer->others = peer->held ? 0 : rng_below(&r->rng, 3);
    world_report(peer);
}

static void fault(struct run *r, struct peer *peer) {
    if (chance(r, 50))
        kill_peer(r, peer);
    else if (chance(r, 30))
        refuse_batch(r, peer);
    else if (chance(r, 30))
        share(r, peer);
    else if (peer->member->state == MEMBER_READY)
        world_drain(peer);
    else if (chance(r, 50))
        world_resume(peer);
    else
        world_part(peer);
}

static void peer_event(struct run *r, struct peer *peer) {
    if (r->faulty && chance(r, 12))
        fault(r, peer);
    else if (peer->owes_report && chance(r, 50))
        world_report(peer);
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
        r->may_be_busy[c->number] |= c->n_tokens == 0;
        world_give_back(c, PB__FINISH__FINISH_REFUSED);
    } else if (c->worker && chance(r, 4)) {
        world_send_stale(c, c->worker, c->key.attempt - 1);
    } else if (chance(r, 4)) {
        world_preempt(c);
    } else if (!world_generate(c)) {
        world_ask(c, 1 + rng_below(&r->rng, 8));
    }
}

/* Returns whether one of them is poison. */
static bool choose_files(struct run *r, uint32_t n_pictures) {
    bool poison = false;
    for (uint32_t p = 0; p < n_pictures; p++) {
        uint32_t file = r->faulty && chance(r, 4) ? POISON_FILE : 1 + rng_below(&r->rng, 4);
        r->w->files[p] = chance(r, r->sharing) ? file : 0;
        poison |= r->w->files[p] == POISON_FILE;
    }
    return poison && r->w->kind != JOB_GIVEN_ROWS;
}

static void submit(struct run *r) {
    r->w->kind = chance(r, 75) ? JOB_PICTURES : chance(r, 50) ? JOB_ENCODE_ONLY : JOB_GIVEN_ROWS;
    r->w->tile_patches = chance(r, 15) ? LARGE_TILE_PATCHES : TILE_PATCHES;
    r->w->priority = (int32_t)rng_below(&r->rng, 3) - 1;
    r->w->conversation = rng_below(&r->rng, 4);
    uint32_t n_pictures = rng_below(&r->rng, 4);
    bool poison = choose_files(r, n_pictures);
    struct client *c = world_submit(r->w, n_pictures, 1 + rng_below(&r->rng, MOST_TILES),
                                    1 + rng_below(&r->rng, 14));
    c->stop_after = chance(r, 20) ? 1 + rng_below(&r->rng, c->settings.max_tokens) : 0;
    r->excused[c->number] = c->failure.code == ST_UNAVAILABLE && r->faulty;
    c->kills_encoders = poison;
    if (!r->faulty || poison || c->stop_after || chance(r, 92))
        return;
    if (c->kind == JOB_ENCODE_ONLY || (c->prompt.n_pictures && chance(r, 50)))
        c->kills_encoders = !r->w->files[n_pictures - 1];
    else
        c->kills_at_token = 1 + rng_below(&r->rng, c->settings.max_tokens);
}

static void finish_cut(struct run *r) {
    uint32_t which = rng_below(&r->rng, r->w->n_cuts);
    if (chance(r, 50)) {
        world_cut_tile(r->w, which);
        return;
    }
    bool fails = r->faulty && chance(r, 3);
    r->may_be_wrong[r->w->cuts[which].client->number] |= fails;
    world_finish_cut(r->w, which, !fails);
}

/* Or NULL if there is none. */
static struct peer *live_peer(struct run *r) {
    struct peer *chosen = NULL;
    for (uint32_t i = 0, seen = 0; i < r->w->n_peers; i++)
        if (r->w->peers[i].member && rng_below(&r->rng, ++seen) == 0)
            chosen = &r->w->peers[i];
    return chosen;
}

static void event(struct run *r) {
    struct world *w = r->w;
    struct peer *peer;
    if (chance(r, 5) && w->n_clients < WORLD_CLIENTS)
        submit(r);
    else if (chance(r, 2))
        add_peer(r, chance(r, 50));
    else if (chance(r, 5))
        world_wait(w, rng_below(&r->rng, 1500) * NS_PER_MS);
    else if (chance(r, 20) && w->n_cuts)
        finish_cut(r);
    else if (chance(r, 5))
        dispatch_send_rows(w->dispatch);
    else if (chance(r, 40) && (peer = live_peer(r)))
        peer_event(r, peer);
    else if (w->n_clients)
        client_event(r, &w->clients[rng_below(&r->rng, w->n_clients)]);
    struct gauges g = world_gauges(w);
    assert_true(g.pixel_bytes <= w->config.pixel_memory);
    assert_true(g.embedding_bytes <= w->config.embedding_memory);
    assert_true(g.embedding_cache_bytes <= w->config.embedding_cache_bytes);
}

static bool is_whole(const struct client *c) {
    if (c->kind != JOB_ENCODE_ONLY)
        return c->n_tokens == (c->stop_after ? c->stop_after : c->settings.max_tokens);
    return memchr(c->asked, true, c->prompt.n_spans) == NULL;
}

static bool is_poison(const struct client *c) {
    return c->kills_encoders || c->kills_at_token;
}

static bool was_convicted(const struct client *c) {
    return strstr(c->failure.text, "ran this request alone") != NULL;
}

static bool ended_rightly(const struct run *r, const struct client *c) {
    if (was_convicted(c))
        return is_poison(c);
    if (c->failure.code == ST_INVALID)
        return r->may_be_wrong[c->number];
    if (c->failure.code == ST_BUSY)
        return r->may_be_busy[c->number] && c->n_tokens == 0;
    return r->excused[c->number] || (is_whole(c) && !is_poison(c));
}

static bool has_open_job(const struct world *w) {
    for (uint32_t i = 0; i < w->n_clients; i++)
        if (w->clients[i].job)
            return true;
    return false;
}

/* Once the faults stop, and with the members that poison kills replaced, every job must end. */
static void heal(struct run *r) {
    struct world *w = r->w;
    for (uint32_t i = 0; i < w->n_clients; i++)
        if (w->clients[i].job)
            dispatch_pause(w->dispatch, w->clients[i].job, false);
    for (struct peer *peer = w->peers; peer < w->peers + w->n_peers; peer++) {
        peer->held_for_others = false;
        peer->others = 0;
        peer->owes_report = true;
    }
    world_settle(w);
    for (int round = 0; round < 50 && has_open_job(w); round++) {
        struct gauges g = world_gauges(w);
        if (!g.encoders)
            add_peer(r, true);
        if (!g.workers)
            add_peer(r, false);
        world_wait(w, NS_PER_S);
        world_settle(w);
    }
}

static void check(const struct run *r, struct seen *seen) {
    const struct world *w = r->w;
    for (const struct client *c = w->clients; c < w->clients + w->n_clients; c++) {
        if (c->job || !ended_rightly(r, c))
            fail_msg("seed %ju: client %u got %u tokens (%s)", (uintmax_t)r->rng.seed, c->number,
                     c->n_tokens, c->job ? "and is stuck" : c->failure.text);
        seen->answers += is_whole(c);
        seen->verdicts += was_convicted(c);
        seen->shared_verdicts += was_convicted(c) && c->kills_encoders && r->sharing == 100;
        seen->remade += c->n_cuts > c->prompt.n_pictures;
    }
    for (const struct peer *peer = w->peers; peer < w->peers + w->n_peers; peer++)
        assert_false(peer->member && peer->held);
    seen->hits += w->metrics.embedding_hits;
    seen->schedules += r->faulty;
    seen->migrations += w->metrics.stream_migrations;
    seen->isolations += w->metrics.workers.isolations + w->metrics.encoders.isolations;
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
        /* Off, too small for one tile, a few tiles, or ample. */
        const uint64_t caches[] = {0, 1, 300, 600, 1500, 1 << 20};
        config.embedding_cache_bytes = caches[rng_below(&r.rng, COUNT_OF(caches))];
        config.affinity = chance(&r, 80);
        r.sharing = 50 * rng_below(&r.rng, 3);
        r.w = world_new(config);
        r.w->rows_wait = chance(&r, 50);
        add_peer(&r, true);
        add_peer(&r, false);
        for (int i = 0; i < EVENTS; i++)
            event(&r);
        heal(&r);
        check(&r, &seen);
        world_free(r.w);
    }
    print_message(
        "%ju schedules with faults, %ju answers, %ju migrations in mid-stream, %ju requests "
        "cut again, %ju isolated, %ju failed as poison\n",
        (uintmax_t)seen.schedules, (uintmax_t)seen.answers, (uintmax_t)seen.migrations,
        (uintmax_t)seen.remade, (uintmax_t)seen.isolations, (uintmax_t)seen.verdicts);
    print_message("%ju tiles found in the cache or in flight, %ju failed for a poison file that "
                  "others may share\n",
                  (uintmax_t)seen.hits, (uintmax_t)seen.shared_verdicts);
    assert_true(seen.hits > SCHEDULES && seen.shared_verdicts > 100);
    assert_true(seen.schedules >= 10000 && seen.answers > SCHEDULES && seen.remade > SCHEDULES);
    assert_true(seen.migrations > SCHEDULES && seen.isolations > 2 * seen.verdicts &&
                seen.verdicts > 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_job_ends_once_and_nothing_is_left)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
