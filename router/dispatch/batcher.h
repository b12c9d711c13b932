/* batcher.h: the tile queue, and the batches in flight at encoders. No I/O and no timer: an encoder
 * with a free slot gets whatever waits, so batches grow only while encoders are busy.
 *
 * Requests are served in order of arrival, but one that has had a whole batch's worth of patches
 * goes to the back. A tile too large for a batch goes alone, one to an encoder at a time, and
 * others pass it meanwhile. The batcher links its caller's structs, and owns none of them. */
#pragma once

#include "router/dispatch/pool.h"

struct batch;
struct tile_source;

/* Set the first group of fields and leave the rest zero. */
struct tile {
    struct tile_source *source;
    struct image image;
    uint32_t patches, rows;

    TAILQ_ENTRY(tile) entry;
    struct batch *batch; /* NULL while queued */
    uint32_t place;      /* in that batch */
    uint32_t losses;
    uint64_t queued_at;
};

/* One request's tiles. Set the first field and leave the rest zero. */
struct tile_source {
    const struct job_spec *job;

    TAILQ_ENTRY(tile_source) entry;
    TAILQ_HEAD(, tile) queue;
    uint32_t n_queued;
    uint64_t patches_this_turn;
    bool suspect;         /* its batch went wrong, so it shares no more batches */
    bool failed;          /* listed among the failed, in place of the waiting */
    struct error failure; /* why */
};

TAILQ_HEAD(source_list, tile_source);

struct batcher {
    const struct dispatch_config *config;
    struct pool *pool;
    struct source_list waiting; /* those with queued tiles */
    struct source_list failed;
    TAILQ_HEAD(batch_list, batch) batches;
    uint64_t last_batch, n_queued;
};

void batcher_init(struct batcher *b, const struct dispatch_config *config, struct pool *pool);
/* With no tile left. */
void batcher_free(struct batcher *b);

void batcher_add(struct batcher *b, struct tile *tile, uint64_t now);
/* For a tile that is queued or in a batch. */
void batcher_remove(struct batcher *b, struct tile *tile);
/* Sends batches until no tile waits or no encoder has a slot. */
void batcher_start(struct batcher *b, uint64_t now);

/* The job that is next in line, or NULL. */
const struct job_spec *batcher_next(const struct batcher *b);
/* A job that cannot be encoded and why, or NULL. It is named until its tiles are removed. */
const struct job_spec *batcher_failure(const struct batcher *b, struct error *why);

/* Checks a piece of rows, and returns its tile, or NULL if that was removed. With the last piece
 * the batcher lets go of the tile. A piece of the wrong size or place counts as a refusal. */
struct tile *batcher_encoded(struct batcher *b, struct member *encoder,
                             const Pb__EncodedTile *piece, uint64_t now);
/* Requests that shared the batch are tried one by one; one that was alone in it fails. */
void batcher_refused(struct batcher *b, struct member *encoder, const Pb__EncodeFailed *refusal,
                     uint64_t now);
/* Its tiles go back to the front of the queue, a bounded number of times. */
void batcher_lost(struct batcher *b, struct member *encoder, uint64_t now);
