/* supply.h: takes each span that a worker asks for from its image file to that worker: found in the
 * cache, or else cut (cuts.h), queued and encoded. Rows that came with a request are only sent. It
 * owns the feeds and the embeddings, and borrows what supply_init is given. No I/O. One thread. */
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

/* What counts against the embedding memory: all rows but the cache's. */
static inline uint64_t supply_embedding_bytes(const struct supply *s) {
    return s->reserved_bytes + s->embeddings.passing_bytes;
}

void supply_init(struct supply *s, const struct dispatch_config *config, const struct pool *pool,
                 struct batcher *batcher);
/* With no feed left. */
void supply_free(struct supply *s);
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
/* For a tile that batcher_encoded has returned. Takes the rows out of the message. */
void supply_encoded(struct supply *s, struct tile *tile, Pb__EncodedTile *piece, uint64_t now);
