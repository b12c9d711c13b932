#include "router/dispatch/cuts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/feed.h"

/* Outlives its feed, since the memory is in use until the cutting stops. */
struct cut {
    struct feed *feed;
    uint32_t picture, n_tiles, n_taken;
    uint64_t reserved;
    struct digest name; /* of its first span */
    LIST_ENTRY(cut) entry;
    LIST_HEAD(, picture) waiting;
};

enum status cuts_check_budgets(const struct supply *s, const struct prompt *prompt,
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
        found |= feed_recall(s, feed, i);
    if (found)
        feed_review(s, feed);
    return found;
}

static struct digest name_next_picture(const struct supply *s, const struct feed *feed) {
    const struct prompt *prompt = feed->prompt;
    return feed_name_span(s, feed,
                          prompt->pictures[prompt->spans[feed->next_span].picture].first_span);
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
            feed_review(s, feed);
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
        slot_empty(s, TAILQ_LAST(&s->unasked, slot_list));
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
    feed_move_to(feed, NULL); /* its next picture waits behind other requests' */
    feed_review(s, feed);
    feed->source.job->actions->cut(feed->source.job->owner, p, cut);
    return true;
}

/* Nothing passes a picture that waits for memory, or a large one might wait for ever. */
void cuts_start(struct supply *s) {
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
    struct digest name = feed_name_span(s, feed, span);
    if (!s->embeddings.capacity)
        tile->key = name;
    embeddings_remember(&s->embeddings, &name, &tile->key);
    if (slot->state != SLOT_CUTTING)
        return;
    s->reserved_bytes -= rows_room(s, slot->tile.rows);
    if (!slot_read_from(s, slot, embeddings_find(&s->embeddings, &tile->key)))
        make_tile(s, slot, tile, now);
}

void cuts_take_part(struct supply *s, struct cut *cut, struct cut_tile *tiles, uint32_t n_whole,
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
        feed_recall(s, feed, i);
    feed_review(s, feed);
}

const struct job_spec *cuts_end(struct supply *s, struct cut *cut, struct cut_tile *tiles,
                                uint64_t now) {
    struct feed *feed = cut->feed;
    if (tiles)
        cuts_take_part(s, cut, tiles, cut->n_tiles, now);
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

void cuts_leave(struct feed *feed) {
    for (uint32_t p = 0; p < feed->prompt->n_pictures; p++) {
        struct picture *picture = &feed->pictures[p];
        if (picture->cut)
            LIST_REMOVE(picture, entry);
        if (picture->cut && picture->cut->feed == feed)
            picture->cut->feed = NULL;
    }
}
