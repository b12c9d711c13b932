/* feed.h: one job's spans: the embedding that each reads, and the supply's lists that they are on.
 * For supply.c, which owns the feeds, and cuts.c. No I/O, and nothing fails. One thread.
 *
 * Spans with the same tile read one embedding. The most urgent of them is its maker, which owns the
 * pixels and whose request answers for the tile at the batcher, and hands it on if that request
 * ends first. With no cache, only jobs that share their `contents` array, as the branches of a
 * request do, share a tile. */
#pragma once

#include <stddef.h>

#include "router/dispatch/supply.h"

enum slot_state { SLOT_EMPTY, SLOT_CUTTING, SLOT_READING, SLOT_GIVEN };

/* One span. */
struct slot {
    struct tile tile; /* first, to find the slot by; with the batcher if the slot is the maker */
    struct reader reader;
    struct row_run given;
    TAILQ_ENTRY(slot) entry;
    struct slot_list *list;
    enum slot_state state;
    bool wanted, delivered, made;
    uint32_t rows_sent;
};

struct picture {
    struct feed *feed;
    struct cut *cut; /* its feed's, or another's that it follows */
    LIST_ENTRY(picture) entry;
    uint64_t due_at;
};

struct feed {
    struct tile_source source; /* first, to find the feed by */
    const struct prompt *prompt;
    TAILQ_ENTRY(feed) entry;
    struct feed_list *list;
    uint32_t next_span; /* while listed: where its next cut begins */
    struct row_sink *sink;
    uint32_t n_delivered;
    uint64_t encoded_at;
    struct picture *pictures;
    struct slot slots[];
};

static inline struct slot *slot_of(struct reader *reader) {
    return (struct slot *)((char *)reader - offsetof(struct slot, reader));
}

static inline struct feed *feed_of(const struct slot *slot) {
    return (struct feed *)slot->tile.source;
}

static inline bool is_maker(const struct slot *slot) {
    return slot->reader.embedding && slot->reader.embedding->maker == &slot->reader;
}

/* Encoders choose the type of their rows, so this allows for the wider. */
static inline uint64_t rows_room(const struct supply *s, uint32_t rows) {
    return (uint64_t)rows * s->pool->row_width * sizeof(float);
}

/* The run that holds the slot's next row to send, or NULL if that has not come. */
const struct row_run *slot_next_run(const struct slot *slot);
/* Lists the slot where it now belongs, keeping its place if it can. */
void slot_file(struct supply *s, struct slot *slot);
/* Holds the embedding until the slot is emptied. Returns false for NULL, which is a miss. */
bool slot_read_from(struct supply *s, struct slot *slot, struct embedding *e);
void slot_drop_pixels(struct supply *s, struct slot *slot);
/* Gives back all that it holds or has reserved. A tile that it makes goes to another reader. */
void slot_empty(struct supply *s, struct slot *slot);

/* Behind the list's feeds that are at least as urgent, or with NULL to no list. */
void feed_move_to(struct feed *feed, struct feed_list *list);
/* Finds the feed's next cut and lists it accordingly, keeping its place if it can. */
void feed_review(struct supply *s, struct feed *feed);
/* After its priority has changed: it takes tiles over, or hands them on. */
void feed_review_makers(struct supply *s, struct feed *feed);
/* What the span's tile is remembered by. */
struct digest feed_name_span(const struct supply *s, const struct feed *feed, uint32_t span);
/* Tries to serve a wanted span without decoding its picture. */
bool feed_recall(struct supply *s, struct feed *feed, uint32_t span);
