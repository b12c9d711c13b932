#include "tests/unit/router/dispatch_world.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/jobs.h"

enum { REPEATED_LOOKS = 3, LARGE_LOOKS = 1 << 8, OWN_LOOKS = 1 << 9 };

static uint32_t token_of(const struct client *c, uint32_t index) {
    return 1000 * (c->number + 1) + index;
}

static uint8_t row_byte(const struct client *c, uint32_t span, uint32_t row) {
    return (uint8_t)rng_at(c->looks[span], row);
}

static size_t row_bytes(const struct world *w) {
    return (size_t)w->row_width * 2;
}

static struct client *client_of(struct peer *worker, const Pb__Key *key) {
    for (uint32_t i = 0; i < worker->world->n_clients; i++) {
        struct client *c = &worker->world->clients[i];
        if (c->worker == worker && c->key.request == key->request && c->key.attempt == key->attempt)
            return c;
    }
    fail_msg("a message names work that the worker does not have");
    abort();
}

uint32_t world_count_clients(const struct peer *peer) {
    uint32_t present = 0;
    for (uint32_t i = 0; i < peer->world->n_clients; i++)
        present |= (uint32_t)(peer->world->clients[i].worker == peer) << i;
    for (const struct peer_batch *b = peer->batches; b < peer->batches + peer->n_batches; b++)
        for (uint32_t i = b->n_done; i < b->n_tiles; i++)
            present |= 1U << b->tiles[i].client;
    return (uint32_t)__builtin_popcount(present);
}

static void take_submit(struct peer *worker, const Pb__Submit *submit) {
    struct client *c = &worker->world->clients[submit->tokens[0]];
    assert_int_equal(worker->member->state, MEMBER_READY);
    assert_null(c->worker);
    assert_true(!worker->held || world_count_clients(worker) == 0);
    assert_int_not_equal(c->kind, JOB_ENCODE_ONLY);
    assert_int_equal(submit->key->attempt, c->report.attempts - 1);
    assert_int_equal(submit->n_spans, c->prompt.n_spans);
    assert_int_equal(submit->n_tokens, submit->prompt_len + c->n_tokens);
    for (uint32_t i = 0; i < c->n_tokens; i++)
        assert_int_equal(submit->tokens[submit->prompt_len + i], token_of(c, i));
    for (size_t i = 0; i < submit->n_spans; i++)
        assert_memory_equal(submit->spans[i]->content.data, &c->contents[i], sizeof *c->contents);
    c->worker = worker;
    c->key = *submit->key;
    c->paused = false;
    c->next_index = c->n_tokens;
    memset(c->asked, 0, sizeof c->asked);
    memset(c->rows_held, 0, sizeof c->rows_held);
}

static void take_rows(void *owner, const Pb__Rows *rows) {
    struct client *c = owner;
    size_t size = row_bytes(c->world), count = rows->rows.len / size;
    assert_true(c->asked[rows->span]);
    assert_int_equal(rows->first_row, c->rows_held[rows->span]);
    assert_int_equal(rows->rows.len, count * size);
    assert_true(count == 1 || rows->rows.len <= LINK_ROWS_PIECE_BYTES);
    for (uint32_t i = 0; i < count; i++)
        assert_int_equal(rows->rows.data[i * size], row_byte(c, rows->span, rows->first_row + i));
    c->n_pieces++;
    c->rows_held[rows->span] += count;
    c->asked[rows->span] = c->rows_held[rows->span] < TILE_ROWS;
}

static void take_batch(struct peer *encoder, const Pb__EncodeBatch *message) {
    assert_int_equal(encoder->member->state, MEMBER_READY);
    assert_true(!encoder->held || encoder->n_batches == 0);
    assert_in_range(encoder->n_batches, 0, WORLD_BATCHES - 1);
    assert_in_range(message->n_tiles, 1, encoder->max_tiles);
    struct peer_batch *batch = &encoder->batches[encoder->n_batches++];
    batch->id = message->batch;
    batch->n_tiles = message->n_tiles;
    batch->n_done = batch->rows_done = 0;
    batch->large = batch->cancelled = false;
    batch->sender = (uint8_t)*message->trace_ids[0];
    const struct dispatch_config *config = &encoder->world->config;
    bool alone = encoder->held || !config->cross_request_batching;
    assert_true(!alone || message->n_trace_ids == 1);
    for (size_t i = 0; i < message->n_tiles; i++) {
        batch->tiles[i].client = message->tiles[i]->pixels.data[0];
        batch->tiles[i].span = message->tiles[i]->pixels.data[1];
        if (alone && !config->embedding_cache_bytes) /* or another's pixels may be handed over */
            assert_int_equal(batch->tiles[i].client, batch->tiles[0].client);
        const struct client *c = &encoder->world->clients[batch->tiles[i].client];
        batch->large |= c->prompt.spans[0].patches > encoder->max_tiles * TILE_PATCHES;
    }
    if (batch->large) {
        assert_int_equal(batch->n_tiles, 1);
        assert_true(encoder->n_batches == 1 || !encoder->batches[0].large);
    }
}

