#include "encoder/service.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/buf.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* A router keeps to BATCHES_IN_FLIGHT, so this is room for several of them. */
enum { MAX_BATCHES = 8 * BATCHES_IN_FLIGHT };

struct batch {
    struct link *link; /* NULL once it is lost */
    struct link_event *event;
    struct tile *tiles;
    uint32_t *rows; /* of each tile */
    uint32_t n_tiles;
    uint64_t patches;
    int32_t priority;
    bool large; /* one tile, which takes a launch for each of its stages */
    bool in_flight, cancelled;
    uint32_t launches;
};

struct service {
    struct encoder_runner *runner;
    struct member *member;
    struct batch *batches[MAX_BATCHES];       /* by priority, then age */
    struct batch *flights[BATCHES_IN_FLIGHT]; /* oldest first */
    uint32_t n_batches, n_flights;
    bool large_went_last;
    uint64_t busy_since;
    Pb__Load totals;
};

static void report(const struct service *s) {
    Pb__Load load = s->totals;
    for (uint32_t i = 0; i < s->n_batches; i++) {
        *(s->batches[i]->launches ? &load.running : &load.waiting) += s->batches[i]->n_tiles;
        load.backlog += s->batches[i]->patches;
    }
    member_send_load(s->member, &load);
}

static void batch_free(struct batch *batch) {
    link_event_free(batch->event);
    free(batch->tiles);
    free(batch->rows);
    free(batch);
}

static void remove_batch(struct service *s, struct batch *batch) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < s->n_batches; i++)
        if (s->batches[i] != batch)
            s->batches[kept++] = s->batches[i];
    s->n_batches = kept;
    batch_free(batch);
}

static void send_failure(const struct batch *batch, struct error *why) {
    Pb__EncodeFailed failed = PB__ENCODE_FAILED__INIT;
    failed.batch = batch->event->message->encode_batch->batch;
    failed.reason = why->text;
    failed.refused = why->code == ST_BUSY;
    log_write(failed.refused ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING, "batch %" PRIu64 ": %s",
              failed.batch, why->text);
    struct error err;
    link_send(batch->link, LINK_MESSAGE_OF(ENCODE_FAILED, encode_failed, &failed), &err);
}

static void drop_cancelled(struct service *s, struct batch *batch) {
    send_failure(batch, &(struct error){ST_BUSY, "the router cancelled it"});
    remove_batch(s, batch);
}

static void cancel(struct service *s, const struct link *link, uint64_t id) {
    for (uint32_t i = s->n_batches; i-- > 0;) {
        struct batch *batch = s->batches[i];
        if (batch->link != link || batch->event->message->encode_batch->batch != id)
            continue;
        batch->cancelled = true;
        if (!batch->in_flight)
            drop_cancelled(s, batch);
    }
}

static enum status measure(const struct service *s, const Pb__Tile *tile, struct tile_cost *cost,
                           struct error *err) {
    if (tile->pixels.len % 3 != 0 || tile->pixels.len / 3 != (uint64_t)tile->width * tile->height)
        return error_set(err, ST_INVALID, "%zu bytes are not %ux%u RGB pixels", tile->pixels.len,
                         tile->width, tile->height);
    return encoder_runner_measure(s->runner, tile->width, tile->height, cost, err);
}

