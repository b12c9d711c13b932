#include "router/image/tiling.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/image/rows.h"

enum { BAND_PIXELS = 1 << 16, FEWEST_BAND_ROWS = 128 };

struct cutter {
    struct tiling tiling;
    const struct image *tiles;
    struct image original, scaled; /* those that a resampler reads */
    struct resampler *grid, *thumbnail;
};

static uint32_t band_rows(struct image_size tile) {
    return MAX(ROUND_UP(BAND_PIXELS / tile.width, ROWS_BLOCK), FEWEST_BAND_ROWS);
}

uint32_t tiling_count_bands(struct image_size tile) {
    return CEIL_DIV(tile.height, band_rows(tile));
}

struct image tiling_band(const struct image *tile, uint32_t band) {
    uint32_t rows = band_rows(tile->size), top = band * rows, width = tile->size.width;
    return (struct image){{width, MIN(rows, tile->size.height - top)},
                          tile->pixels + image_bytes((struct image_size){width, top})};
}

static bool same_size(struct image_size a, struct image_size b) {
    return a.width == b.width && a.height == b.height;
}

/* Makes c->scaled, the source of the grid, that size. */
static bool scale(struct cutter *c, struct image_size size) {
    struct image from = c->scaled.pixels ? c->scaled : c->original;
    if (same_size(from.size, size))
        return true;
    struct image to = {size, malloc(image_bytes(size))};
    bool ok = to.pixels && resample(&from, &to, c->tiling.filter);
    free(c->scaled.pixels);
    c->scaled = to;
    return ok;
}

static bool prepare(struct cutter *c, struct image *tiles) {
    const struct tiling *t = &c->tiling;
    bool of_canvas = t->thumbnail == THUMBNAIL_OF_CANVAS;
    if (!scale(c, t->first) || (of_canvas && !scale(c, tiling_canvas(t))))
        return false;
    const struct image *source = c->scaled.pixels ? &c->scaled : &c->original;
    c->grid = resampler_new(source, tiling_canvas(t), t->filter);
    if (t->thumbnail != THUMBNAIL_NONE)
        c->thumbnail =
            resampler_new(of_canvas ? source : &c->original, tiling_tile_size(t, 0), t->filter);
    bool ok = c->grid && (c->thumbnail || t->thumbnail == THUMBNAIL_NONE);
    for (uint32_t i = 0; ok && i < tiling_count(t); i++) {
        tiles[i].size = tiling_tile_size(t, i);
        tiles[i].pixels = malloc(image_bytes(tiles[i].size));
        ok = tiles[i].pixels != NULL;
    }
    return ok;
}

enum status cutter_no_memory(struct error *err) {
    return error_set(err, ST_NO_MEMORY, "no memory to cut the picture into tiles");
}

struct cutter *cutter_open(const struct tiling *t, struct image_file file, struct image *tiles,
                           struct error *err) {
    memset(tiles, 0, tiling_count(t) * sizeof *tiles);
    struct image original;
    if (image_decode(file, &original, err) != ST_OK)
        return NULL;
    struct cutter *c = xmalloc(sizeof *c);
    *c = (struct cutter){.tiling = *t, .tiles = tiles, .original = original};
    if (prepare(c, tiles))
        return c;
    cutter_close(c);
    cutter_no_memory(err);
    return NULL;
}

bool cutter_fill(const struct cutter *c, uint32_t tile, uint32_t band) {
    const struct tiling *t = &c->tiling;
    struct image part = tiling_band(&c->tiles[tile], band);
    uint32_t top = band * band_rows(c->tiles[tile].size);
    uint32_t cell = tile - (t->thumbnail == THUMBNAIL_FIRST);
    if (cell >= t->columns * t->rows)
        return resampler_fill(c->thumbnail, 0, top, &part);
    return resampler_fill(c->grid, cell % t->columns * t->tile.width,
                          cell / t->columns * t->tile.height + top, &part);
}

void cutter_close(struct cutter *c) {
    if (!c)
        return;
    resampler_free(c->grid);
    resampler_free(c->thumbnail);
    free(c->original.pixels);
    free(c->scaled.pixels);
    free(c);
}

enum status tiling_cut(const struct tiling *t, struct image_file file, struct image *tiles,
                       struct error *err) {
    struct cutter *c = cutter_open(t, file, tiles, err);
    enum status status = c ? ST_OK : err->code;
    for (uint32_t i = 0; i < tiling_count(t); i++)
        for (uint32_t band = 0; status == ST_OK && band < tiling_count_bands(tiles[i].size); band++)
            status = cutter_fill(c, i, band) ? ST_OK : cutter_no_memory(err);
    cutter_close(c);
    for (uint32_t i = 0; status != ST_OK && i < tiling_count(t); i++)
        free(tiles[i].pixels);
    return status;
}

/* Of `to`, and of what fills it in tiles of that size. */
static uint64_t result_bytes(struct image_size from, struct image_size to, struct image_size tile) {
    uint64_t bands = image_bytes(to) / image_bytes(tile) * tiling_count_bands(tile);
    return image_bytes(to) +
           resample_scratch_bytes(from, to, MIN(bands, CUTTER_BANDS_AT_ONCE), tile.width);
}

uint64_t tiling_cut_bytes(const struct tiling *t, const struct image_header *header) {
    struct image_size source = t->first, canvas = tiling_canvas(t), whole = header->size;
    uint64_t bytes = header->decode_bytes;
    if (!same_size(whole, source))
        bytes += result_bytes(whole, source, source);
    if (t->thumbnail == THUMBNAIL_OF_CANVAS) {
        bytes += result_bytes(source, canvas, canvas);
        whole = source = canvas;
    }
    if (t->thumbnail != THUMBNAIL_NONE)
        bytes += result_bytes(whole, tiling_tile_size(t, 0), tiling_tile_size(t, 0));
    return bytes + result_bytes(source, canvas, t->tile);
}
