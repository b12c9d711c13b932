/* dispatch_world.h: a dispatcher among make-believe clients, cutters, encoders and workers. Nothing
 * happens until a test says so, and every message is checked as it is sent: a pixel, a row or a
 * token that reaches the wrong place fails the test there. */
#pragma once

#include "lib/base/rng.h"
#include "router/dispatch/dispatch.h"
#include "router/dispatch/isolation.h"

enum {
    WORLD_CLIENTS = 24,
    WORLD_PEERS = 256,
    WORLD_SPANS = 64,
    WORLD_PICTURES = 8,
    WORLD_BATCHES = 2,
    POISON_FILE = 99, /* its first tile kills encoders */
    TILE_PATCHES = 16,
    LARGE_TILE_PATCHES = 1000, /* past any batch, and the most that an encoder takes */
    TILE_ROWS = 3,
    TILE_BYTES = 2 * 2 * 3,
    CUT_BYTES_A_TILE = 2 * TILE_BYTES,
};

enum job_kind { JOB_PICTURES, JOB_ENCODE_ONLY, JOB_GIVEN_ROWS };

struct world;

struct client {
    struct world *world;
    uint32_t number;
    struct prompt prompt;
    enum job_kind kind;
    struct given_rows given;
    struct digest contents[WORLD_SPANS];
    uint32_t looks[WORLD_SPANS]; /* stands for each tile's pixels, and decides its rows */
    char trace_id;
    Pb__Submit settings;
    struct job_report report;
    struct job *job; /* NULL once it has ended */
    uint32_t n_tokens, n_cuts, stop_after;
    struct error failure;
    bool kills_encoders;     /* as soon as one works on a batch with its last tile */
    uint32_t kills_at_token; /* from 1: the worker dies in place of sending it; or 0 */

    /* At its worker, if it has one. */
    struct peer *worker;
    Pb__Key key;
    bool paused;
    uint32_t next_index, n_pieces;
    bool asked[WORLD_SPANS];
    uint32_t rows_held[WORLD_SPANS];
};

struct peer_batch {
    uint64_t id;
    uint32_t n_tiles, n_done, rows_done;
    bool large, cancelled;
    uint8_t sender; /* the client that answers for its first tile */
    struct {
        uint8_t client, span;
    } tiles[WORLD_SPANS];
};

struct peer {
    struct world *world;
    struct member *member; /* NULL once it has left */
    bool is_encoder;
    bool owes_report;
    bool held, held_for_others;
    uint32_t others; /* requests or tiles that other routers gave it */
    uint32_t max_tiles, n_batches;
    struct peer_batch batches[WORLD_BATCHES]; /* oldest first */
};

struct world {
    struct dispatch *dispatch;
    struct dispatch_config config;
    struct metrics metrics;
    uint64_t now;
    uint32_t row_width;
    enum job_kind kind;    /* of the jobs submitted from now on */
    uint32_t tile_patches; /* likewise */
    int32_t priority;      /* likewise */
    /* Likewise: each picture's file, or 0 for one like no other. Files differ only in their first
     * tile, and the rest repeat after three. */
    uint32_t files[WORLD_PICTURES];
    uint64_t conversation;        /* likewise */
    bool open_ended;              /* likewise */
    const struct client *sibling; /* likewise: a branch of the same request, or NULL */
    bool rows_wait; /* for dispatch_send_rows, rather than going out after each message */
    uint32_t n_clients, n_peers, n_cuts;
    struct client clients[WORLD_CLIENTS];
    struct peer peers[WORLD_PEERS];
    struct {
        struct client *client;
        uint32_t picture, n_made;
        struct cut *cut;
    } cuts[WORLD_CLIENTS * WORLD_SPANS];
};

/* Takes the budgets and switches from the config; a budget of 0 is ample, but for the cache's. */
struct world *world_new(struct dispatch_config config);
/* Checks that every job has ended and that nothing is held. */
void world_free(struct world *w);
struct gauges world_gauges(const struct world *w);

struct peer *world_add_worker(struct world *w);
struct peer *world_add_worker_of(struct world *w, uint32_t max_model_len);
struct peer *world_add_encoder(struct world *w, uint32_t max_tiles);
void world_lose(struct peer *peer);
/* Leaves in good order, even with work. */
void world_part(struct peer *peer);
/* As after SIGTERM. */
void world_drain(struct peer *peer);
void world_resume(struct peer *peer);
/* Sends its load, and whom it is held for. */
void world_report(struct peer *peer);
/* The requests that it has work of. */
uint32_t world_count_clients(const struct peer *peer);
/* Says that some router has sent it the conversation. */
void world_hold(struct peer *worker, uint64_t conversation);
void world_wait(struct world *w, uint64_t ns);

/* If the job is refused, `job` is NULL and `failure` says why. */
struct client *world_submit(struct world *w, uint32_t n_pictures, uint32_t tiles_each,
                            uint32_t max_tokens);
/* The same, and its worker asks for every span. */
struct client *world_submit_wanted(struct world *w, uint32_t n_pictures, uint32_t tiles_each,
                                   uint32_t max_tokens);
/* Hands over one more tile, and leaves the cut open. */
void world_cut_tile(struct world *w, uint32_t which);
void world_finish_cut(struct world *w, uint32_t which, bool succeed);
void world_finish_cuts(struct world *w);
/* Each returns false if there was nothing to do. */
bool world_encode_tile(struct peer *encoder);
/* Sends up to this many rows of one tile. A small batch overtakes a large one. */
bool world_encode_rows(struct peer *encoder, uint32_t most);
bool world_refuse_batch(struct peer *encoder, bool only_full);
bool world_ask(struct client *c, uint32_t most_spans);
bool world_generate(struct client *c);
void world_preempt(struct client *c);
void world_give_back(struct client *c, Pb__Finish finish);
/* Sends a token as if from this worker, under the client's key but with another attempt. */
void world_send_stale(struct client *c, struct peer *worker, uint32_t attempt);
void world_expect_failure(const struct client *c, enum status code, const char *words);
void world_expect_answer(const struct client *c);
/* Lets everyone work until nothing is left to do. */
void world_settle(struct world *w);