static enum status read_batch(const struct service *s, struct batch *batch, struct error *err) {
    const Pb__EncodeBatch *message = batch->event->message->encode_batch;
    uint32_t max_patches = encoder_runner_info(s->runner)->max_patches;
    if (message->n_tiles == 0)
        return error_set(err, ST_INVALID, "the batch has no tiles");
    batch->n_tiles = (uint32_t)message->n_tiles;
    batch->tiles = xcalloc(batch->n_tiles, sizeof *batch->tiles);
    batch->rows = xcalloc(batch->n_tiles, sizeof *batch->rows);
    for (uint32_t i = 0; i < batch->n_tiles; i++) {
        const Pb__Tile *tile = message->tiles[i];
        struct tile_cost cost = {0};
        if (measure(s, tile, &cost, err) != ST_OK)
            return error_prefix(err, "tile %u", i);
        batch->tiles[i] = (struct tile){tile->width, tile->height, tile->pixels.data};
        batch->rows[i] = cost.rows;
        batch->patches += cost.patches;
    }
    batch->large = batch->patches > max_patches;
    if (batch->large && batch->n_tiles > 1)
        return error_set(err, ST_TOO_LARGE,
                         "the batch has %" PRIu64 " patches, and --max-batch-patches is %u",
                         batch->patches, max_patches);
    return ST_OK;
}

static void log_batch(const Pb__EncodeBatch *message) {
    struct buf ids = {0};
    for (size_t i = 0; i < message->n_trace_ids; i++)
        buf_printf(&ids, " %s", message->trace_ids[i]);
    log_info("batch %" PRIu64 ": %zu tiles for%s", message->batch, message->n_tiles,
             ids.len ? ids.data : " no named request");
    buf_free(&ids);
}

/* In a full queue, the last batch of a later priority gives up its place. */
static enum status enqueue(struct service *s, struct batch *batch, struct error *err) {
    if (s->n_batches == MAX_BATCHES) {
        error_set(err, ST_BUSY, "the encoder already has %d batches", MAX_BATCHES);
        uint32_t last = MAX_BATCHES - 1;
        while (s->batches[last]->launches)
            last--;
        if (s->batches[last]->priority <= batch->priority)
            return ST_BUSY;
        send_failure(s->batches[last], err);
        remove_batch(s, s->batches[last]);
    }
    uint32_t at = s->n_batches++;
    for (; at > 0 && s->batches[at - 1]->priority > batch->priority; at--)
        s->batches[at] = s->batches[at - 1];
    s->batches[at] = batch;
    return ST_OK;
}

/* Work is taken while draining too: the router sent it before it knew. */
static void take_batch(struct service *s, struct link_event *event) {
    struct batch *batch = xmalloc(sizeof *batch);
    *batch = (struct batch){
        .link = event->link, .event = event, .priority = event->message->encode_batch->priority};
    struct error err;
    log_batch(event->message->encode_batch);
    if (read_batch(s, batch, &err) != ST_OK || enqueue(s, batch, &err) != ST_OK) {
        send_failure(batch, &err);
        batch_free(batch);
    }
}

static void take_event(struct service *s, struct link_event *event) {
    if (event->message && event->message->body_case == PB__MESSAGE__BODY_ENCODE_BATCH) {
        take_batch(s, event);
        report(s);
        return;
    }
    if (event->message && event->message->body_case == PB__MESSAGE__BODY_CANCEL_BATCH)
        cancel(s, event->link, event->message->cancel_batch->batch);
    for (uint32_t i = s->n_batches; event->kind == LINK_CLOSED && i-- > 0;) {
        struct batch *batch = s->batches[i];
        if (batch->link == event->link && batch->in_flight)
            batch->link = NULL;
        else if (batch->link == event->link)
            remove_batch(s, batch);
    }
    link_event_free(event);
    report(s);
}

static void send_rows(const struct service *s, const struct batch *batch, const uint8_t *rows) {
    const struct encoder_info *info = encoder_runner_info(s->runner);
    size_t row_bytes = dtype_size(info->row_type) * info->row_width;
    /* The router passes each piece on while the next is on its way. */
    uint32_t piece_rows = link_piece_rows(row_bytes);
    Pb__EncodedTile piece = PB__ENCODED_TILE__INIT;
    piece.batch = batch->event->message->encode_batch->batch;
    piece.type = info->row_type == DTYPE_F32 ? PB__ROW_TYPE__ROW_F32 : PB__ROW_TYPE__ROW_BF16;
    for (; piece.tile < batch->n_tiles; piece.tile++) {
        uint32_t n_rows = batch->rows[piece.tile];
        for (piece.first_row = 0; piece.first_row < n_rows; piece.first_row += piece_rows) {
            piece.rows.data = (uint8_t *)rows;
            piece.rows.len = MIN(piece_rows, n_rows - piece.first_row) * row_bytes;
            rows += piece.rows.len;
            struct error err;
            link_send(batch->link, LINK_MESSAGE_OF(ENCODED_TILE, encoded_tile, &piece), &err);
        }
    }
}

