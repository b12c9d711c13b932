#include "encoder/runner.h"

#include <assert.h>
#include <stdlib.h>

#include "encoder/pass.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

/* Larger batches keep the device busy for longer than their launches take. */
enum { MAX_GRAPH_TILES = 32 };

/* The host's side of a pass. */
struct staging {
    struct pass_inputs inputs;
    void *rows;
};

struct encoder_runner {
    struct device *dev;
    struct tower tower;
    struct encoder_info info;
    struct pass batch, large;
    struct staging batch_staging[BATCHES_IN_FLIGHT], large_staging;
    struct graph *graphs[MAX_GRAPH_TILES + 1]; /* by number of tiles, where all have one shape */

    const void *results[BATCHES_IN_FLIGHT];
    uint64_t launched, collected;
};

_Static_assert((int)BATCHES_IN_FLIGHT <= (int)DEVICE_FENCES, "each batch in flight needs a fence");

static struct staging staging_new(const struct pass *p) {
    struct staging s = {.inputs = pass_inputs_new(p, true)};
    s.rows = device_alloc_host(p->tower->dev, tensor_bytes(p->rows));
    return s;
}

static enum status reserve(struct encoder_runner *r, const struct checkpoint *ckpt, bool dummy,
                           const struct encoder_options *options, struct error *err) {
    const struct tower *t = &r->tower;
    TRY(tower_load(&r->tower, ckpt, r->dev, dummy, err));
    uint32_t unit = t->tile_size ? t->tile_patches : tower_fold(t) * tower_fold(t);
    uint32_t batch = MAX((uint32_t)options->max_batch_patches / unit, 1) * unit;
    uint32_t large = options->max_tile_patches && !t->tile_size
                         ? (uint32_t)options->max_tile_patches
                         : t->tile_patches;
    if (options->max_tile_patches && options->max_tile_patches < batch)
        return error_set(err, ST_INVALID,
                         "--max-tile-patches is below the %u patches of a batch; lower "
                         "--max-batch-patches too, or limit pictures with --mm-processor-kwargs",
                         batch);
    pass_init(&r->batch, t, batch);
    for (int i = 0; i < BATCHES_IN_FLIGHT; i++)
        r->batch_staging[i] = staging_new(&r->batch);
    if (large > batch) {
        pass_init(&r->large, t, large);
        r->large_staging = staging_new(&r->large);
    }
    r->info = (struct encoder_info){r->dev->name, r->batch.rows.cols, r->dev->act,
                                    batch,        MAX(batch, large),  t->n_layers};
    return device_status(r->dev, err);
}

enum status encoder_runner_gpu_bytes(const struct checkpoint *ckpt,
                                     const struct encoder_options *options, uint64_t *bytes,
                                     struct error *err) {
    *bytes = 0;
    if (!checkpoint_has_tower(ckpt))
        return ST_OK;
    struct encoder_runner *r = xcalloc(1, sizeof *r);
    r->dev = device_open_counter();
    enum status status = reserve(r, ckpt, true, options, err);
    *bytes = r->dev->allocated + GPU_PROCESS_BYTES;
    encoder_runner_close(r);
    return status;
}

static void run_batch(const struct encoder_runner *r) {
    for (uint32_t layer = 0; layer < r->tower.n_layers; layer++)
        pass_run_stage(&r->batch, layer);
}

/* Runs black tiles in batches of several sizes, which loads every kernel; a recording could not. */
static enum status warm_up(struct encoder_runner *r, bool graphs, struct error *err) {
    struct device *d = r->dev;
    const struct tower *t = &r->tower;
    uint32_t fold = tower_fold(t), most = t->tile_size ? r->info.max_patches / t->tile_patches : 0;
    uint32_t side = t->tile_size ? t->tile_size : fold * t->patchify.size;
    /* Where shapes are free, a tile is a column of up to 1,024 patches. */
    uint32_t squares = t->tile_size ? 1 : MIN(1024, r->info.max_patches) / (fold * fold);
    most = most ? most : r->info.max_patches / (squares * fold * fold);
    struct tile tiles[MAX_GRAPH_TILES];
    uint8_t *black = xcalloc((size_t)3 * squares * side, side);
    for (uint32_t n = 1; n <= MIN(most, (uint32_t)MAX_GRAPH_TILES); n++) {
        tiles[n - 1] = (struct tile){side, squares * side, black};
        pass_load(&r->batch, &r->batch_staging[0].inputs, tiles, n);
        run_batch(r);
        if (graphs && t->tile_size) {
            d->op->record_begin(d);
            run_batch(r);
            r->graphs[n] = d->op->record_end(d);
        }
        device_finish(d, err);
    }
    free(black);
    return device_status(d, err);
}

