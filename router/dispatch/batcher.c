#include "router/dispatch/batcher.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/rows.h"

enum {
    MAX_BATCH_TILES = 1024,
    MAX_BATCH_BYTES = LINK_MAX_BULK_BYTES / 4,
    SHORT_BATCH_PATCHES = 2048, /* with fewer, a GPU loses more time than the links could save */
};

struct batch {
    TAILQ_ENTRY(batch) entry;
    uint64_t id, sent_at;
    struct member *encoder;
    uint32_t n_tiles, n_done, n_sources;
    uint32_t n_wanted; /* neither done nor removed */
    uint64_t patches, most_patches, bytes;
    int32_t priority; /* of its first tile */
    bool large;
    uint32_t rows_done; /* of the tile that is coming */
    uint32_t rows[MAX_BATCH_TILES];
    struct tile *tiles[MAX_BATCH_TILES]; /* NULL once removed */
};

void batcher_init(struct batcher *b, const struct dispatch_config *config, struct pool *pool) {
    *b = (struct batcher){
        .config = config,
        .pool = pool,
        .isolation = {.config = config, .pool = pool, .role = PB__ROLE__ROLE_ENCODER}};
    TAILQ_INIT(&b->waiting);
    TAILQ_INIT(&b->suspects);
    TAILQ_INIT(&b->failed);
    TAILQ_INIT(&b->batches);
}

static void close_batch(struct batcher *b, struct batch *batch) {
    if (batch == b->trial)
        b->trial = NULL;
    batch->encoder->batches--;
    batch->encoder->patches -= batch->patches;
    batch->encoder->has_large &= !batch->large;
    batch->encoder->running -= batch->n_tiles - batch->n_done;
    TAILQ_REMOVE(&b->batches, batch, entry);
    free(batch);
}

void batcher_free(struct batcher *b) {
    for (struct batch *batch = TAILQ_FIRST(&b->batches), *next; batch; batch = next) {
        next = TAILQ_NEXT(batch, entry);
        close_batch(b, batch);
    }
}

static struct source_list *list_of(struct batcher *b, const struct tile_source *source) {
    if (source->failure.code != ST_OK)
        return &b->failed;
    return is_suspect(&source->suspicion) ? &b->suspects : &b->waiting;
}

/* Lists the source where it now belongs: before or behind the others of its priority. */
static void file(struct batcher *b, struct tile_source *source, bool first) {
    if (source->list)
        TAILQ_REMOVE(source->list, source, entry);
    source->list = source->n_queued ? list_of(b, source) : NULL;
    if (!source->list)
        return;
    struct tile_source *ahead = TAILQ_LAST(source->list, source_list);
    while (ahead &&
           (first ? ahead->priority >= source->priority : ahead->priority > source->priority))
        ahead = TAILQ_PREV(ahead, source_list, entry);
    if (ahead)
        TAILQ_INSERT_AFTER(source->list, ahead, source, entry);
    else
        TAILQ_INSERT_HEAD(source->list, source, entry);
}

static void enqueue(struct batcher *b, struct tile *tile, bool first, uint64_t now) {
    struct tile_source *source = tile->source;
    if (source->n_queued++ == 0)
        TAILQ_INIT(&source->queue);
    if (first)
        TAILQ_INSERT_HEAD(&source->queue, tile, entry);
    else
        TAILQ_INSERT_TAIL(&source->queue, tile, entry);
    if (first || !source->list)
        file(b, source, first);
    tile->batch = NULL;
    tile->queued_at = now;
    b->n_queued++;
    b->queued_patches += tile->patches;
}

static void dequeue(struct batcher *b, struct tile *tile) {
    struct tile_source *source = tile->source;
    TAILQ_REMOVE(&source->queue, tile, entry);
    if (--source->n_queued == 0)
        file(b, source, false);
    b->n_queued--;
    b->queued_patches -= tile->patches;
}

void batcher_set_priority(struct batcher *b, struct tile_source *source, int32_t priority) {
    source->priority = priority;
    file(b, source, true);
}

void batcher_add(struct batcher *b, struct tile *tile, uint64_t now) {
    enqueue(b, tile, false, now);
}

void batcher_remove(struct batcher *b, struct tile *tile) {
    struct batch *batch = tile->batch;
    if (!batch) {
        dequeue(b, tile);
        return;
    }
    batch->tiles[tile->place] = NULL;
    if (--batch->n_wanted)
        return;
    Pb__CancelBatch body = PB__CANCEL_BATCH__INIT;
    body.batch = batch->id;
    b->config->actions.send(batch->encoder->link,
                            LINK_MESSAGE_OF(CANCEL_BATCH, cancel_batch, &body));
}

