/* tiling.h: how one picture becomes tiles, as plain data, and the cutting itself.
 * Any thread; no I/O. The same file and tiling always give the same tiles, so a caller that keeps
 * both can make any tile again. */
#pragma once

#include "router/image/resample.h"

enum thumbnail {
    THUMBNAIL_NONE,
    THUMBNAIL_OF_ORIGINAL, /* one more tile, after the grid: the whole picture */
    THUMBNAIL_OF_CANVAS,   /* the same, but shrunk from the canvas */
    THUMBNAIL_FIRST,       /* the whole picture before the grid, at a size of its own */
};

/* The picture is resized to `first`, stretched to a canvas of columns x rows tiles, and cut row by
 * row. */
struct tiling {
    enum resample_filter filter;
    struct image_size first; /* the picture's own size where there is no such step */
    struct image_size tile;
    uint32_t columns, rows;
    enum thumbnail thumbnail;
    struct image_size leading; /* the size of THUMBNAIL_FIRST */
};

static inline uint32_t tiling_count(const struct tiling *t) {
    return t->columns * t->rows + (t->thumbnail != THUMBNAIL_NONE);
}

static inline struct image_size tiling_tile_size(const struct tiling *t, uint32_t index) {
    return t->thumbnail == THUMBNAIL_FIRST && index == 0 ? t->leading : t->tile;
}

static inline struct image_size tiling_canvas(const struct tiling *t) {
    return (struct image_size){t->columns * t->tile.width, t->rows * t->tile.height};
}

/* A tile is made in bands of whole rows, which depend on its size alone. */
uint32_t tiling_count_bands(struct image_size tile);
struct image tiling_band(const struct image *tile, uint32_t band);

/* A decoded picture, from which its tiles are filled. */
struct cutter;

enum { CUTTER_BANDS_AT_ONCE = 16 }; /* in the tiles' order: what tiling_cut_bytes allows for */

/* Decodes the file and allocates tiles[0..tiling_count), which it borrows. The caller frees each
 * tile's pixels, after a failure too. NULL on failure, which is as image_decode's. */
struct cutter *cutter_open(const struct tiling *t, struct image_file file, struct image *tiles,
                           struct error *err);
/* Threads may fill different bands at once. False if memory runs out. */
bool cutter_fill(const struct cutter *c, uint32_t tile, uint32_t band);
/* Sets the error for that. */
enum status cutter_no_memory(struct error *err);
void cutter_close(struct cutter *c); /* accepts NULL */

/* All of that on one thread. A failure leaves nothing to free. */
enum status tiling_cut(const struct tiling *t, struct image_file file, struct image *tiles,
                       struct error *err);
/* The most that cutting holds at once, the tiles included. */
uint64_t tiling_cut_bytes(const struct tiling *t, const struct image_header *header);