static void take_cancel(struct peer *encoder, uint64_t id) {
    struct peer_batch *batch = &encoder->batches[encoder->batches[0].id != id];
    assert_int_equal(batch->id, id);
    assert_false(batch->cancelled);
    batch->cancelled = true;
}

static void on_send(void *link, const Pb__Message *message) {
    struct peer *peer = link;
    assert_non_null(peer->member);
    peer->owes_report = true;
    if (message->body_case == PB__MESSAGE__BODY_HOLD)
        peer->held = message->hold->held && !peer->held_for_others;
    if (message->body_case == PB__MESSAGE__BODY_HOLD ||
        message->body_case == PB__MESSAGE__BODY_DRAIN)
        return;
    if (message->body_case == PB__MESSAGE__BODY_CANCEL_BATCH) {
        take_cancel(peer, message->cancel_batch->batch);
        return;
    }
    assert_int_equal(peer->is_encoder, message->body_case == PB__MESSAGE__BODY_ENCODE_BATCH);
    if (message->body_case == PB__MESSAGE__BODY_ENCODE_BATCH)
        take_batch(peer, message->encode_batch);
    else if (message->body_case == PB__MESSAGE__BODY_SUBMIT)
        take_submit(peer, message->submit);
    else if (message->body_case == PB__MESSAGE__BODY_ROWS)
        take_rows(client_of(peer, message->rows->key), message->rows);
    else if (message->body_case == PB__MESSAGE__BODY_PAUSE)
        client_of(peer, message->pause->key)->paused = message->pause->paused;
    else
        client_of(peer, message->cancel->key)->worker = NULL;
}

static void on_cut(void *owner, uint32_t picture, struct cut *cut) {
    struct client *c = owner;
    struct world *w = c->world;
    assert_true(w->n_cuts < w->config.max_cuts);
    w->cuts[w->n_cuts].client = c;
    w->cuts[w->n_cuts].picture = picture;
    w->cuts[w->n_cuts].n_made = 0;
    w->cuts[w->n_cuts++].cut = cut;
    c->n_cuts++;
}

static bool on_token(void *owner, const Pb__Output *output) {
    struct client *c = owner;
    assert_non_null(c->job);
    assert_int_equal(output->token, token_of(c, c->n_tokens++));
    return c->n_tokens != c->stop_after;
}

static void on_end(void *owner, const struct error *failure) {
    struct client *c = owner;
    assert_non_null(c->job);
    assert_null(c->worker);
    c->job = NULL;
    if (failure)
        c->failure = *failure;
}

struct world *world_new(struct dispatch_config config) {
    struct world *w = xmalloc(sizeof *w);
    w->metrics = (struct metrics){0};
    w->n_clients = w->n_peers = w->n_cuts = 0;
    w->now = NS_PER_S;
    w->row_width = 4;
    w->priority = 0;
    w->conversation = 0;
    w->sibling = NULL;
    memset(w->files, 0, sizeof w->files);
    w->open_ended = w->rows_wait = false;
    w->kind = JOB_PICTURES;
    w->tile_patches = TILE_PATCHES;
    config.actions =
        (struct dispatch_actions){on_send, on_cut, on_token, .rows = take_rows, on_end};
    config.metrics = &w->metrics;
    config.max_cuts = config.max_cuts ? config.max_cuts : COUNT_OF(w->cuts);
    config.pixel_memory = config.pixel_memory ? config.pixel_memory : UINT32_MAX;
    config.embedding_memory = config.embedding_memory ? config.embedding_memory : UINT32_MAX;
    config.pool_wait_ns = 60 * NS_PER_S;
    config.queue_wait_ns = 300 * NS_PER_S;
    w->config = config;
    w->dispatch = dispatch_new(&config);
    return w;
}