void batcher_hand_over(struct batcher *b, struct tile *from, struct tile *to) {
    to->image = from->image;
    from->image.pixels = NULL;
    to->batch = from->batch;
    to->place = from->place;
    if (to->batch) {
        to->batch->tiles[to->place] = to;
        to->batch->n_sources++; /* so the heir is not taken to have been alone in it */
    } else {
        dequeue(b, from);
        enqueue(b, to, false, from->queued_at);
    }
}

static bool is_large(const struct tile *tile, const struct member *encoder) {
    return tile->patches > encoder->hello->max_batch_patches;
}

/* The first source from this one on whose next tile is small, or else may be large. */
static struct tile_source *skip_large(struct tile_source *source, const struct member *encoder,
                                      bool may_be_large) {
    while (source && !may_be_large && is_large(TAILQ_FIRST(&source->queue), encoder))
        source = TAILQ_NEXT(source, entry);
    return source;
}

static struct tile_source *first_for(const struct batcher *b, const struct member *encoder) {
    return skip_large(TAILQ_FIRST(&b->waiting), encoder, !encoder->has_large);
}

static bool fits(const struct batch *batch, const struct tile *tile) {
    return batch->n_tiles == 0 || (batch->n_tiles < MAX_BATCH_TILES &&
                                   batch->patches + tile->patches <= batch->most_patches &&
                                   batch->bytes + image_bytes(tile->image.size) <= MAX_BATCH_BYTES);
}

/* Returns false once the batch is full. */
static bool take_tiles(struct batcher *b, struct batch *batch, struct tile_source *source) {
    while (source->n_queued) {
        struct tile *tile = TAILQ_FIRST(&source->queue);
        if (!fits(batch, tile))
            return false;
        dequeue(b, tile);
        if (batch->n_tiles == 0)
            batch->priority = source->priority;
        tile->batch = batch;
        tile->place = batch->n_tiles;
        batch->large = is_large(tile, batch->encoder);
        batch->rows[batch->n_tiles] = tile->rows;
        batch->tiles[batch->n_tiles++] = tile;
        batch->n_wanted++;
        batch->patches += tile->patches;
        batch->bytes += image_bytes(tile->image.size);
        source->patches_this_turn += tile->patches;

        uint64_t waited = batch->sent_at - tile->queued_at;
        metrics_observe(b->config->metrics, STAGE_TILE_QUEUE, waited);
        source->job->report->tile_queue_ns = MAX(source->job->report->tile_queue_ns, waited);
    }
    return true;
}

static void fill(struct batcher *b, struct batch *batch) {
    for (struct tile_source *source = first_for(b, batch->encoder), *next; source;
         source = skip_large(next, batch->encoder, false)) {
        next = TAILQ_NEXT(source, entry);
        bool alone = source->apart || !b->config->cross_request_batching;
        if (alone && batch->n_tiles)
            return;
        if (!take_tiles(b, batch, source)) {
            if (source->patches_this_turn >= batch->patches) {
                source->patches_this_turn = 0;
                file(b, source, false);
            }
            return;
        }
        if (alone || batch->large)
            return;
    }
}

static void send_batch(struct batcher *b, struct batch *batch) {
    Pb__Tile *tiles = xcalloc(batch->n_tiles, sizeof *tiles);
    Pb__Tile *pointers[MAX_BATCH_TILES];
    char *trace_ids[MAX_BATCH_TILES];
    for (uint32_t i = 0; i < batch->n_tiles; i++) {
        const struct tile *tile = batch->tiles[i];
        pointers[i] = &tiles[i];
        pb__tile__init(&tiles[i]);
        tiles[i].width = tile->image.size.width;
        tiles[i].height = tile->image.size.height;
        tiles[i].pixels = (ProtobufCBinaryData){image_bytes(tile->image.size), tile->image.pixels};
        if (i == 0 || tile->source != batch->tiles[i - 1]->source)
            trace_ids[batch->n_sources++] = tile->source->job->settings->trace_id;
    }
    Pb__EncodeBatch body = PB__ENCODE_BATCH__INIT;
    body.batch = batch->id;
    body.priority = batch->priority;
    body.tiles = pointers;
    body.n_tiles = batch->n_tiles;
    body.trace_ids = trace_ids;
    body.n_trace_ids = batch->n_sources;
    b->config->actions.send(batch->encoder->link,
                            LINK_MESSAGE_OF(ENCODE_BATCH, encode_batch, &body));
    free(tiles);
}

