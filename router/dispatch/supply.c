#include "router/dispatch/supply.h"

#include <stdlib.h>

#include "lib/base/mem.h"
#include "router/dispatch/cuts.h"
#include "router/dispatch/feed.h"

enum { SENT_BYTES_A_TURN = 4 << 20 };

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

static void want_span(struct supply *s, struct feed *feed, uint32_t span, uint64_t now) {
    struct slot *slot = &feed->slots[span];
    if (slot->delivered) /* the worker has lost it, and so those after it */
        for (uint32_t i = span; i < feed->prompt->n_spans; i++)
            feed->slots[i].delivered = false;
    slot->wanted = true;
    if (!feed_recall(s, feed, span) && slot->state == SLOT_EMPTY)
        feed->pictures[feed->prompt->spans[span].picture].due_at = now;
    slot_file(s, slot);
}

static void lend_rows(struct slot *slot, const struct given_rows *given, uint32_t span) {
    slot->state = SLOT_GIVEN;
    slot->given = (struct row_run){0, slot->tile.rows, given->type, given->row_bytes,
                                   given->data + given->first_rows[span] * given->row_bytes};
}

struct feed *supply_open(struct supply *s, struct row_sink *sink, uint64_t now, struct error *err) {
    const struct job_spec *job = sink->job;
    const struct prompt *prompt = job->prompt;
    if (cuts_check_budgets(s, prompt, err) != ST_OK)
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
    feed_review(s, feed);
    return feed;
}

static void unwant(struct supply *s, struct slot *slot) {
    slot->wanted = false;
    slot->rows_sent = 0;
    slot_file(s, slot);
}

void supply_close(struct supply *s, struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++) /* so that none of them inherits a tile */
        if (!is_maker(&feed->slots[i]))
            slot_empty(s, &feed->slots[i]);
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        slot_empty(s, &feed->slots[i]);
    cuts_leave(feed);
    feed_move_to(feed, NULL);
    free(feed->pictures);
    free(feed);
}

void supply_forget(struct supply *s, struct feed *feed) {
    for (uint32_t i = 0; i < feed->prompt->n_spans; i++)
        unwant(s, &feed->slots[i]);
    feed_review(s, feed);
}

/* For a slot among the sending. Returns the bytes sent. */
static size_t send_piece(struct supply *s, struct slot *slot) {
    struct feed *feed = feed_of(slot);
    const struct row_run *run = slot_next_run(slot);
    uint32_t count =
        rows_send_piece(feed->sink, (uint32_t)(slot - feed->slots), run, slot->rows_sent);
    size_t bytes = count * run->row_bytes;
    slot->rows_sent += count;
    if (slot->rows_sent < slot->tile.rows) {
        slot_file(s, slot);
    } else if (slot->state == SLOT_GIVEN) {
        unwant(s, slot);
    } else {
        slot_empty(s, slot);
        slot->delivered = true;
        if (!feed->source.job->encode_only)
            s->config->metrics->tiles_sent++;
        else if (++feed->n_delivered == feed->prompt->n_spans)
            feed_move_to(feed, &s->finished);
    }
    return bytes;
}

bool supply_send(struct supply *s) {
    for (size_t sent = 0; sent < SENT_BYTES_A_TURN && !TAILQ_EMPTY(&s->sending);)
        sent += send_piece(s, TAILQ_FIRST(&s->sending));
    cuts_start(s);
    return !TAILQ_EMPTY(&s->sending);
}

const struct job_spec *supply_finished(const struct supply *s) {
    return TAILQ_EMPTY(&s->finished) ? NULL : TAILQ_FIRST(&s->finished)->source.job;
}

void supply_want(struct supply *s, struct feed *feed, const Pb__WantRows *want, uint64_t now) {
    for (size_t i = 0; i < want->n_spans; i++)
        if (want->spans[i] < feed->prompt->n_spans)
            want_span(s, feed, want->spans[i], now);
    feed_review(s, feed);
}

void supply_set_priority(struct supply *s, struct feed *feed, int32_t priority) {
    batcher_set_priority(s->batcher, &feed->source, priority);
    feed_move_to(feed, feed->list);
    feed_review_makers(s, feed);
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

void supply_encoded(struct supply *s, struct tile *tile, Pb__EncodedTile *piece, uint64_t now) {
    struct slot *maker = (struct slot *)tile;
    struct embedding *e = maker->reader.embedding;
    size_t row_bytes = rows_row_bytes(piece->type, s->pool->row_width);
    embeddings_put(&s->embeddings, e,
                   (struct row_run){piece->first_row, piece->rows.len / row_bytes, piece->type,
                                    row_bytes, piece->rows.data});
    piece->rows = (ProtobufCBinaryData){0};
    if (e->whole) {
        slot_drop_pixels(s, maker);
        e->maker = NULL;
    }
    struct reader *reader;
    LIST_FOREACH(reader, &e->readers, entry) {
        feed_of(slot_of(reader))->encoded_at = now;
        slot_file(s, slot_of(reader));
    }
}
