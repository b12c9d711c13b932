#include "router/dispatch/supply.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum slot_state { SLOT_EMPTY, SLOT_CUTTING, SLOT_ENCODING, SLOT_ENCODED };

/* One span. */
struct slot {
    struct tile tile; /* first, to find the slot by */
    TAILQ_ENTRY(slot) entry;
    enum slot_state state;
    bool wanted;
    uint64_t reserved;    /* of the embedding memory */
    struct row_run *runs; /* what has come, kept until the whole tile has been sent */
    uint32_t n_runs, rows_sent;
};

struct picture {
    struct cut *cut;
    bool made; /* at least once, so from now on only when asked for */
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
    struct picture *pictures;
    struct slot slots[];
};

/* Outlives its feed, since the memory is in use until the cutting stops. */
struct cut {
    struct feed *feed;
    uint32_t picture, n_tiles;
    uint64_t reserved;
};

void supply_init(struct supply *s, const struct dispatch_config *config, const struct pool *pool,
                 struct batcher *batcher) {
    *s = (struct supply){.config = config, .pool = pool, .batcher = batcher};
    TAILQ_INIT(&s->wanted);
    TAILQ_INIT(&s->early);
    TAILQ_INIT(&s->unasked);
}

/* Encoders choose the type of their rows, so this allows for the wider. */
static uint64_t rows_room(const struct supply *s, const struct prompt_span *span) {
    return (uint64_t)span->rows * s->pool->row_width * sizeof(float);
}

static void move_to(struct feed *feed, struct feed_list *list) {
    if (feed->list)
        TAILQ_REMOVE(feed->list, feed, entry);
    if (list)
        TAILQ_INSERT_TAIL(list, feed, entry);
    feed->list = list;
}

/* Finds the feed's next cut and lists it accordingly, keeping its place if it can. */
static void review(struct supply *s, struct feed *feed) {
    struct feed_list *list = NULL;
    for (uint32_t i = 0; i < feed->prompt->n_spans && list != &s->wanted; i++) {
        const struct picture *picture = &feed->pictures[feed->prompt->spans[i].picture];
        const struct slot *slot = &feed->slots[i];
        if (slot->state != SLOT_EMPTY || picture->cut)
            continue;
        if (slot->wanted || (!list && !picture->made)) {
            list = slot->wanted ? &s->wanted : &s->early;
            feed->next_span = i;
        }
    }
    if (list != feed->list)
        move_to(feed, list);
}

static enum status check_budgets(const struct supply *s, const struct prompt *prompt,
                                 struct error *err) {
    for (uint32_t p = 0; p < prompt->n_pictures; p++) {
        const struct prompt_picture *picture = &prompt->pictures[p];
        uint64_t rows = 0;
        uint32_t patches = 0;
        for (uint32_t i = picture->first_span; i < picture->first_span + picture->n_spans; i++) {
            rows += rows_room(s, &prompt->spans[i]);
            patches = MAX(patches, prompt->spans[i].patches);
        }
        if (patches > s->pool->max_tile_patches)
            return error_set(err, ST_TOO_LARGE,
                             "image %u makes a tile of %u patches, more than --max-tile-patches "
                             "(%u): lower max_pixels in mm_processor_kwargs",
                             p + 1, patches, s->pool->max_tile_patches);
        if (picture->cut_bytes > s->config->pixel_memory)
            return error_set(err, ST_TOO_LARGE,
                             "image %u needs %" PRIu64
                             " bytes to decode, and --pixel-memory is %" PRIu64,
                             p + 1, picture->cut_bytes, s->config->pixel_memory);
        if (rows > s->config->embedding_memory)
            return error_set(err, ST_TOO_LARGE,
                             "image %u needs %" PRIu64
                             " bytes of rows, and --embedding-memory is %" PRIu64,
                             p + 1, rows, s->config->embedding_memory);
    }
    return ST_OK;
}

