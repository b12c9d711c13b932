/* batcher.h: the tile queue, and the batches in flight at encoders. No I/O and no timer: an encoder
 * with a free slot gets whatever waits, so batches grow only while encoders are busy.
 *
 * Requests are served by priority and then by arrival, but one that has had a whole batch's worth
 * of patches goes behind its equals. A tile too large for a batch goes alone, one to an encoder at
 * a time, and others pass it meanwhile. The batcher links its caller's structs, and owns none of
 * them. */
#pragma once

#include "router/dispatch/isolation.h"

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
    bool doubtful;       /* an encoder died with it, and none has encoded it since */
    uint64_t queued_at;
};

TAILQ_HEAD(source_list, tile_source);

/* One request's tiles. Set the first group of fields and leave the rest zero. */
struct tile_source {
    const struct job_spec *job;
    int32_t priority;

    TAILQ_ENTRY(tile_source) entry;
    struct source_list *list; /* NULL while no tile is queued */
    TAILQ_HEAD(, tile) queue;
    uint32_t n_queued, n_doubtful;
    uint64_t patches_this_turn;
    struct suspicion suspicion;
    uint64_t blamed_for;  /* the serial of the last encoder to die with its tiles */
    bool apart;           /* its batch was found wrong, so it shares no more batches */
    struct error failure; /* ST_OK until it has failed */
};

struct batcher {
    const struct dispatch_config *config;
    struct pool *pool;
    struct source_list waiting, suspects, failed;
    TAILQ_HEAD(batch_list, batch) batches;
    struct isolation isolation;
    struct batch *trial; /* among the batches; or NULL */
    uint64_t last_batch, n_queued, queued_patches;
};

void batcher_init(struct batcher *b, const struct dispatch_config *config, struct pool *pool);
/* With no tile left. */
void batcher_free(struct batcher *b);

void batcher_add(struct batcher *b, struct tile *tile, uint64_t now);
/* For a tile that is queued or in a batch. A batch with none left is cancelled. */
void batcher_remove(struct batcher *b, struct tile *tile);
/* Puts another request's identical tile in the place of one that is queued or in a batch, and gives
 * it the pixels. */
void batcher_hand_over(struct batcher *b, struct tile *from, struct tile *to);
void batcher_set_priority(struct batcher *b, struct tile_source *source, int32_t priority);
/* Sends batches until no tile waits or no encoder has a slot. */
void batcher_start(struct batcher *b, uint64_t now);

/* A job that cannot be encoded and why, or NULL. It is named until its tiles are removed. */
const struct job_spec *batcher_failure(const struct batcher *b, struct error *why);

/* Checks a piece of rows, and returns its tile, or NULL if that was removed. With the last piece
 * the batcher lets go of the tile. A piece of the wrong size or place counts as a refusal. */
struct tile *batcher_encoded(struct batcher *b, struct member *encoder,
                             const Pb__EncodedTile *piece, uint64_t now);
/* If the encoder was only full, the tiles wait again. Otherwise requests that shared the batch are
 * tried one by one, and one that was alone in it fails. */
void batcher_refused(struct batcher *b, struct member *encoder, const Pb__EncodeFailed *refusal,
                     uint64_t now);
/* Its tiles go back to the front of the queue. */
void batcher_lost(struct batcher *b, struct member *encoder, bool died, uint64_t now);
