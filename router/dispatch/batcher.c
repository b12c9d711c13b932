#include "router/dispatch/batcher.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/dispatch/rows.h"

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
    bool large;
    uint32_t rows_done; /* of the tile that is coming */
    uint32_t rows[MAX_BATCH_TILES];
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
        batch->large = is_large(tile, batch->encoder);
        batch->rows[batch->n_tiles] = tile->rows;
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
    for (struct tile_source *source = first_for(b, batch->encoder), *next; source;
         source = skip_large(next, batch->encoder, false)) {
        next = TAILQ_NEXT(source, entry);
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
    body.tiles = pointers;
    body.n_tiles = batch->n_tiles;
    body.trace_ids = trace_ids;
    body.n_trace_ids = batch->n_sources;
    b->config->actions.send(batch->encoder->link,
                            LINK_MESSAGE_OF(ENCODE_BATCH, encode_batch, &body));
    free(tiles);
}

/* The least loaded that could take something now, or NULL. */
static struct member *pick_encoder(const struct batcher *b) {
    struct member *best = NULL, *member;
    TAILQ_FOREACH(member, &b->pool->members, entry)
        if (pool_has_slot(member) && (!best || member->patches < best->patches) &&
            first_for(b, member))
            best = member;
    return best;
}

void batcher_start(struct batcher *b, uint64_t now) {
    struct member *encoder;
    while (!TAILQ_EMPTY(&b->waiting) && (encoder = pick_encoder(b))) {
        struct batch *batch = xmalloc(sizeof *batch);
        *batch = (struct batch){.id = ++b->last_batch, .sent_at = now, .encoder = encoder};
        fill(b, batch);
        TAILQ_INSERT_TAIL(&b->batches, batch, entry);
        encoder->batches++;
        encoder->patches += batch->patches;
        encoder->has_large |= batch->large;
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

/* For a source with a tile in the queue. Returns where the reason goes. */
static struct error *fail(struct batcher *b, struct tile_source *source) {
    TAILQ_REMOVE(list_of(b, source), source, entry);
    source->failed = true;
    TAILQ_INSERT_TAIL(&b->failed, source, entry);
    return &source->failure;
}

/* `fault` is NULL if the encoder was lost. */
static void take_back(struct batcher *b, struct batch *batch, const struct error *fault,
                      uint64_t now) {
    for (uint32_t i = batch->n_tiles; i-- > batch->n_done;) {
        struct tile *tile = batch->tiles[i];
        if (!tile)
            continue;
        enqueue(b, tile, true, now);
        tile->losses += !fault;
        tile->source->suspect |= fault || tile->losses > 1;
        if (fault && batch->n_sources == 1)
            *fail(b, tile->source) = *fault;
        else if (tile->losses == MAX_TILE_LOSSES)
            error_set(fail(b, tile->source), ST_UNAVAILABLE,
                      "%d encoders were lost while they held this request's pictures",
                      MAX_TILE_LOSSES);
    }
    close_batch(b, batch);
}

static void finish_tile(struct batcher *b, struct batch *batch, uint64_t now) {
    struct metrics *metrics = b->config->metrics;
    struct tile *tile = batch->tiles[batch->n_done++];
    uint64_t took = now - batch->sent_at;
    if (tile) {
        struct job_report *report = tile->source->job->report;
        report->encode_ns = MAX(report->encode_ns, took);
        tile->losses = 0;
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
    if (batch)
        take_back(b, batch, &fault, now);
}

void batcher_lost(struct batcher *b, struct member *encoder, uint64_t now) {
    /* The newest first, since each goes to the front. */
    for (struct batch *batch = TAILQ_LAST(&b->batches, batch_list), *older; batch; batch = older) {
        older = TAILQ_PREV(batch, batch_list, entry);
        if (batch->encoder == encoder)
            take_back(b, batch, NULL, now);
    }
}