struct feed *supply_open(struct supply *s, struct row_sink *sink, uint64_t now, struct error *err) {
    const struct job_spec *job = sink->job;
    const struct prompt *prompt = job->prompt;
    if (check_budgets(s, prompt, err) != ST_OK)
        return NULL;
    struct feed *feed = xcalloc(1, sizeof *feed + prompt->n_spans * sizeof *feed->slots);
    feed->source.job = job;
    feed->prompt = prompt;
    feed->sink = sink;
    feed->pictures = xcalloc(prompt->n_pictures, sizeof *feed->pictures);
    for (uint32_t p = 0; p < prompt->n_pictures; p++)
        feed->pictures[p].due_at = now;
    for (uint32_t i = 0; i < prompt->n_spans; i++) {
        const struct prompt_span *span = &prompt->spans[i];
        feed->slots[i].tile =
            (struct tile){.source = &feed->source, .patches = span->patches, .rows = span->rows};
        feed->slots[i].wanted = job->encode_only;
    }
    review(s, feed);
    return feed;
}

static void drop_pixels(struct supply *s, struct slot *slot) {
    if (slot->tile.image.pixels)
        s->pixel_bytes -= image_bytes(slot->tile.image.size);
    free(slot->tile.image.pixels);
    slot->tile.image.pixels = NULL;
}

static void reserve_rows(struct supply *s, struct slot *slot, uint64_t bytes) {
    s->embedding_bytes += bytes - slot->reserved;
    slot->reserved = bytes;
}

static void drop_runs(struct slot *slot) {
    while (slot->n_runs)
        free(slot->runs[--slot->n_runs].data);
    free(slot->runs);
    slot->runs = NULL;
}

static void empty(struct supply *s, struct slot *slot) {
    if (slot->state == SLOT_ENCODING)
        batcher_remove(s->batcher, &slot->tile);
    if (slot->state == SLOT_ENCODED)
        TAILQ_REMOVE(&s->unasked, slot, entry);
    drop_pixels(s, slot);
    drop_runs(slot);
    reserve_rows(s, slot, 0);
    slot->state = SLOT_EMPTY;
    slot->wanted = false;
    slot->rows_sent = 0;
}

void supply_close(struct supply *s, struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        empty(s, &feed->slots[i]);
    for (uint32_t p = 0; p < feed->prompt->n_pictures; p++)
        if (feed->pictures[p].cut)
            feed->pictures[p].cut->feed = NULL;
    move_to(feed, NULL);
    free(feed->pictures);
    free(feed);
}

void supply_forget(struct supply *s, struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++) {
        feed->slots[i].wanted = false;
        feed->slots[i].rows_sent = 0;
    }
    review(s, feed);
}

/* Rows are passed on as they come, so that a large tile's never hold the loop up all at once. */
static void deliver(struct supply *s, struct feed *feed, uint32_t span) {
    struct slot *slot = &feed->slots[span];
    for (uint32_t i = 0; i < slot->n_runs; i++) {
        const struct row_run *run = &slot->runs[i];
        rows_send(feed->sink, span, run, slot->rows_sent);
        slot->rows_sent = MAX(slot->rows_sent, run->first_row + run->count);
    }
    if (slot->state == SLOT_ENCODED) {
        empty(s, slot);
        feed->n_delivered++;
    }
}

void supply_want(struct supply *s, struct feed *feed, const Pb__WantRows *want, uint64_t now) {
    for (size_t i = 0; i < want->n_spans; i++) {
        uint32_t span = want->spans[i];
        if (span >= feed->prompt->n_spans)
            continue;
        struct picture *picture = &feed->pictures[feed->prompt->spans[span].picture];
        if (feed->slots[span].state == SLOT_EMPTY && picture->made)
            picture->due_at = now;
        feed->slots[span].wanted = true;
        deliver(s, feed, span);
    }
    review(s, feed);
}

/* A cut makes the picture's missing tiles from the first that is needed, since a worker reads in
 * order and will want the rest next. */
static uint32_t end_of_cut(const struct feed *feed) {
    const struct prompt *prompt = feed->prompt;
    const struct prompt_picture *picture =
        &prompt->pictures[prompt->spans[feed->next_span].picture];
    return picture->first_span + picture->n_spans;
}

static bool rows_fit(const struct supply *s, const struct feed *feed) {
    uint64_t bytes = s->embedding_bytes;
    for (uint32_t i = feed->next_span; i < end_of_cut(feed); i++)
        if (feed->slots[i].state == SLOT_EMPTY)
            bytes += rows_room(s, &feed->prompt->spans[i]);
    return bytes <= s->config->embedding_memory;
}

