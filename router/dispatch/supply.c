#include "router/dispatch/supply.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { SENT_BYTES_A_TURN = 4 << 20 };

enum slot_state { SLOT_EMPTY, SLOT_CUTTING, SLOT_ENCODING, SLOT_ENCODED, SLOT_GIVEN };

/* One span. */
struct slot {
    struct tile tile; /* first, to find the slot by */
    TAILQ_ENTRY(slot) entry;
    struct slot_list *list;
    enum slot_state state;
    bool wanted, made;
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
    TAILQ_INIT(&s->sending);
}

/* Encoders choose the type of their rows, so this allows for the wider. */
static uint64_t rows_room(const struct supply *s, const struct prompt_span *span) {
    return (uint64_t)span->rows * s->pool->row_width * sizeof(float);
}

static void move_to(struct feed *feed, struct feed_list *list) {
    if (feed->list)
        TAILQ_REMOVE(feed->list, feed, entry);
    feed->list = list;
    if (!list)
        return;
    struct feed *ahead = TAILQ_LAST(list, feed_list);
    while (ahead && ahead->source.priority > feed->source.priority)
        ahead = TAILQ_PREV(ahead, feed_list, entry);
    if (ahead)
        TAILQ_INSERT_AFTER(list, ahead, feed, entry);
    else
        TAILQ_INSERT_HEAD(list, feed, entry);
}

/* The run that holds the slot's next row to send, or NULL if that has not come. */
static const struct row_run *next_run(const struct slot *slot) {
    for (uint32_t i = 0; i < slot->n_runs; i++)
        if (slot->rows_sent < slot->runs[i].first_row + slot->runs[i].count)
            return &slot->runs[i];
    return NULL;
}

/* Lists the slot where it now belongs, keeping its place if it can. */
static void file_slot(struct supply *s, struct slot *slot) {
    struct slot_list *list = NULL;
    if (slot->wanted && next_run(slot))
        list = &s->sending;
    else if (slot->state == SLOT_ENCODED)
        list = &s->unasked;
    if (list == slot->list)
        return;
    if (slot->list)
        TAILQ_REMOVE(slot->list, slot, entry);
    if (list)
        TAILQ_INSERT_TAIL(list, slot, entry);
    slot->list = list;
}

