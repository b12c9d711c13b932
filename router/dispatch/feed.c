#include "router/dispatch/feed.h"

#include <stdlib.h>
#include <string.h>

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

const struct row_run *slot_next_run(const struct slot *slot) {
    if (slot->state == SLOT_GIVEN)
        return &slot->given;
    const struct embedding *e = slot->reader.embedding;
    for (uint32_t i = 0; e && i < e->n_runs; i++)
        if (slot->rows_sent < e->runs[i].first_row + e->runs[i].count)
            return &e->runs[i];
    return NULL;
}

void slot_file(struct supply *s, struct slot *slot) {
    struct slot_list *list = NULL;
    if (slot->wanted && slot_next_run(slot))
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

bool slot_read_from(struct supply *s, struct slot *slot, struct embedding *e) {
    if (!e)
        return false;
    embeddings_hold(&s->embeddings, e, &slot->reader);
    slot->state = SLOT_READING;
    s->config->metrics->embedding_queries += s->embeddings.capacity > 0;
    s->config->metrics->embedding_hits += s->embeddings.capacity > 0;
    feed_of(slot)->source.job->report->cached_tiles += s->embeddings.capacity > 0;
    challenge_maker(s, slot);
    slot_file(s, slot);
    return true;
}

void slot_drop_pixels(struct supply *s, struct slot *slot) {
    if (slot->tile.image.pixels)
        s->pixel_bytes -= image_bytes(slot->tile.image.size);
    free(slot->tile.image.pixels);
    slot->tile.image.pixels = NULL;
}

void slot_empty(struct supply *s, struct slot *slot) {
    struct slot *heir = is_maker(slot) ? find_heir(slot) : NULL;
    if (heir)
        make_maker(s, heir);
    else if (is_maker(slot))
        batcher_remove(s->batcher, &slot->tile);
    slot_drop_pixels(s, slot);
    if (slot->state == SLOT_READING)
        embeddings_release(&s->embeddings, &slot->reader);
    if (slot->state == SLOT_CUTTING)
        s->reserved_bytes -= rows_room(s, slot->tile.rows);
    slot->state = SLOT_EMPTY;
    slot->wanted = false;
    slot->rows_sent = 0;
    slot_file(s, slot);
}

void feed_move_to(struct feed *feed, struct feed_list *list) {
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

void feed_review(struct supply *s, struct feed *feed) {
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
        feed_move_to(feed, list);
}

void feed_review_makers(struct supply *s, struct feed *feed) {
    for (struct slot *slot = feed->slots; slot < feed->slots + feed->prompt->n_spans; slot++) {
        struct slot *challenger = is_maker(slot) ? find_heir(slot) : slot;
        if (challenger && challenger->state == SLOT_READING)
            challenge_maker(s, challenger);
    }
}

/* With no cache, where the span's content is kept: no other request has it there while this one
 * lasts. */
struct digest feed_name_span(const struct supply *s, const struct feed *feed, uint32_t span) {
    const struct digest *content = &feed->source.job->contents[span];
    struct digest place = {0};
    memcpy(place.bytes, &(uintptr_t){(uintptr_t)content}, sizeof(uintptr_t));
    return s->embeddings.capacity ? *content : place;
}

bool feed_recall(struct supply *s, struct feed *feed, uint32_t span) {
    struct slot *slot = &feed->slots[span];
    struct digest name = feed_name_span(s, feed, span);
    return slot->wanted && slot->state == SLOT_EMPTY &&
           slot_read_from(s, slot, embeddings_recall(&s->embeddings, &name));
}
