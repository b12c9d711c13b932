#include "router/dispatch/supply.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { SENT_BYTES_A_TURN = 4 << 20 };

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

/* Outlives its feed, since the memory is in use until the cutting stops. */
struct cut {
    struct feed *feed;
    uint32_t picture, n_tiles, n_taken;
    uint64_t reserved;
    struct digest name; /* of its first span */
    LIST_ENTRY(cut) entry;
    LIST_HEAD(, picture) waiting;
};

void supply_init(struct supply *s, const struct dispatch_config *config, const struct pool *pool,
                 struct batcher *batcher) {
    *s = (struct supply){.config = config, .pool = pool, .batcher = batcher};
    TAILQ_INIT(&s->wanted);
    TAILQ_INIT(&s->finished);
    TAILQ_INIT(&s->unasked);
    TAILQ_INIT(&s->sending);
    embeddings_init(&s->embeddings, config->embedding_cache_bytes);
}

void supply_free(struct supply *s) {
    embeddings_free(&s->embeddings);
}

uint64_t supply_embedding_bytes(const struct supply *s) {
    return s->reserved_bytes + s->embeddings.passing_bytes;
}

static struct slot *slot_of(struct reader *reader) {
    return (struct slot *)((char *)reader - offsetof(struct slot, reader));
}

static struct feed *feed_of(const struct slot *slot) {
    return (struct feed *)slot->tile.source;
}

static bool is_maker(const struct slot *slot) {
    return slot->reader.embedding && slot->reader.embedding->maker == &slot->reader;
}

/* Encoders choose the type of their rows, so this allows for the wider. */
static uint64_t rows_room(const struct supply *s, uint32_t rows) {
    return (uint64_t)rows * s->pool->row_width * sizeof(float);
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
    if (slot->state == SLOT_GIVEN)
        return &slot->given;
    const struct embedding *e = slot->reader.embedding;
    for (uint32_t i = 0; e && i < e->n_runs; i++)
        if (slot->rows_sent < e->runs[i].first_row + e->runs[i].count)
            return &e->runs[i];
    return NULL;
}

