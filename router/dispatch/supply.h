/* supply.h: takes each span that a worker asks for from its image file to that worker: found in the
 * cache, or else cut, queued and encoded. Rows that came with a request are only sent. No I/O.
 *
 * A picture starts only once it has reserved both its pixels and its rows, so whatever has started
 * can finish. They start by priority, and if memory is short they push out rows that no worker has
 * asked for yet; any tile can be made again.
 *
 * Spans with the same tile read one embedding. The most urgent of them is its maker, whose request
 * answers for the tile at the batcher, and hands it on if that request ends first. A picture
 * that is being cut for one job is not cut again for another. With no cache, only jobs that share
 * their `contents` array, as the branches of a request do, share any of this. */
#pragma once

#include "router/dispatch/batcher.h"
#include "router/dispatch/embeddings.h"

/* One job's spans. */
struct feed;
struct slot;

TAILQ_HEAD(feed_list, feed);
TAILQ_HEAD(slot_list, slot);

struct supply {
    const struct dispatch_config *config;
    const struct pool *pool;
    struct batcher *batcher;
    struct feed_list wanted;   /* with a picture to cut, in turn */
    struct feed_list finished; /* encode_only, with all of their rows */
    struct slot_list unasked;  /* encoded, oldest first */
    struct slot_list sending;  /* asked for, with rows to send */
    struct embeddings embeddings;
    uint64_t pixel_bytes;
    uint64_t reserved_bytes; /* for the rows of pictures being cut */
    LIST_HEAD(, cut) cuts;
    uint32_t n_cuts;
};

void supply_init(struct supply *s, const struct dispatch_config *config, const struct pool *pool,
                 struct batcher *batcher);
/* With no feed left. */
void supply_free(struct supply *s);
/* What counts against the embedding memory: all rows but the cache's. */
uint64_t supply_embedding_bytes(const struct supply *s);
/* NULL, with ST_TOO_LARGE, if one of the pictures could never fit in a budget or an
 * encoder. The sink, and the job that it names, must outlive the feed. */
struct feed *supply_open(struct supply *s, struct row_sink *sink, uint64_t now, struct error *err);
void supply_close(struct supply *s, struct feed *feed);

/* Forgets what was asked for and sent, since the worker that asked has gone. */
void supply_forget(struct supply *s, struct feed *feed);
void supply_want(struct supply *s, struct feed *feed, const Pb__WantRows *want, uint64_t now);
void supply_set_priority(struct supply *s, struct feed *feed, int32_t priority);
/* Whether a picture waits to be cut, or a tile for an encoder. */
bool supply_is_queued(const struct feed *feed);
/* When an encoder last sent rows that it reads; or 0. */
uint64_t supply_encoded_at(const struct feed *feed);
/* Whether the worker waits for rows that it has asked for. */
bool supply_owes_rows(const struct feed *feed);

/* Sends workers a few MiB of rows, and returns whether more are ready. */
bool supply_send(struct supply *s);
/* An encode_only job that has been sent all of its rows, or NULL. It is named until it is closed.
 */
const struct job_spec *supply_finished(const struct supply *s);
/* Starts every cut that may start. */
void supply_start(struct supply *s);
void supply_cut_part(struct supply *s, struct cut *cut, struct cut_tile *tiles, uint32_t n_whole,
                     uint64_t now);
/* Takes the tiles' pixels; `tiles` is NULL if cutting failed. Returns the picture's job, or NULL if
 * it has ended. */
const struct job_spec *supply_cut_done(struct supply *s, struct cut *cut, struct cut_tile *tiles,
                                       uint64_t now);
/* For a tile that batcher_encoded has returned. Takes the rows out of the message. */
void supply_encoded(struct supply *s, struct tile *tile, Pb__EncodedTile *piece, uint64_t now);