struct gauges world_gauges(const struct world *w) {
    struct gauges g = {0};
    dispatch_gauges(w->dispatch, &g);
    return g;
}

void world_free(struct world *w) {
    struct gauges g = world_gauges(w);
    assert_int_equal(g.pixel_bytes + g.embedding_bytes + g.tile_queue_depth + w->n_cuts, 0);
    const struct embeddings *cache = &w->dispatch->supply.embeddings;
    assert_int_equal(cache->idle_bytes, cache->cached_bytes);
    for (uint32_t i = 0; i < w->n_clients; i++) {
        assert_null(w->clients[i].job);
        prompt_free(&w->clients[i].prompt);
        free(w->clients[i].given.data);
        free(w->clients[i].given.first_rows);
    }
    for (uint32_t i = 0; i < w->n_peers; i++)
        if (w->peers[i].member)
            assert_int_equal(w->peers[i].member->running, 0);
    dispatch_free(w->dispatch);
    free(w);
}

static struct peer *join(struct world *w, Pb__Hello *hello, uint32_t max_tiles) {
    char id[16];
    snprintf(id, sizeof id, "peer-%u", w->n_peers);
    hello->id = id;
    struct peer *peer = &w->peers[w->n_peers++];
    *peer = (struct peer){.world = w, .is_encoder = max_tiles > 0, .max_tiles = max_tiles};
    /* Work may be sent before the join returns. */
    peer->member = &(struct member){.state = MEMBER_READY};
    peer->member = dispatch_join(w->dispatch, hello, peer, w->now);
    return peer;
}

struct peer *world_add_worker(struct world *w) {
    return world_add_worker_of(w, 4096);
}

struct peer *world_add_worker_of(struct world *w, uint32_t max_model_len) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.max_model_len = max_model_len;
    hello.max_num_seqs = 8;
    return join(w, &hello, 0);
}

struct peer *world_add_encoder(struct world *w, uint32_t max_tiles) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_ENCODER;
    hello.max_batch_patches = max_tiles * TILE_PATCHES;
    hello.max_tile_patches = LARGE_TILE_PATCHES;
    hello.batch_slots = WORLD_BATCHES;
    hello.row_width = w->row_width;
    return join(w, &hello, max_tiles);
}

static void leave(struct peer *peer, bool died) {
    struct world *w = peer->world;
    struct member *member = peer->member;
    peer->member = NULL;
    peer->n_batches = 0;
    for (uint32_t i = 0; i < w->n_clients; i++)
        if (w->clients[i].worker == peer)
            w->clients[i].worker = NULL;
    dispatch_leave(w->dispatch, member, "as the test says", died, w->now);
}

void world_lose(struct peer *peer) {
    leave(peer, true);
}

void world_part(struct peer *peer) {
    leave(peer, false);
}

static void tell(struct peer *peer, const Pb__Message *message) {
    Pb__Message copy = *message;
    dispatch_receive(peer->world->dispatch, peer->member, &copy, peer->world->now);
    while (!peer->world->rows_wait && dispatch_send_rows(peer->world->dispatch))
        continue;
}

static Pb__Load load_of(const struct peer *peer) {
    return (Pb__Load){.running = world_count_clients(peer) + peer->others};
}

void world_report(struct peer *peer) {
    Pb__Load load = load_of(peer);
    if (peer->held || peer->held_for_others)
        load.hold = peer->held ? PB__HOLDER__HOLD_YOURS : PB__HOLDER__HOLD_OTHERS;
    peer->owes_report = false;
    tell(peer, LINK_MESSAGE_OF(LOAD, load, &load));
}

void world_resume(struct peer *peer) {
    tell(peer, LINK_MESSAGE_OF(RESUMED, resumed, &(Pb__Resumed)PB__RESUMED__INIT));
}

void world_drain(struct peer *peer) {
    tell(peer, LINK_MESSAGE_OF(DRAINING, draining, &(Pb__Draining)PB__DRAINING__INIT));
}

void world_hold(struct peer *worker, uint64_t conversation) {
    Pb__Holds holds = PB__HOLDS__INIT;
    holds.conversations = &conversation;
    holds.n_conversations = 1;
    tell(worker, LINK_MESSAGE_OF(HOLDS, holds, &holds));
}

