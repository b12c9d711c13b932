#include "router/image/tiling.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"

/* Leaves to->pixels for the caller to free, after a failure too. */
static bool resize(const struct image *from, struct image_size size, enum resample_filter filter,
                   struct image *to) {
    *to = (struct image){size, malloc(image_bytes(size))};
    return to->pixels && resample(from, to, filter);
}

static bool resize_in_place(struct image *image, struct image_size size,
                            enum resample_filter filter) {
    if (image->size.width == size.width && image->size.height == size.height)
        return true;
    struct image old = *image;
    bool ok = resize(&old, size, filter, image);
    free(old.pixels);
    return ok;
}

static bool crop(const struct image *canvas, uint32_t column, uint32_t row, struct image_size size,
                 struct image *tile) {
    *tile = (struct image){size, malloc(image_bytes(size))};
    if (!tile->pixels)
        return false;
    size_t stride = (size_t)canvas->size.width * 3, len = (size_t)size.width * 3;
    const uint8_t *corner = canvas->pixels + stride * size.height * row + len * column;
    for (size_t y = 0; y < size.height; y++)
        memcpy(tile->pixels + y * len, corner + y * stride, len);
    return true;
}

static bool cut(const struct tiling *t, struct image *image, struct image *tiles) {
    uint32_t grid = t->columns * t->rows;
    if (t->thumbnail == THUMBNAIL_FIRST && !resize(image, t->leading, t->filter, tiles++))
        return false;
    if (t->thumbnail == THUMBNAIL_OF_ORIGINAL && !resize(image, t->tile, t->filter, &tiles[grid]))
        return false;
    if (!resize_in_place(image, t->first, t->filter) ||
        !resize_in_place(image, tiling_canvas(t), t->filter))
        return false;
    if (t->thumbnail == THUMBNAIL_OF_CANVAS && !resize(image, t->tile, t->filter, &tiles[grid]))
        return false;
    if (grid == 1) {
        tiles[0] = *image;
        image->pixels = NULL;
        return true;
    }
    for (uint32_t i = 0; i < grid; i++)
        if (!crop(image, i % t->columns, i / t->columns, t->tile, &tiles[i]))
            return false;
    return true;
}

enum status tiling_cut(const struct tiling *t, struct image_file file, struct image *tiles,
                       struct error *err) {
    uint32_t count = tiling_count(t);
    memset(tiles, 0, count * sizeof *tiles);
    struct image image;
    TRY(image_decode(file, &image, err));
    bool ok = cut(t, &image, tiles);
    free(image.pixels);
    if (ok)
        return ST_OK;
    for (uint32_t i = 0; i < count; i++) {
        free(tiles[i].pixels);
        tiles[i].pixels = NULL;
    }
    return error_set(err, ST_NO_MEMORY, "no memory to cut the picture into tiles");
}

uint64_t tiling_cut_bytes(const struct tiling *t, const struct image_header *header) {
    struct image_size original = header->size, canvas = tiling_canvas(t);
    bool two_steps = t->first.width != original.width || t->first.height != original.height;
    uint64_t bytes =
        header->decode_bytes + resample_scratch_bytes(t->first, canvas) + image_bytes(canvas);
    if (two_steps)
        bytes += resample_scratch_bytes(original, t->first) + image_bytes(t->first);
    if (t->thumbnail != THUMBNAIL_NONE) {
        struct image_size from = t->thumbnail == THUMBNAIL_OF_CANVAS ? canvas : original;
        struct image_size to = tiling_tile_size(t, 0);
        bytes += resample_scratch_bytes(from, to) + image_bytes(to);
    }
    /* A grid of one tile is the canvas itself. */
    return t->columns * t->rows > 1 ? bytes + image_bytes(canvas) : bytes;
}