static enum status finish_oldest(struct service *s, struct error *err) {
    const void *rows;
    TRY(encoder_runner_collect(s->runner, &rows, err));
    member_note_progress(s->member);
    struct batch *batch = s->flights[0];
    for (uint32_t i = 1; i < s->n_flights; i++)
        s->flights[i - 1] = s->flights[i];
    s->n_flights--;
    batch->in_flight = false;
    uint64_t now = clock_ns();
    s->totals.steps += rows != NULL;
    s->totals.done += rows ? batch->patches : 0;
    s->totals.busy_us += (now - s->busy_since) / NS_PER_US;
    s->busy_since = now;
    if (rows && batch->link)
        send_rows(s, batch, rows);
    if (rows || !batch->link)
        remove_batch(s, batch);
    else if (batch->cancelled)
        drop_cancelled(s, batch);
    report(s);
    return ST_OK;
}

/* The first large tile and the other batches take turns, unless their priorities differ. A large
 * tile that has begun stays the first. NULL if nothing can be launched now. */
static struct batch *next_batch(const struct service *s) {
    struct batch *large = NULL, *small = NULL;
    int32_t large_priority = 0; /* of the first that waits for it */
    for (uint32_t i = s->n_batches; s->n_flights < BATCHES_IN_FLIGHT && i-- > 0;) {
        struct batch *batch = s->batches[i];
        if (batch->large) {
            large = large && large->launches ? large : batch;
            large_priority = batch->priority;
        } else if (!batch->in_flight) {
            small = batch;
        }
    }
    if (!large || large->in_flight || !small)
        return large && !large->in_flight ? large : small;
    if (large_priority == small->priority)
        return s->large_went_last ? small : large;
    return large_priority < small->priority ? large : small;
}

static void launch(struct service *s, struct batch *batch) {
    if (!s->n_flights)
        s->busy_since = clock_ns();
    s->flights[s->n_flights++] = batch;
    s->large_went_last = batch->large;
    batch->in_flight = true;
    batch->launches++;
    report(s); /* first, because a CPU stays in the launch for the whole batch */
    if (batch->large)
        encoder_runner_launch_stage(s->runner, batch->tiles, batch->launches - 1);
    else
        encoder_runner_launch(s->runner, batch->tiles, batch->n_tiles);
}

static bool batch_is_done(void *context) {
    struct service *s = context;
    return encoder_runner_ready(s->runner);
}

enum status service_run(struct encoder_runner *runner, struct member *member, struct error *err) {
    struct service s = {.runner = runner, .member = member, .totals = PB__LOAD__INIT};
    enum status status = ST_OK;
    while (status == ST_OK) {
        if (s.n_flights && batch_is_done(&s)) {
            status = finish_oldest(&s, err);
            continue;
        }
        struct batch *next = next_batch(&s);
        bool can_leave = s.n_batches == 0 && member_leaving(member);
        struct link_event *event =
            member_next_unless(member, next || can_leave ? 0 : MAILBOX_FOREVER,
                               s.n_flights ? batch_is_done : NULL, &s);
        if (event)
            take_event(&s, event);
        else if (next)
            launch(&s, next);
        else if (can_leave)
            break;
    }
    while (s.n_batches)
        remove_batch(&s, s.batches[0]);
    return status;
}