void world_wait(struct world *w, uint64_t ns) {
    w->now += ns;
    dispatch_tick(w->dispatch, w->now);
}

static struct prompt make_prompt(uint32_t number, uint32_t n_pictures, uint32_t tiles_each,
                                 uint32_t patches) {
    struct prompt p = {.n_pictures = n_pictures, .n_spans = n_pictures * tiles_each};
    p.n_tokens = 1 + p.n_spans * TILE_ROWS;
    p.tokens = xcalloc(p.n_tokens, sizeof *p.tokens);
    p.tokens[0] = number;
    p.spans = xcalloc(p.n_spans, sizeof *p.spans);
    p.pictures = xcalloc(n_pictures, sizeof *p.pictures);
    for (uint32_t i = 0; i < p.n_spans; i++)
        p.spans[i] =
            (struct prompt_span){1 + i * TILE_ROWS, TILE_ROWS, i / tiles_each, {2, 2}, patches};
    for (uint32_t i = 0; i < n_pictures; i++)
        p.pictures[i] =
            (struct prompt_picture){.cut_bytes = (uint64_t)tiles_each * CUT_BYTES_A_TILE,
                                    .first_span = i * tiles_each,
                                    .n_spans = tiles_each};
    return p;
}

static struct digest digest_of(uint32_t first, uint32_t second) {
    struct digest digest = {0};
    memcpy(digest.bytes, (uint32_t[]){first, second}, 2 * sizeof first);
    return digest;
}

static void choose_tiles(struct client *c, uint32_t tiles_each) {
    for (uint32_t span = 0; span < c->prompt.n_spans; span++) {
        uint32_t file = c->world->files[span / tiles_each], i = span % tiles_each;
        uint32_t look = i ? i % REPEATED_LOOKS : REPEATED_LOOKS + file;
        look += c->world->tile_patches > TILE_PATCHES ? LARGE_LOOKS : 0;
        c->looks[span] = file ? look : OWN_LOOKS + c->number * WORLD_SPANS + span;
        c->contents[span] = digest_of(c->looks[span], file * WORLD_SPANS + i);
    }
}

static void give_rows(struct client *c) {
    size_t size = row_bytes(c->world);
    uint32_t n_spans = c->prompt.n_spans;
    c->prompt.n_pictures = 0;
    c->given = (struct given_rows){PB__ROW_TYPE__ROW_BF16, size, xcalloc(n_spans, TILE_ROWS * size),
                                   xcalloc(n_spans, sizeof(uint32_t))};
    for (uint32_t i = 0; i < n_spans; i++)
        c->given.first_rows[i] = i * TILE_ROWS;
    for (uint32_t row = 0; row < n_spans * TILE_ROWS; row++)
        c->given.data[row * size] = row_byte(c, row / TILE_ROWS, row % TILE_ROWS);
}

struct client *world_submit(struct world *w, uint32_t n_pictures, uint32_t tiles_each,
                            uint32_t max_tokens) {
    uint32_t number = w->n_clients++;
    struct client *c = &w->clients[number];
    *c = (struct client){.world = w,
                         .number = number,
                         .prompt = make_prompt(number, n_pictures, tiles_each, w->tile_patches),
                         .kind = n_pictures ? w->kind : JOB_PICTURES,
                         .settings = PB__SUBMIT__INIT};
    c->settings.max_tokens = max_tokens;
    c->settings.priority = w->priority;
    c->settings.conversation = w->conversation;
    c->trace_id = (char)number;
    c->settings.trace_id = &c->trace_id;
    choose_tiles(c, tiles_each);
    struct job_spec spec = {c,
                            &c->prompt,
                            .settings = &c->settings,
                            &c->report,
                            .contents = w->sibling ? w->sibling->contents : c->contents,
                            .open_ended = w->open_ended,
                            .encode_only = c->kind == JOB_ENCODE_ONLY};
    memset(c->asked, spec.encode_only, sizeof c->asked);
    if (c->kind == JOB_GIVEN_ROWS) {
        give_rows(c);
        spec.given = &c->given;
    }
    dispatch_submit(w->dispatch, &spec, w->now, &c->job, &c->failure);
    return c;
}

struct client *world_submit_wanted(struct world *w, uint32_t n_pictures, uint32_t tiles_each,
                                   uint32_t max_tokens) {
    struct client *c = world_submit(w, n_pictures, tiles_each, max_tokens);
    world_ask(c, WORLD_SPANS);
    return c;
}