/* In proportion to the time until it would have encoded so many more patches. */
static double time_to_encode(const struct batcher *b, const struct member *encoder,
                             uint64_t patches) {
    return (double)(pool_work(encoder) + patches) * pool_slowness(b->pool, encoder);
}

/* Of those that could take something now, the one that would finish it soonest; or NULL. */
static struct member *pick_encoder(const struct batcher *b) {
    struct member *best = NULL, *member;
    double soonest = 0;
    TAILQ_FOREACH(member, &b->pool->members, entry) {
        bool has_slot = pool_is_open(member, PB__ROLE__ROLE_ENCODER) &&
                        member->batches < member->hello->batch_slots;
        const struct tile_source *source = has_slot ? first_for(b, member) : NULL;
        if (!source)
            continue;
        double time = time_to_encode(b, member, TAILQ_FIRST(&source->queue)->patches);
        if (!best || time < soonest) {
            best = member;
            soonest = time;
        }
    }
    return best;
}

/* The most patches for the encoder's next batch. While one request alone waits, each takes half of
 * what is left: its pixels and rows then travel while the encoder works, not before and after. */
static uint64_t batch_limit(const struct batcher *b, const struct member *encoder) {
    bool alone = TAILQ_FIRST(&b->waiting) == TAILQ_LAST(&b->waiting, source_list);
    uint64_t most = encoder->hello->max_batch_patches;
    return alone ? MIN(most, MAX(b->queued_patches / 2, (uint64_t)SHORT_BATCH_PATCHES)) : most;
}

/* Whether a faster encoder, though busy, would finish the whole queue before this one finished a
 * batch. The faster one may have frozen, so no tile waits longer than the batch would take. */
static bool is_too_slow(const struct batcher *b, const struct member *encoder, uint64_t now) {
    const struct tile *tile = TAILQ_FIRST(&first_for(b, encoder)->queue);
    uint64_t patches = MAX(tile->patches, MIN(b->queued_patches, batch_limit(b, encoder)));
    double slowness = pool_slowness(b->pool, encoder);
    if (slowness == 1 || (double)(now - tile->queued_at) >= (double)patches * pool_pace(encoder))
        return false;
    const struct member *other;
    TAILQ_FOREACH(other, &b->pool->members, entry)
        if (other->batches && pool_is_open(other, PB__ROLE__ROLE_ENCODER) &&
            time_to_encode(b, other, b->queued_patches) < (double)patches * slowness)
            return true;
    return false;
}

/* With the tiles of one suspect, or else with whatever is next. */
static struct batch *start_batch(struct batcher *b, struct member *encoder,
                                 struct tile_source *suspect, uint64_t now) {
    struct batch *batch = xmalloc(sizeof *batch);
    *batch = (struct batch){.id = ++b->last_batch, .sent_at = now, .encoder = encoder};
    batch->most_patches = suspect ? encoder->hello->max_batch_patches : batch_limit(b, encoder);
    if (suspect)
        take_tiles(b, batch, suspect);
    else
        fill(b, batch);
    TAILQ_INSERT_TAIL(&b->batches, batch, entry);
    encoder->batches++;
    encoder->patches += batch->patches;
    encoder->has_large |= batch->large;
    encoder->running += batch->n_tiles;
    send_batch(b, batch);
    return batch;
}

void batcher_start(struct batcher *b, uint64_t now) {
    if (!b->trial) {
        struct tile_source *suspect = TAILQ_FIRST(&b->suspects);
        isolation_update(&b->isolation, suspect != NULL, NO_NEEDS, now);
        if (suspect && isolation_is_ready(&b->isolation))
            b->trial = start_batch(b, b->isolation.held, suspect, now);
    }
    struct member *encoder;
    while (!TAILQ_EMPTY(&b->waiting) && (encoder = pick_encoder(b)) &&
           !is_too_slow(b, encoder, now))
        start_batch(b, encoder, NULL, now);
}

const struct job_spec *batcher_failure(const struct batcher *b, struct error *why) {
    const struct tile_source *source = TAILQ_FIRST(&b->failed);
    if (!source)
        return NULL;
    *why = source->failure;
    return source->job;
}

