/* One thread decodes. Then several fill and hash the tiles' bands side by side, and each tile goes
 * to the dispatcher as soon as it and those before it are whole. */
#include "router/api/cutting.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* Tiles of fewer bytes in all are made sooner than other threads could be woken. */
enum { WORTH_SHARING_BYTES = 512 << 10 };

struct band {
    struct task task;
    struct cutting *cutting;
    uint32_t tile, index;
    bool failed;
    bool done; /* the loop's */
};

struct cutting {
    struct task task;
    struct api *api;
    const struct request *request;
    const struct prompt_picture *plan;
    uint32_t picture;
    struct cut *cut;
    void (*done)(void *context);
    void *context;

    struct error error;
    struct cutter *cutter;
    struct image *images;
    struct cut_tile *tiles;
    struct band *bands;
    struct digest *band_names;
    uint32_t n_bands, n_started, n_done; /* the first so many */
    atomic_uint n_unfilled;
};

static bool names_tiles(const struct cutting *t) {
    return t->request->service->options->embedding_cache_bytes > 0;
}

static void fill_band(struct task *task) {
    struct band *b = (struct band *)task;
    struct cutting *t = b->cutting;
    b->failed = !cutter_fill(t->cutter, b->tile, b->index);
    if (!b->failed && names_tiles(t)) {
        struct image part = tiling_band(&t->images[b->tile], b->index);
        EVP_MD_CTX *hash = digest_begin();
        digest_add(hash, part.pixels, image_bytes(part.size));
        t->band_names[b - t->bands] = digest_end(hash);
    }
    if (--t->n_unfilled == 0) /* here, since freeing a large picture would hold the loop up */
        cutter_close(t->cutter);
}

static void end(struct cutting *t) {
    bool ok = t->error.code == ST_OK;
    dispatch_cut_done(t->api->dispatch, t->cut, ok ? t->tiles : NULL, &t->error, clock_ns());
    for (uint32_t i = 0; i < t->plan->n_spans; i++) {
        free(t->images[i].pixels);
        if (!ok)
            free(t->tiles[i].image.pixels);
    }
    t->done(t->context);
    free(t->images);
    free(t->tiles);
    free(t->bands);
    free(t->band_names);
    free(t);
}

/* Passes over the bands that are done, and returns how many tiles are then whole. */
static uint32_t gather(struct cutting *t) {
    for (; t->n_done < t->n_bands && t->bands[t->n_done].done; t->n_done++) {
        const struct band *b = &t->bands[t->n_done];
        struct image *image = &t->images[b->tile];
        if (b->failed)
            cutter_no_memory(&t->error);
        if (b->index + 1 < tiling_count_bands(image->size))
            continue;
        const struct digest *names = t->band_names + t->n_done - b->index;
        t->tiles[b->tile].image = *image;
        image->pixels = NULL;
        if (names_tiles(t))
            t->tiles[b->tile].key = request_name_tile(t->request, image->size, names);
    }
    return t->n_done < t->n_bands ? t->bands[t->n_done].tile : t->plan->n_spans;
}

static void advance(struct cutting *t) {
    uint32_t n_whole = gather(t);
    if (n_whole == t->plan->n_spans) {
        end(t);
        return;
    }
    while (t->n_started < MIN(t->n_bands, t->n_done + CUTTER_BANDS_AT_ONCE))
        task_pool_add(t->api->cutters, &t->bands[t->n_started++].task);
    if (n_whole > 0 && t->error.code == ST_OK)
        dispatch_cut_part(t->api->dispatch, t->cut, t->tiles, n_whole, clock_ns());
}

static void on_band_filled(struct task *task) {
    struct band *b = (struct band *)task;
    b->done = true;
    advance(b->cutting);
}

/* Returns the tiles' bytes. */
static uint64_t list_bands(struct cutting *t) {
    uint64_t bytes = 0;
    size_t capacity = 0;
    for (uint32_t tile = 0; tile < t->plan->n_spans; tile++) {
        uint32_t count = tiling_count_bands(t->images[tile].size);
        t->bands = xgrow(t->bands, &capacity, t->n_bands + count, sizeof *t->bands);
        for (uint32_t i = 0; i < count; i++)
            t->bands[t->n_bands++] =
                (struct band){.task = {.run = fill_band, .finish = on_band_filled},
                              .cutting = t,
                              .tile = tile,
                              .index = i};
        bytes += image_bytes(t->images[tile].size);
    }
    t->band_names = xcalloc(t->n_bands, sizeof *t->band_names);
    t->n_unfilled = t->n_bands;
    return bytes;
}

static void decode(struct task *task) {
    struct cutting *t = (struct cutting *)task;
    const struct request *r = t->request;
    t->cutter = cutter_open(&t->plan->tiling, r->images[t->picture], t->images, &t->error);
    if (!t->cutter && r->explain_picture)
        r->explain_picture(r, t->picture, &t->error);
    else if (!t->cutter)
        error_prefix(&t->error, "image %u", t->picture + 1);
    else if (list_bands(t) < WORTH_SHARING_BYTES)
        for (uint32_t i = 0; i < t->n_bands; i++) {
            fill_band(&t->bands[i].task);
            t->bands[i].done = true;
        }
}

static void on_decoded(struct task *task) {
    advance((struct cutting *)task);
}

void cutting_start(struct api *api, const struct request *r, const struct prompt *prompt,
                   uint32_t picture, struct cut *cut, void (*done)(void *context), void *context) {
    const struct prompt_picture *plan = &prompt->pictures[picture];
    struct cutting *t = xmalloc(sizeof *t);
    *t = (struct cutting){.task = {.run = decode, .finish = on_decoded},
                          .api = api,
                          .request = r,
                          .plan = plan,
                          .picture = picture,
                          .cut = cut,
                          .done = done,
                          .context = context,
                          .images = xcalloc(plan->n_spans, sizeof *t->images),
                          .tiles = xcalloc(plan->n_spans, sizeof *t->tiles)};
    task_pool_add(api->cutters, &t->task);
}