/* Makes the cut's next tiles, up to `end`. */
static void make_tiles(struct world *w, uint32_t which, uint32_t end, struct cut_tile *tiles) {
    const struct client *c = w->cuts[which].client;
    const struct prompt_picture *picture = &c->prompt.pictures[w->cuts[which].picture];
    for (uint32_t *i = &w->cuts[which].n_made; *i < MIN(end, picture->n_spans); ++*i) {
        tiles[*i] = (struct cut_tile){{{2, 2}, xcalloc(TILE_BYTES, 1)},
                                      digest_of(c->looks[picture->first_span + *i], 0)};
        tiles[*i].image.pixels[0] = (uint8_t)c->number;
        tiles[*i].image.pixels[1] = (uint8_t)(picture->first_span + *i);
    }
}

void world_cut_tile(struct world *w, uint32_t which) {
    struct cut_tile tiles[WORLD_SPANS];
    make_tiles(w, which, w->cuts[which].n_made + 1, tiles);
    dispatch_cut_part(w->dispatch, w->cuts[which].cut, tiles, w->cuts[which].n_made, w->now);
}

void world_finish_cut(struct world *w, uint32_t which, bool succeed) {
    struct cut *cut = w->cuts[which].cut;
    struct cut_tile tiles[WORLD_SPANS];
    make_tiles(w, which, succeed ? WORLD_SPANS : 0, tiles);
    memmove(&w->cuts[which], &w->cuts[which + 1], (--w->n_cuts - which) * sizeof *w->cuts);
    dispatch_cut_done(w->dispatch, cut, succeed ? tiles : NULL,
                      &(struct error){ST_INVALID, "cut short"}, w->now);
}

void world_finish_cuts(struct world *w) {
    while (w->n_cuts)
        world_finish_cut(w, 0, true);
}

static void drop_batch(struct peer *encoder, const struct peer_batch *batch) {
    encoder->owes_report = true;
    if (--encoder->n_batches && batch == &encoder->batches[0])
        encoder->batches[0] = encoder->batches[1];
}

static bool is_deadly(const struct world *w, const struct peer_batch *batch) {
    for (uint32_t i = 0; i < batch->n_tiles; i++) {
        const struct client *c = &w->clients[batch->tiles[i].client];
        uint32_t span = batch->tiles[i].span, look = c->looks[span];
        if (look >= OWN_LOOKS ? c->kills_encoders && span + 1 == c->prompt.n_spans
                              : look % LARGE_LOOKS == REPEATED_LOOKS + POISON_FILE)
            return true;
    }
    return false;
}

bool world_encode_rows(struct peer *encoder, uint32_t most) {
    if (!encoder->n_batches)
        return false;
    struct peer_batch *batch =
        &encoder->batches[encoder->n_batches == 2 && encoder->batches[0].large];
    if (is_deadly(encoder->world, batch)) {
        world_lose(encoder);
        return true;
    }
    size_t size = row_bytes(encoder->world);
    uint32_t count = MIN(most, TILE_ROWS - batch->rows_done);
    Pb__EncodedTile piece = PB__ENCODED_TILE__INIT;
    piece.batch = batch->id;
    piece.tile = batch->n_done;
    piece.first_row = batch->rows_done;
    piece.type = PB__ROW_TYPE__ROW_BF16;
    piece.rows = (ProtobufCBinaryData){count * size, xcalloc(count, size)};
    for (uint32_t i = 0; i < count; i++)
        piece.rows.data[i * size] =
            row_byte(&encoder->world->clients[batch->tiles[piece.tile].client],
                     batch->tiles[piece.tile].span, piece.first_row + i);
    batch->rows_done = (batch->rows_done + count) % TILE_ROWS;
    if (batch->rows_done == 0 && ++batch->n_done == batch->n_tiles)
        drop_batch(encoder, batch);
    tell(encoder, LINK_MESSAGE_OF(ENCODED_TILE, encoded_tile, &piece));
    free(piece.rows.data);
    return true;
}

bool world_encode_tile(struct peer *encoder) {
    return world_encode_rows(encoder, TILE_ROWS);
}