static bool start_cut(struct supply *s, struct feed *feed) {
    uint32_t p = feed->prompt->spans[feed->next_span].picture;
    const struct prompt_picture *plan = &feed->prompt->pictures[p];
    if (s->pixel_bytes + plan->cut_bytes > s->config->pixel_memory)
        return false;
    while (!rows_fit(s, feed)) {
        if (feed->list != &s->wanted || TAILQ_EMPTY(&s->unasked))
            return false;
        empty(s, TAILQ_LAST(&s->unasked, slot_list));
    }
    for (uint32_t i = feed->next_span; i < end_of_cut(feed); i++) {
        if (feed->slots[i].state == SLOT_EMPTY) {
            feed->slots[i].state = SLOT_CUTTING;
            reserve_rows(s, &feed->slots[i], rows_room(s, &feed->prompt->spans[i]));
        }
    }
    struct cut *cut = xmalloc(sizeof *cut);
    *cut = (struct cut){feed, p, plan->n_spans, plan->cut_bytes};
    feed->pictures[p].cut = cut;
    feed->pictures[p].made = true;
    s->pixel_bytes += cut->reserved;
    s->n_cuts++;
    move_to(feed, NULL); /* its next picture waits behind other requests' */
    review(s, feed);
    s->config->actions.cut(feed->source.job->owner, p, cut);
    return true;
}

/* Nothing passes a picture that waits for memory, or a large one might wait for ever. */
void supply_start(struct supply *s) {
    while (s->n_cuts < s->config->max_cuts) {
        struct feed *feed = TAILQ_FIRST(TAILQ_EMPTY(&s->wanted) ? &s->early : &s->wanted);
        if (!feed || !start_cut(s, feed))
            return;
    }
}

static void queue_tiles(struct supply *s, const struct cut *cut, struct image *tiles,
                        uint64_t now) {
    struct feed *feed = cut->feed;
    for (uint32_t i = 0; i < cut->n_tiles; i++) {
        struct slot *slot = &feed->slots[feed->prompt->pictures[cut->picture].first_span + i];
        if (slot->state != SLOT_CUTTING)
            continue;
        slot->state = SLOT_ENCODING;
        slot->tile.image = tiles[i];
        tiles[i].pixels = NULL;
        s->pixel_bytes += image_bytes(slot->tile.image.size);
        batcher_add(s->batcher, &slot->tile, now);
    }
    struct job_report *report = feed->source.job->report;
    uint64_t took = now - feed->pictures[cut->picture].due_at;
    report->preprocess_ns = MAX(report->preprocess_ns, took);
    metrics_observe(s->config->metrics, STAGE_PREPROCESS, took);
}

const struct job_spec *supply_cut_done(struct supply *s, struct cut *cut, struct image *tiles,
                                       uint64_t now) {
    struct feed *feed = cut->feed;
    s->pixel_bytes -= cut->reserved;
    s->n_cuts--;
    if (feed && tiles)
        queue_tiles(s, cut, tiles, now);
    if (feed) {
        feed->pictures[cut->picture].cut = NULL;
        review(s, feed);
    }
    for (uint32_t i = 0; tiles && i < cut->n_tiles; i++)
        free(tiles[i].pixels);
    free(cut);
    return feed ? feed->source.job : NULL;
}

bool supply_encoded(struct supply *s, struct tile *tile, Pb__EncodedTile *piece) {
    struct slot *slot = (struct slot *)tile;
    struct feed *feed = (struct feed *)tile->source;
    if (piece->first_row == 0) /* a lost encoder may have left some */
        drop_runs(slot);
    size_t row_bytes = rows_row_bytes(piece->type, s->pool->row_width);
    struct row_run run = {piece->first_row, piece->rows.len / row_bytes, piece->type, row_bytes,
                          piece->rows.data};
    piece->rows = (ProtobufCBinaryData){0};
    slot->runs = xrealloc(slot->runs, slot->n_runs + 1, sizeof run);
    slot->runs[slot->n_runs++] = run;
    if (run.first_row + run.count == tile->rows) {
        drop_pixels(s, slot);
        reserve_rows(s, slot, tile->rows * row_bytes);
        slot->state = SLOT_ENCODED;
        TAILQ_INSERT_TAIL(&s->unasked, slot, entry);
    }
    if (slot->wanted)
        deliver(s, feed, (uint32_t)(slot - feed->slots));
    return feed->source.job->encode_only && feed->n_delivered == feed->prompt->n_spans;
}