/* Lists the slot where it now belongs, keeping its place if it can. */
static void file_slot(struct supply *s, struct slot *slot) {
    struct slot_list *list = NULL;
    if (slot->wanted && next_run(slot))
        list = &s->sending;
    else if (slot->state == SLOT_READING && slot->reader.embedding->whole)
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
    for (uint32_t i = 0; i < feed->prompt->n_spans && !list; i++) {
        const struct slot *slot = &feed->slots[i];
        if (slot->wanted && slot->state == SLOT_EMPTY &&
            !feed->pictures[feed->prompt->spans[i].picture].cut) {
            list = &s->wanted;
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
            rows += rows_room(s, prompt->spans[i].rows);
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

/* A suspect's tiles wait for a trial, so anyone else is a better maker. */
static bool outranks(const struct slot *a, const struct slot *b) {
    const struct tile_source *x = a->tile.source, *y = b->tile.source;
    if (is_suspect(&x->suspicion) != is_suspect(&y->suspicion))
        return is_suspect(&y->suspicion);
    return x->priority < y->priority;
}

static void make_maker(struct supply *s, struct slot *heir) {
    struct embedding *e = heir->reader.embedding;
    batcher_hand_over(s->batcher, &slot_of(e->maker)->tile, &heir->tile);
    e->maker = &heir->reader;
}

/* A tile that was at an encoder's death stays with the request that must answer for it. */
static void challenge_maker(struct supply *s, struct slot *slot) {
    struct reader *maker = slot->reader.embedding->maker;
    if (maker && !slot_of(maker)->tile.doubtful && outranks(slot, slot_of(maker)))
        make_maker(s, slot);
}

/* The best of the other slots that read the same embedding, or NULL. */
static struct slot *find_heir(const struct slot *slot) {
    struct slot *best = NULL;
    struct reader *reader;
    LIST_FOREACH(reader, &slot->reader.embedding->readers, entry)
        if (reader != &slot->reader && (!best || !outranks(best, slot_of(reader))))
            best = slot_of(reader);
    return best;
}

/* Returns false for NULL, which is a miss. */
static bool read_from(struct supply *s, struct slot *slot, struct embedding *e) {
    if (!e)
        return false;
    embeddings_hold(&s->embeddings, e, &slot->reader);
    slot->state = SLOT_READING;
    s->config->metrics->embedding_queries += s->embeddings.capacity > 0;
    s->config->metrics->embedding_hits += s->embeddings.capacity > 0;
    feed_of(slot)->source.job->report->cached_tiles += s->embeddings.capacity > 0;
    challenge_maker(s, slot);
    file_slot(s, slot);
    return true;
}

/* With no cache, where the span's content is kept: no other request has it there while this one
 * lasts. */
static struct digest name_span(const struct supply *s, const struct feed *feed, uint32_t span) {
    const struct digest *content = &feed->source.job->contents[span];
    struct digest place = {0};
    memcpy(place.bytes, &(uintptr_t){(uintptr_t)content}, sizeof(uintptr_t));
    return s->embeddings.capacity ? *content : place;
}

/* Tries to serve a wanted span without decoding its picture. */
static bool recall(struct supply *s, struct feed *feed, uint32_t span) {
    struct slot *slot = &feed->slots[span];
    struct digest name = name_span(s, feed, span);
    return slot->wanted && slot->state == SLOT_EMPTY &&
           read_from(s, slot, embeddings_recall(&s->embeddings, &name));
}

static void want_span(struct supply *s, struct feed *feed, uint32_t span, uint64_t now) {
    struct slot *slot = &feed->slots[span];
    if (slot->delivered) /* the worker has lost it, and so those after it */
        for (uint32_t i = span; i < feed->prompt->n_spans; i++)
            feed->slots[i].delivered = false;
    slot->wanted = true;
    if (!recall(s, feed, span) && slot->state == SLOT_EMPTY)
        feed->pictures[feed->prompt->spans[span].picture].due_at = now;
    file_slot(s, slot);
}

static void lend_rows(struct slot *slot, const struct given_rows *given, uint32_t span) {
    slot->state = SLOT_GIVEN;
    slot->given = (struct row_run){0, slot->tile.rows, given->type, given->row_bytes,
                                   given->data + given->first_rows[span] * given->row_bytes};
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
    for (uint32_t i = 0; i < prompt->n_spans; i++) {
        const struct prompt_span *span = &prompt->spans[i];
        feed->slots[i].tile =
            (struct tile){.source = &feed->source, .patches = span->patches, .rows = span->rows};
        if (job->given)
            lend_rows(&feed->slots[i], job->given, i);
        if (job->encode_only)
            want_span(s, feed, i, now);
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

static void empty(struct supply *s, struct slot *slot) {
    struct slot *heir = is_maker(slot) ? find_heir(slot) : NULL;
    if (heir)
        make_maker(s, heir);
    else if (is_maker(slot))
        batcher_remove(s->batcher, &slot->tile);
    drop_pixels(s, slot);
    if (slot->state == SLOT_READING)
        embeddings_release(&s->embeddings, &slot->reader);
    if (slot->state == SLOT_CUTTING)
        s->reserved_bytes -= rows_room(s, slot->tile.rows);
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
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++) /* so that none of them inherits a tile */
        if (!is_maker(&feed->slots[i]))
            empty(s, &feed->slots[i]);
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        empty(s, &feed->slots[i]);
    for (uint32_t p = 0; p < feed->prompt->n_pictures; p++) {
        struct picture *picture = &feed->pictures[p];
        if (picture->cut)
            LIST_REMOVE(picture, entry);
        if (picture->cut && picture->cut->feed == feed)
            picture->cut->feed = NULL;
    }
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
    struct feed *feed = feed_of(slot);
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
        slot->delivered = true;
        if (!feed->source.job->encode_only)
            s->config->metrics->tiles_sent++;
        else if (++feed->n_delivered == feed->prompt->n_spans)
            move_to(feed, &s->finished);
    }
    return bytes;
}

bool supply_send(struct supply *s) {
    for (size_t sent = 0; sent < SENT_BYTES_A_TURN && !TAILQ_EMPTY(&s->sending);)
        sent += send_piece(s, TAILQ_FIRST(&s->sending));
    supply_start(s);
    return !TAILQ_EMPTY(&s->sending);
}

const struct job_spec *supply_finished(const struct supply *s) {
    return TAILQ_EMPTY(&s->finished) ? NULL : TAILQ_FIRST(&s->finished)->source.job;
}

void supply_want(struct supply *s, struct feed *feed, const Pb__WantRows *want, uint64_t now) {
    for (size_t i = 0; i < want->n_spans; i++)
        if (want->spans[i] < feed->prompt->n_spans)
            want_span(s, feed, want->spans[i], now);
    review(s, feed);
}

void supply_set_priority(struct supply *s, struct feed *feed, int32_t priority) {
    batcher_set_priority(s->batcher, &feed->source, priority);
    move_to(feed, feed->list);
    for (struct slot *slot = feed->slots; slot < feed->slots + feed->prompt->n_spans; slot++) {
        struct slot *challenger = is_maker(slot) ? find_heir(slot) : slot;
        if (challenger && challenger->state == SLOT_READING)
            challenge_maker(s, challenger);
    }
}

bool supply_is_queued(const struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++) {
        const struct embedding *e = feed->slots[i].reader.embedding;
        if (e && e->maker && !slot_of(e->maker)->tile.batch)
            return true;
    }
    return feed->list != NULL;
}

uint64_t supply_encoded_at(const struct feed *feed) {
    return feed->encoded_at;
}

bool supply_owes_rows(const struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        if (feed->slots[i].wanted)
            return true;
    return false;
}

/* A cut makes the picture's missing tiles from the first that is wanted, since a worker reads in
 * order and will want the rest next. */
static uint32_t end_of_cut(const struct feed *feed) {
    const struct prompt *prompt = feed->prompt;
    const struct prompt_picture *picture =
        &prompt->pictures[prompt->spans[feed->next_span].picture];
    return picture->first_span + picture->n_spans;
}

static bool is_missing(const struct slot *slot) {
    return slot->state == SLOT_EMPTY && !slot->delivered;
}

static bool rows_fit(const struct supply *s, const struct feed *feed) {
    uint64_t bytes = supply_embedding_bytes(s);
    for (uint32_t i = feed->next_span; i < end_of_cut(feed); i++)
        if (is_missing(&feed->slots[i]))
            bytes += rows_room(s, feed->slots[i].tile.rows);
    return bytes <= s->config->embedding_memory;
}

/* Another request may have cut the same file while this one waited its turn. */
static bool recall_instead(struct supply *s, struct feed *feed) {
    bool found = false;
    for (uint32_t i = feed->next_span; i < end_of_cut(feed); i++)
        found |= recall(s, feed, i);
    if (found)
        review(s, feed);
    return found;
}

static struct digest name_next_picture(const struct supply *s, const struct feed *feed) {
    const struct prompt *prompt = feed->prompt;
    return name_span(s, feed, prompt->pictures[prompt->spans[feed->next_span].picture].first_span);
}

static void wait_for(struct cut *cut, struct feed *feed) {
    struct picture *picture = &feed->pictures[feed->prompt->spans[feed->next_span].picture];
    picture->feed = feed;
    picture->cut = cut;
    LIST_INSERT_HEAD(&cut->waiting, picture, entry);
}

/* If the same picture is being cut, its tiles can soon be recalled. */
static bool follow_instead(struct supply *s, struct feed *feed) {
    struct digest name = name_next_picture(s, feed);
    struct cut *cut;
    LIST_FOREACH(cut, &s->cuts, entry) {
        if (cut->feed && memcmp(&cut->name, &name, sizeof name) == 0) {
            wait_for(cut, feed);
            review(s, feed);
            return true;
        }
    }
    return false;
}

static bool start_cut(struct supply *s, struct feed *feed) {
    uint32_t p = feed->prompt->spans[feed->next_span].picture;
    const struct prompt_picture *plan = &feed->prompt->pictures[p];
    if (s->pixel_bytes + plan->cut_bytes > s->config->pixel_memory)
        return false;
    while (!rows_fit(s, feed)) {
        if (TAILQ_EMPTY(&s->unasked))
            return false;
        empty(s, TAILQ_LAST(&s->unasked, slot_list));
    }
    for (uint32_t i = feed->next_span; i < end_of_cut(feed); i++) {
        if (is_missing(&feed->slots[i])) {
            feed->slots[i].state = SLOT_CUTTING;
            s->reserved_bytes += rows_room(s, feed->slots[i].tile.rows);
        }
    }
    struct cut *cut = xmalloc(sizeof *cut);
    *cut = (struct cut){.feed = feed,
                        .picture = p,
                        .n_tiles = plan->n_spans,
                        .reserved = plan->cut_bytes,
                        .name = name_next_picture(s, feed)};
    LIST_INSERT_HEAD(&s->cuts, cut, entry);
    wait_for(cut, feed);
    s->pixel_bytes += cut->reserved;
    s->n_cuts++;
    move_to(feed, NULL); /* its next picture waits behind other requests' */
    review(s, feed);
    feed->source.job->actions->cut(feed->source.job->owner, p, cut);
    return true;
}

/* Nothing passes a picture that waits for memory, or a large one might wait for ever. */
void supply_start(struct supply *s) {
    struct feed *feed;
    while (s->n_cuts < s->config->max_cuts && (feed = TAILQ_FIRST(&s->wanted)) &&
           (recall_instead(s, feed) || follow_instead(s, feed) || start_cut(s, feed)))
        continue;
}

static void make_tile(struct supply *s, struct slot *slot, struct cut_tile *tile, uint64_t now) {
    embeddings_add(&s->embeddings, &tile->key, slot->tile.rows, rows_room(s, slot->tile.rows),
                   &slot->reader);
    slot->reader.embedding->maker = &slot->reader;
    slot->state = SLOT_READING;
    s->config->metrics->embedding_queries += s->embeddings.capacity > 0;
    s->config->metrics->tiles_remade += slot->made;
    slot->made = true;
    slot->tile.image = tile->image;
    tile->image.pixels = NULL;
    s->pixel_bytes += image_bytes(slot->tile.image.size);
    batcher_add(s->batcher, &slot->tile, now);
}

static void queue_tile(struct supply *s, struct feed *feed, uint32_t span, struct cut_tile *tile,
                       uint64_t now) {
    struct slot *slot = &feed->slots[span];
    struct digest name = name_span(s, feed, span);
    if (!s->embeddings.capacity)
        tile->key = name;
    embeddings_remember(&s->embeddings, &name, &tile->key);
    if (slot->state != SLOT_CUTTING)
        return;
    s->reserved_bytes -= rows_room(s, slot->tile.rows);
    if (!read_from(s, slot, embeddings_find(&s->embeddings, &tile->key)))
        make_tile(s, slot, tile, now);
}

void supply_cut_part(struct supply *s, struct cut *cut, struct cut_tile *tiles, uint32_t n_whole,
                     uint64_t now) {
    for (; cut->n_taken < n_whole; cut->n_taken++) {
        struct cut_tile *tile = &tiles[cut->n_taken];
        uint64_t bytes = MIN(cut->reserved, image_bytes(tile->image.size));
        cut->reserved -= bytes;
        s->pixel_bytes -= bytes;
        if (cut->feed)
            queue_tile(s, cut->feed,
                       cut->feed->prompt->pictures[cut->picture].first_span + cut->n_taken, tile,
                       now);
        free(tile->image.pixels);
        tile->image.pixels = NULL;
    }
}

/* Those that followed the cut take its tiles now, before its own job can have done with them. */
static void end_wait(struct supply *s, struct picture *picture) {
    struct feed *feed = picture->feed;
    const struct prompt_picture *plan = &feed->prompt->pictures[picture - feed->pictures];
    LIST_REMOVE(picture, entry);
    picture->cut = NULL;
    for (uint32_t i = plan->first_span; i < plan->first_span + plan->n_spans; i++)
        recall(s, feed, i);
    review(s, feed);
}

const struct job_spec *supply_cut_done(struct supply *s, struct cut *cut, struct cut_tile *tiles,
                                       uint64_t now) {
    struct feed *feed = cut->feed;
    if (tiles)
        supply_cut_part(s, cut, tiles, cut->n_tiles, now);
    s->pixel_bytes -= cut->reserved;
    s->n_cuts--;
    s->config->metrics->pictures_decoded += tiles != NULL;
    if (feed && tiles) {
        struct job_report *report = feed->source.job->report;
        uint64_t took = now - feed->pictures[cut->picture].due_at;
        report->preprocess_ns = MAX(report->preprocess_ns, took);
        metrics_observe(s->config->metrics, STAGE_PREPROCESS, took);
    }
    for (struct picture *picture; (picture = LIST_FIRST(&cut->waiting));)
        end_wait(s, picture);
    LIST_REMOVE(cut, entry);
    free(cut);
    return feed ? feed->source.job : NULL;
}

void supply_encoded(struct supply *s, struct tile *tile, Pb__EncodedTile *piece, uint64_t now) {
    struct slot *maker = (struct slot *)tile;
    struct embedding *e = maker->reader.embedding;
    size_t row_bytes = rows_row_bytes(piece->type, s->pool->row_width);
    embeddings_put(&s->embeddings, e,
                   (struct row_run){piece->first_row, piece->rows.len / row_bytes, piece->type,
                                    row_bytes, piece->rows.data});
    piece->rows = (ProtobufCBinaryData){0};
    if (e->whole) {
        drop_pixels(s, maker);
        e->maker = NULL;
    }
    struct reader *reader;
    LIST_FOREACH(reader, &e->readers, entry) {
        feed_of(slot_of(reader))->encoded_at = now;
        file_slot(s, slot_of(reader));
    }
}