bool world_refuse_batch(struct peer *encoder, bool only_full) {
    if (!encoder->n_batches)
        return false;
    Pb__EncodeFailed refusal = PB__ENCODE_FAILED__INIT;
    refusal.batch = encoder->batches[0].id;
    refusal.refused = only_full;
    refusal.reason = "wrong shape";
    drop_batch(encoder, &encoder->batches[0]);
    tell(encoder, LINK_MESSAGE_OF(ENCODE_FAILED, encode_failed, &refusal));
    return true;
}

/* Like a worker, it asks in order and keeps only so many spans outstanding. */
bool world_ask(struct client *c, uint32_t most_spans) {
    uint32_t spans[WORLD_SPANS], outstanding = 0;
    Pb__Key key = c->key;
    Pb__WantRows want = PB__WANT_ROWS__INIT;
    want.key = &key;
    want.spans = spans;
    for (uint32_t i = 0; c->worker && i < c->prompt.n_spans && outstanding < most_spans; i++) {
        if (c->rows_held[i] == TILE_ROWS)
            continue;
        if (!c->asked[i])
            spans[want.n_spans++] = i;
        c->asked[i] = true;
        outstanding++;
    }
    if (want.n_spans)
        tell(c->worker, LINK_MESSAGE_OF(WANT_ROWS, want_rows, &want));
    return want.n_spans > 0;
}

static void send_output(struct peer *worker, Pb__Key key, Pb__Output output) {
    output.key = &key;
    output.reason = "as the test says";
    Pb__Step step = PB__STEP__INIT;
    step.outputs = (Pb__Output *[]){&output};
    step.n_outputs = 1;
    Pb__Load load = load_of(worker);
    step.load = &load;
    tell(worker, LINK_MESSAGE_OF(STEP, step, &step));
}

bool world_generate(struct client *c) {
    struct peer *worker = c->worker;
    bool ready = worker && !c->paused;
    for (uint32_t i = 0; i < c->prompt.n_spans; i++)
        ready &= c->rows_held[i] == TILE_ROWS;
    if (!ready)
        return false;
    if (c->next_index + 1 == c->kills_at_token) {
        world_lose(worker);
        return true;
    }
    Pb__Output output = {
        .has_token = true, .index = c->next_index, .token = token_of(c, c->next_index)};
    if (++c->next_index == c->settings.max_tokens) {
        output.finish = PB__FINISH__FINISH_LENGTH;
        c->worker = NULL;
    }
    send_output(worker, c->key, output);
    return true;
}

/* A span that is on its way is kept. */
void world_preempt(struct client *c) {
    for (uint32_t i = 0; c->worker && i < c->prompt.n_spans; i++)
        if (!c->asked[i])
            c->rows_held[i] = 0;
}

void world_give_back(struct client *c, Pb__Finish finish) {
    struct peer *worker = c->worker;
    c->worker = NULL;
    send_output(worker, c->key, (Pb__Output){.finish = finish});
}

void world_send_stale(struct client *c, struct peer *worker, uint32_t attempt) {
    send_output(worker, (Pb__Key){.request = c->key.request, .attempt = attempt},
                (Pb__Output){.has_token = true, .index = c->n_tokens, .token = 7});
}

/* Only the oldest unfinished client asks, a span at a time: the hardest case for the budgets, since
 * the others' rows lie in the way. */
void world_settle(struct world *w) {
    for (bool busy = true; busy;) {
        busy = dispatch_send_rows(w->dispatch) || w->n_cuts > 0;
        world_finish_cuts(w);
        for (uint32_t i = 0; i < w->n_peers; i++) {
            struct peer *peer = &w->peers[i];
            busy |= world_encode_tile(peer);
            if (peer->member && peer->owes_report) {
                world_report(peer);
                busy = true;
            }
        }
        for (uint32_t i = 0; i < w->n_clients && !busy; i++) {
            busy = world_ask(&w->clients[i], 1) || world_generate(&w->clients[i]);
            if (w->clients[i].worker && !w->clients[i].paused)
                break;
        }
    }
}

void world_expect_failure(const struct client *c, enum status code, const char *words) {
    assert_null(c->job);
    assert_int_equal(c->failure.code, code);
    assert_non_null(strstr(c->failure.text, words));
}

void world_expect_answer(const struct client *c) {
    assert_null(c->job);
    assert_string_equal(c->failure.text, "");
    assert_int_equal(c->n_tokens, c->settings.max_tokens);
}