static struct batch *find_batch(struct batcher *b, const struct member *encoder, uint64_t id) {
    struct batch *batch;
    TAILQ_FOREACH(batch, &b->batches, entry)
        if (batch->id == id && batch->encoder == encoder)
            break;
    return batch;
}

/* `fault` is NULL unless the batch itself was found wrong. */
static void take_back(struct batcher *b, struct batch *batch, const struct error *fault,
                      uint64_t now) {
    for (uint32_t i = batch->n_tiles; i-- > batch->n_done;) {
        struct tile *tile = batch->tiles[i];
        if (!tile)
            continue;
        tile->source->apart |= fault != NULL;
        if (fault && batch->n_sources == 1)
            tile->source->failure = *fault;
        enqueue(b, tile, true, now);
    }
    close_batch(b, batch);
}

static void blame(struct batcher *b, struct tile *tile) {
    struct tile_source *source = tile->source;
    source->n_doubtful += !tile->doubtful;
    tile->doubtful = true;
    if (source->blamed_for != tile->batch->encoder->serial)
        isolation_blame(&b->isolation, &source->suspicion,
                        tile->batch == b->trial && tile->batch->n_sources == 1, &source->failure);
    source->blamed_for = tile->batch->encoder->serial;
}

/* A request is cleared once every tile that was at a death has been encoded. */
static void acquit(struct batcher *b, struct tile *tile) {
    struct tile_source *source = tile->source;
    tile->doubtful = false;
    source->suspicion.deaths_alone = 0;
    if (--source->n_doubtful == 0) {
        source->suspicion = (struct suspicion){0};
        file(b, source, true);
    }
}

static void finish_tile(struct batcher *b, struct batch *batch, uint64_t now) {
    struct metrics *metrics = b->config->metrics;
    struct tile *tile = batch->tiles[batch->n_done++];
    uint64_t took = now - batch->sent_at;
    if (tile) {
        struct job_report *report = tile->source->job->report;
        report->encode_ns = MAX(report->encode_ns, took);
        batch->n_wanted--;
        if (tile->doubtful)
            acquit(b, tile);
    }
    batch->rows_done = 0;
    batch->encoder->running--;
    metrics->encoder_tiles++;
    if (batch->n_done == batch->n_tiles) {
        metrics->encoder_batches++;
        metrics_observe(metrics, STAGE_ENCODE, took);
        close_batch(b, batch);
    }
}

struct tile *batcher_encoded(struct batcher *b, struct member *encoder,
                             const Pb__EncodedTile *piece, uint64_t now) {
    struct batch *batch = find_batch(b, encoder, piece->batch);
    if (!batch)
        return NULL;
    size_t row_bytes = rows_row_bytes(piece->type, b->pool->row_width);
    size_t count = piece->rows.len / row_bytes,
           left = batch->rows[batch->n_done] - batch->rows_done;
    if (piece->tile != batch->n_done || piece->first_row != batch->rows_done || count == 0 ||
        count > left || piece->rows.len % row_bytes != 0) {
        take_back(b, batch,
                  &(struct error){ST_INTERNAL, "an encoder's rows do not match their tile"}, now);
        return NULL;
    }
    struct tile *tile = batch->tiles[batch->n_done];
    batch->rows_done += count;
    if (count == left)
        finish_tile(b, batch, now);
    return tile;
}

void batcher_refused(struct batcher *b, struct member *encoder, const Pb__EncodeFailed *refusal,
                     uint64_t now) {
    struct batch *batch = find_batch(b, encoder, refusal->batch);
    struct error fault;
    error_set(&fault, ST_INVALID, "the encoder refused a picture: %s", refusal->reason);
    if (batch && batch->n_wanted && refusal->refused)
        pool_rest(encoder, now);
    if (batch)
        take_back(b, batch, refusal->refused ? NULL : &fault, now);
}

void batcher_lost(struct batcher *b, struct member *encoder, bool died, uint64_t now) {
    isolation_forget(&b->isolation, encoder);
    /* The newest first, since each goes to the front. */
    for (struct batch *batch = TAILQ_LAST(&b->batches, batch_list), *older; batch; batch = older) {
        older = TAILQ_PREV(batch, batch_list, entry);
        if (batch->encoder != encoder)
            continue;
        for (uint32_t i = batch->n_done; i < batch->n_tiles; i++) {
            b->config->metrics->tiles_retried += batch->tiles[i] != NULL;
            if (died && batch->tiles[i])
                blame(b, batch->tiles[i]);
        }
        take_back(b, batch, NULL, now);
    }
}