struct encoder_runner *encoder_runner_open(const struct checkpoint *ckpt,
                                           const struct device_options *device,
                                           const struct encoder_options *options,
                                           struct error *err) {
    struct encoder_runner *r = xcalloc(1, sizeof *r);
    struct device *d = r->dev = device_open(device, NULL, err);
    if (!d || reserve(r, ckpt, device->load_format == LOAD_DUMMY, options, err) != ST_OK ||
        (d->is_gpu && warm_up(r, !device->enforce_eager, err) != ST_OK)) {
        encoder_runner_close(r);
        return NULL;
    }
    log_info(
        "memory on %s: %.0f MiB of weights and scratch; up to %u patches a batch and %u a tile",
        d->name, mebibytes(d->allocated), r->info.max_patches,
        r->tower.tile_size ? r->tower.tile_patches : r->info.max_tile_patches);
    return r;
}

void encoder_runner_close(struct encoder_runner *r) {
    if (r)
        device_close(r->dev);
    free(r);
}

const struct encoder_info *encoder_runner_info(const struct encoder_runner *r) {
    return &r->info;
}

enum status encoder_runner_measure(const struct encoder_runner *r, uint32_t width, uint32_t height,
                                   struct tile_cost *cost, struct error *err) {
    const struct tower *t = &r->tower;
    uint32_t fold = tower_fold(t), unit = fold * t->patchify.size;
    if (t->tile_size && (width != t->tile_size || height != t->tile_size))
        return error_set(err, ST_INVALID, "a tile is %ux%u, but this tower takes %ux%u", width,
                         height, t->tile_size, t->tile_size);
    if (!t->tile_size && (!width || !height || width % unit || height % unit))
        return error_set(err, ST_INVALID, "a tile is %ux%u, but this tower takes multiples of %u",
                         width, height, unit);
    uint64_t rows = (uint64_t)(width / unit) * (height / unit);
    if (rows > r->info.max_tile_patches / (fold * fold))
        return error_set(err, ST_TOO_LARGE,
                         "a tile of %ux%u is past --max-tile-patches, which is %u", width, height,
                         r->info.max_tile_patches);
    *cost = (struct tile_cost){(uint32_t)rows * fold * fold, (uint32_t)rows};
    return ST_OK;
}

/* Ends a launch, bringing the pass's rows to `rows` unless that is NULL. */
static void end_launch(struct encoder_runner *r, const struct pass *p, void *rows) {
    assert(r->launched - r->collected < BATCHES_IN_FLIGHT);
    uint32_t index = r->launched++ % BATCHES_IN_FLIGHT;
    if (rows)
        r->dev->op->download(r->dev, rows, p->rows.data, tensor_bytes(pass_rows(p)));
    r->results[index] = rows;
    r->dev->op->fence_set(r->dev, index);
}

void encoder_runner_launch(struct encoder_runner *r, const struct tile *tiles, uint32_t n) {
    const struct staging *staging = &r->batch_staging[r->launched % BATCHES_IN_FLIGHT];
    pass_load(&r->batch, &staging->inputs, tiles, n);
    if (n <= MAX_GRAPH_TILES && r->graphs[n])
        r->dev->op->replay(r->dev, r->graphs[n]);
    else
        run_batch(r);
    end_launch(r, &r->batch, staging->rows);
}

void encoder_runner_launch_stage(struct encoder_runner *r, const struct tile *tile,
                                 uint32_t layer) {
    if (layer == 0)
        pass_load(&r->large, &r->large_staging.inputs, tile, 1);
    pass_run_stage(&r->large, layer);
    end_launch(r, &r->large, layer + 1 == r->info.n_stages ? r->large_staging.rows : NULL);
}

bool encoder_runner_ready(struct encoder_runner *r) {
    return r->dev->op->fence_passed(r->dev, r->collected % BATCHES_IN_FLIGHT);
}

enum status encoder_runner_collect(struct encoder_runner *r, const void **rows, struct error *err) {
    assert(r->collected < r->launched);
    uint32_t index = r->collected++ % BATCHES_IN_FLIGHT;
    r->dev->op->fence_wait(r->dev, index);
    *rows = r->results[index];
    return device_status(r->dev, err);
}

uint32_t encoder_runner_progress(const struct encoder_runner *r) {
    return r->dev->op->progress(r->dev);
}
