#include "encoder/runner.h"

#include <assert.h>
#include <stdlib.h>

#include "encoder/towers/tower.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* Larger batches keep the device busy for longer than their launches take. */
enum { MAX_GRAPH_TILES = 32 };

struct encoder_runner {
    struct device *dev;
    struct tower *tower;
    struct encoder_info info;
    uint8_t *pixels;
    struct graph *graphs[MAX_GRAPH_TILES + 1]; /* by number of tiles */

    struct {
        uint8_t *pixels;
        void *rows;
    } flights[BATCHES_IN_FLIGHT];
    uint64_t launched, collected;
};

_Static_assert((int)BATCHES_IN_FLIGHT <= (int)DEVICE_FENCES, "each batch in flight needs a fence");

static size_t tile_bytes(const struct tower *t) {
    return (size_t)t->tile_size * t->tile_size * 3;
}

static enum status reserve(struct encoder_runner *r, const struct checkpoint *ckpt, bool dummy,
                           uint32_t max_patches, struct error *err) {
    struct device *d = r->dev;
    const struct tower *t = r->tower = tower_load(ckpt, d, dummy, max_patches, err);
    if (!t)
        return err->code;
    r->info =
        (struct encoder_info){d->name, t->rows.cols, t->rows.type, t->max_tiles * t->tile_patches};
    r->pixels = device_alloc(d, t->max_tiles * tile_bytes(t));
    for (int i = 0; i < BATCHES_IN_FLIGHT; i++) {
        r->flights[i].pixels = device_alloc_host(d, t->max_tiles * tile_bytes(t));
        r->flights[i].rows = device_alloc_host(d, tensor_bytes(t->rows));
    }
    return device_status(d, err);
}

enum status encoder_runner_gpu_bytes(const struct checkpoint *ckpt, uint32_t max_patches,
                                     uint64_t *bytes, struct error *err) {
    *bytes = 0;
    if (!tower_exists(ckpt))
        return ST_OK;
    struct encoder_runner *r = xcalloc(1, sizeof *r);
    r->dev = device_open_counter();
    enum status status = reserve(r, ckpt, true, max_patches, err);
    *bytes = r->dev->allocated + GPU_PROCESS_BYTES;
    encoder_runner_close(r);
    return status;
}

static enum status record_graphs(struct encoder_runner *r, struct error *err) {
    struct device *d = r->dev;
    for (uint32_t n = 1; n <= MIN(r->tower->max_tiles, (uint32_t)MAX_GRAPH_TILES); n++) {
        r->tower->run(r->tower, r->pixels, n); /* loads the kernels, which a recording cannot */
        d->op->record_begin(d);
        r->tower->run(r->tower, r->pixels, n);
        r->graphs[n] = d->op->record_end(d);
    }
    return device_finish(d, err);
}

struct encoder_runner *encoder_runner_open(const struct checkpoint *ckpt,
                                           const struct device_options *device,
                                           uint32_t max_patches, struct error *err) {
    struct encoder_runner *r = xcalloc(1, sizeof *r);
    struct device *d = r->dev = device_open(device, err);
    if (!d || reserve(r, ckpt, device->load_format == LOAD_DUMMY, max_patches, err) != ST_OK ||
        (d->is_gpu && !device->enforce_eager && record_graphs(r, err) != ST_OK)) {
        encoder_runner_close(r);
        return NULL;
    }
    log_info("memory on %s: %.0f MiB of weights and scratch; up to %u tiles of %ux%u a batch",
             d->name, mebibytes(d->allocated), r->tower->max_tiles, r->tower->tile_size,
             r->tower->tile_size);
    return r;
}

void encoder_runner_close(struct encoder_runner *r) {
    if (!r)
        return;
    free(r->tower);
    device_close(r->dev);
    free(r);
}

const struct encoder_info *encoder_runner_info(const struct encoder_runner *r) {
    return &r->info;
}

enum status encoder_runner_measure(const struct encoder_runner *r, uint32_t width, uint32_t height,
                                   struct tile_cost *cost, struct error *err) {
    const struct tower *t = r->tower;
    if (width != t->tile_size || height != t->tile_size)
        return error_set(err, ST_INVALID, "a tile is %ux%u, but this tower takes %ux%u", width,
                         height, t->tile_size, t->tile_size);
    *cost = (struct tile_cost){t->tile_patches, t->tile_rows};
    return ST_OK;
}

void encoder_runner_launch(struct encoder_runner *r, const struct tile *tiles, uint32_t n) {
    struct device *d = r->dev;
    const struct tower *t = r->tower;
    assert(r->launched - r->collected < BATCHES_IN_FLIGHT && n >= 1 && n <= t->max_tiles);
    uint32_t index = r->launched++ % BATCHES_IN_FLIGHT;
    size_t bytes = tile_bytes(t);
    for (size_t i = 0; i < n; i++) {
        void *staged = memcpy(r->flights[index].pixels + i * bytes, tiles[i].pixels, bytes);
        d->op->upload(d, r->pixels + i * bytes, staged, bytes);
    }
    if (n <= MAX_GRAPH_TILES && r->graphs[n])
        d->op->replay(d, r->graphs[n]);
    else
        t->run(t, r->pixels, n);
    d->op->download(d, r->flights[index].rows, t->rows.data,
                    tensor_bytes(tensor_rows(t->rows, 0, n * t->tile_rows)));
    d->op->fence_set(d, index);
}

bool encoder_runner_ready(struct encoder_runner *r) {
    return r->dev->op->fence_passed(r->dev, r->collected % BATCHES_IN_FLIGHT);
}

enum status encoder_runner_collect(struct encoder_runner *r, const void **rows, struct error *err) {
    assert(r->collected < r->launched);
    uint32_t index = r->collected++ % BATCHES_IN_FLIGHT;
    r->dev->op->fence_wait(r->dev, index);
    *rows = r->flights[index].rows;
    return device_status(r->dev, err);
}
