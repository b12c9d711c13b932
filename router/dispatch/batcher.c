#include "router/dispatch/batcher.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum {
    MAX_BATCH_TILES = 1024,
    MAX_BATCH_BYTES = LINK_MAX_BULK_BYTES / 4,
    MAX_TILE_LOSSES = 4,
};

struct batch {
    TAILQ_ENTRY(batch) entry;
    uint64_t id, sent_at;
    struct member *encoder;
    uint32_t n_tiles, n_done, n_sources;
    uint64_t patches, bytes;
    struct tile *tiles[MAX_BATCH_TILES]; /* NULL once removed */
};

void batcher_init(struct batcher *b, const struct dispatch_config *config, struct pool *pool) {
    *b = (struct batcher){.config = config, .pool = pool};
    TAILQ_INIT(&b->waiting);
    TAILQ_INIT(&b->failed);
    TAILQ_INIT(&b->batches);
}

static void close_batch(struct batcher *b, struct batch *batch) {
    batch->encoder->batches--;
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
    return source->failed ? &b->failed : &b->waiting;
}

static void enqueue(struct batcher *b, struct tile *tile, bool first, uint64_t now) {
    struct tile_source *source = tile->source;
    if (source->n_queued++ == 0) {
        TAILQ_INIT(&source->queue);
        TAILQ_INSERT_TAIL(list_of(b, source), source, entry);
    }
    if (first) {
        TAILQ_INSERT_HEAD(&source->queue, tile, entry);
        TAILQ_REMOVE(list_of(b, source), source, entry);
        TAILQ_INSERT_HEAD(list_of(b, source), source, entry);
    } else {
        TAILQ_INSERT_TAIL(&source->queue, tile, entry);
    }
    tile->batch = NULL;
    tile->queued_at = now;
    b->n_queued++;
}

static void dequeue(struct batcher *b, struct tile *tile) {
    struct tile_source *source = tile->source;
    TAILQ_REMOVE(&source->queue, tile, entry);
    if (--source->n_queued == 0)
        TAILQ_REMOVE(list_of(b, source), source, entry);
    b->n_queued--;
}

void batcher_add(struct batcher *b, struct tile *tile, uint64_t now) {
    enqueue(b, tile, false, now);
}

void batcher_remove(struct batcher *b, struct tile *tile) {
    if (tile->batch)
        tile->batch->tiles[tile->place] = NULL;
    else
        dequeue(b, tile);
}

/* An empty batch takes any tile: whether one is too large is for the encoder to say. */
static bool fits(const struct batch *batch, const struct tile *tile) {
    return batch->n_tiles == 0 ||
           (batch->n_tiles < MAX_BATCH_TILES &&
            batch->patches + tile->patches <= batch->encoder->hello->max_batch_patches &&
            batch->bytes + image_bytes(tile->image.size) <= MAX_BATCH_BYTES);
}

/* Returns false once the batch is full. */
static bool take_tiles(struct batcher *b, struct batch *batch, struct tile_source *source) {
    while (source->n_queued) {
        struct tile *tile = TAILQ_FIRST(&source->queue);
        if (!fits(batch, tile))
            return false;
        dequeue(b, tile);
        tile->batch = batch;
        tile->place = batch->n_tiles;
        batch->tiles[batch->n_tiles++] = tile;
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
    struct tile_source *source;
    while ((source = TAILQ_FIRST(&b->waiting))) {
        bool alone = source->suspect || !b->config->cross_request_batching;
        if (alone && batch->n_tiles)
            return;
        if (!take_tiles(b, batch, source)) {
            if (source->patches_this_turn >= batch->patches) {
                source->patches_this_turn = 0;
                TAILQ_REMOVE(&b->waiting, source, entry);
                TAILQ_INSERT_TAIL(&b->waiting, source, entry);
            }
            return;
        }
        if (alone)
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
    body.tiles = pointers;
    body.n_tiles = batch->n_tiles;
    body.trace_ids = trace_ids;
    body.n_trace_ids = batch->n_sources;
    b->config->actions.send(batch->encoder->link,
                            LINK_MESSAGE_OF(ENCODE_BATCH, encode_batch, &body));
    free(tiles);
}

void batcher_start(struct batcher *b, uint64_t now) {
    struct member *encoder;
    while (!TAILQ_EMPTY(&b->waiting) && (encoder = pool_pick_encoder(b->pool))) {
        struct batch *batch = xmalloc(sizeof *batch);
        *batch = (struct batch){.id = ++b->last_batch, .sent_at = now, .encoder = encoder};
        fill(b, batch);
        TAILQ_INSERT_TAIL(&b->batches, batch, entry);
        encoder->batches++;
        encoder->running += batch->n_tiles;
        send_batch(b, batch);
    }
}

const struct job_spec *batcher_next(const struct batcher *b) {
    return TAILQ_EMPTY(&b->waiting) ? NULL : TAILQ_FIRST(&b->waiting)->job;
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

struct tile *batcher_encoded(struct batcher *b, struct member *encoder, const Pb__EncodedTile *done,
                             uint64_t now) {
    struct batch *batch = find_batch(b, encoder, done->batch);
    if (!batch || done->tile != batch->n_done)
        return NULL;
    struct metrics *metrics = b->config->metrics;
    struct tile *tile = batch->tiles[batch->n_done++];
    uint64_t took = now - batch->sent_at;
    if (tile) {
        struct job_report *report = tile->source->job->report;
        report->encode_ns = MAX(report->encode_ns, took);
        tile->losses = 0;
    }
    encoder->running--;
    metrics->encoder_tiles++;
    if (batch->n_done == batch->n_tiles) {
        metrics->encoder_batches++;
        metrics_observe(metrics, STAGE_ENCODE, took);
        close_batch(b, batch);
    }
    return tile;
}

/* For a source with a tile in the queue. Returns where the reason goes. */
static struct error *fail(struct batcher *b, struct tile_source *source) {
    TAILQ_REMOVE(list_of(b, source), source, entry);
    source->failed = true;
    TAILQ_INSERT_TAIL(&b->failed, source, entry);
    return &source->failure;
}

/* `refusal` is NULL if the encoder was lost. */
static void take_back(struct batcher *b, struct batch *batch, const char *refusal, uint64_t now) {
    for (uint32_t i = batch->n_tiles; i-- > batch->n_done;) {
        struct tile *tile = batch->tiles[i];
        if (!tile)
            continue;
        enqueue(b, tile, true, now);
        tile->losses += !refusal;
        tile->source->suspect |= refusal || tile->losses > 1;
        if (refusal && batch->n_sources == 1)
            error_set(fail(b, tile->source), ST_INVALID, "the encoder refused a picture: %s",
                      refusal);
        else if (tile->losses == MAX_TILE_LOSSES)
            error_set(fail(b, tile->source), ST_UNAVAILABLE,
                      "%d encoders were lost while they held this request's pictures",
                      MAX_TILE_LOSSES);
    }
    close_batch(b, batch);
}

void batcher_refused(struct batcher *b, struct member *encoder, const Pb__EncodeFailed *refusal,
                     uint64_t now) {
    struct batch *batch = find_batch(b, encoder, refusal->batch);
    if (batch)
        take_back(b, batch, refusal->reason, now);
}

void batcher_lost(struct batcher *b, struct member *encoder, uint64_t now) {
    /* The newest first, since each goes to the front. */
    for (struct batch *batch = TAILQ_LAST(&b->batches, batch_list), *older; batch; batch = older) {
        older = TAILQ_PREV(batch, batch_list, entry);
        if (batch->encoder == encoder)
            take_back(b, batch, NULL, now);
    }
}