/* Finds the feed's next cut and lists it accordingly, keeping its place if it can. */
static void review(struct supply *s, struct feed *feed) {
    struct feed_list *list = NULL;
    for (uint32_t i = 0; i < feed->prompt->n_spans && list != &s->wanted; i++) {
        const struct slot *slot = &feed->slots[i];
        if (slot->state != SLOT_EMPTY)
            continue;
        const struct picture *picture = &feed->pictures[feed->prompt->spans[i].picture];
        if (picture->cut)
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

static void lend_rows(struct slot *slot, const struct given_rows *given, uint32_t span) {
    struct row_run run = {0, slot->tile.rows, given->type, given->row_bytes,
                          given->data + given->first_rows[span] * given->row_bytes};
    slot->state = SLOT_GIVEN;
    slot->runs = xmemdup(&run, sizeof run);
    slot->n_runs = 1;
}

struct feed *supply_open(struct supply *s, struct row_sink *sink, uint64_t now, struct error *err) {
    const struct job_spec *job = sink->job;
    const struct prompt *prompt = job->prompt;
    if (check_budgets(s, prompt, err) != ST_OK)
        return NULL;
    struct feed *feed = xcalloc(1, sizeof *feed + prompt->n_spans * sizeof *feed->slots);
    feed->source.job = job;
    feed->source.priority = job->settings->priority;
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
        if (job->given)
            lend_rows(&feed->slots[i], job->given, i);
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
    for (uint32_t i = 0; i < slot->n_runs && slot->state != SLOT_GIVEN; i++)
        free(slot->runs[i].data);
    free(slot->runs);
    slot->n_runs = 0;
    slot->runs = NULL;
}

static void empty(struct supply *s, struct slot *slot) {
    if (slot->state == SLOT_ENCODING)
        batcher_remove(s->batcher, &slot->tile);
    drop_pixels(s, slot);
    drop_runs(slot);
    reserve_rows(s, slot, 0);
    slot->state = SLOT_EMPTY;
    slot->wanted = false;
    slot->rows_sent = 0;
    file_slot(s, slot);
}

static void unwant(struct supply *s, struct slot *slot) {
    slot->wanted = false;
    slot->rows_sent = 0;
    file_slot(s, slot);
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
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        unwant(s, &feed->slots[i]);
    review(s, feed);
}

/* For a slot among the sending. Returns the bytes sent. */
static size_t send_piece(struct supply *s, struct slot *slot) {
    struct feed *feed = (struct feed *)slot->tile.source;
    const struct row_run *run = next_run(slot);
    uint32_t count =
        rows_send_piece(feed->sink, (uint32_t)(slot - feed->slots), run, slot->rows_sent);
    size_t bytes = count * run->row_bytes;
    slot->rows_sent += count;
    if (slot->rows_sent < slot->tile.rows) {
        file_slot(s, slot);
    } else if (slot->state == SLOT_GIVEN) {
        unwant(s, slot);
    } else {
        empty(s, slot);
        feed->n_delivered++;
    }
    return bytes;
}

bool supply_send(struct supply *s) {
    for (size_t sent = 0; sent < SENT_BYTES_A_TURN && !TAILQ_EMPTY(&s->sending);)
        sent += send_piece(s, TAILQ_FIRST(&s->sending));
    supply_start(s);
    return !TAILQ_EMPTY(&s->sending);
}

void supply_want(struct supply *s, struct feed *feed, const Pb__WantRows *want, uint64_t now) {
    for (size_t i = 0; i < want->n_spans; i++) {
        uint32_t span = want->spans[i];
        if (span >= feed->prompt->n_spans)
            continue;
        struct slot *slot = &feed->slots[span];
        if (slot->state == SLOT_EMPTY && slot->made)
            feed->pictures[feed->prompt->spans[span].picture].due_at = now;
        slot->wanted = true;
        file_slot(s, slot);
    }
    review(s, feed);
}

void supply_set_priority(struct supply *s, struct feed *feed, int32_t priority) {
    batcher_set_priority(s->batcher, &feed->source, priority);
    move_to(feed, feed->list);
}

bool supply_is_queued(const struct feed *feed) {
    return feed->list || feed->source.n_queued;
}

bool supply_owes_rows(const struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        if (feed->slots[i].wanted)
            return true;
    return false;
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

/* Nothing passes a wanted picture that waits for memory, or a large one might wait for ever. One
 * that is not wanted yet cannot push rows out, so it must not hold up those that can. */
static bool start_next_cut(struct supply *s) {
    struct feed *wanted = TAILQ_FIRST(&s->wanted), *early = TAILQ_FIRST(&s->early);
    if (early && (!wanted || early->source.priority < wanted->source.priority) &&
        start_cut(s, early))
        return true;
    return wanted && start_cut(s, wanted);
}

void supply_start(struct supply *s) {
    while (s->n_cuts < s->config->max_cuts && start_next_cut(s))
        continue;
}

static void queue_tiles(struct supply *s, const struct cut *cut, struct image *tiles,
                        uint64_t now) {
    struct feed *feed = cut->feed;
    for (uint32_t i = 0; i < cut->n_tiles; i++) {
        struct slot *slot = &feed->slots[feed->prompt->pictures[cut->picture].first_span + i];
        if (slot->state != SLOT_CUTTING)
            continue;
        slot->state = SLOT_ENCODING;
        s->config->metrics->tiles_remade += slot->made;
        slot->made = true;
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
    }
    file_slot(s, slot);
    if (!feed->source.job->encode_only)
        return false;
    while (slot->list == &s->sending)
        send_piece(s, slot);
    return feed->n_delivered == feed->prompt->n_spans;
}
