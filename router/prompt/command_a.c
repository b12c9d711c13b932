/* Command A+: the picture is stretched over the grid of tiles that it fits best, and a thumbnail
 * follows. */
#include <math.h>

#include "router/prompt/family.h"

#define IMAGE_START "<|START_OF_IMG|>"
#define IMAGE_END "<|END_OF_IMG|>"
#define TILE_END "<|IMG_LINE_BREAK|>"

enum { MOST_TILES = 128 };

static void read_tower(const struct fields *config, struct picture_settings *s) {
    family_read_square_tower(config, "downsample_factor", s);
}

static void read_settings(const struct fields *f, struct picture_settings *s) {
    family_check_tile(f, "size", "width", s->tile);
    family_check_tile(f, "size", "height", s->tile);
    s->split = fields_bool(f, "crop_to_patches", s->split);
    s->max_tiles = (uint32_t)fields_int(f, "max_patches", 1, MOST_TILES, s->max_tiles);
    picture_limits_read(f, &s->limits);
}

/* The grid that enlarges the picture least, or if all would shrink it, shrinks it least. Ties go
 * to fewer tiles, then to fewer columns. */
static struct tiling tile(const struct picture_settings *s, struct image_size size) {
    struct tiling best = {.filter = s->filter, .first = size, .tile = {s->tile, s->tile}};
    double best_scale = 0;
    for (uint32_t count = 1; count <= (s->split ? s->max_tiles : 1); count++) {
        for (uint32_t columns = 1; columns <= count; columns++) {
            uint32_t rows = count / columns;
            if (rows * columns != count)
                continue;
            double scale =
                fmin((double)columns * s->tile / size.width, (double)rows * s->tile / size.height);
            if (best_scale < 1 ? scale > best_scale : scale >= 1 && scale < best_scale) {
                best_scale = scale;
                best.columns = columns;
                best.rows = rows;
            }
        }
    }
    best.thumbnail = best.columns * best.rows > 1 ? THUMBNAIL_OF_ORIGINAL : THUMBNAIL_NONE;
    return best;
}

static void spell(const struct spelling *picture, struct buf *out) {
    const struct tiling *tiling = picture->tiling;
    buf_puts(out, IMAGE_START);
    for (uint32_t i = 0; i < tiling_count(tiling); i++)
        buf_printf(out, "%s" TILE_END, picture->placeholder);
    buf_puts(out, IMAGE_END);
}

static const struct picture_rules PICTURES = {
    .defaults = {.filter = RESAMPLE_BICUBIC,
                 .tile = 224,
                 .patch = 16,
                 .fold = 2,
                 .split = true,
                 .max_tiles = 12},
    .kwargs = (const char *const[]){"crop_to_patches", "max_patches", FAMILY_LIMITS, NULL},
    .tokens = (const char *const[]){IMAGE_START, IMAGE_END, TILE_END, NULL},
    .read_tower = read_tower,
    .read = read_settings,
    .tile = tile,
    .drop_tiles = family_drop_tile,
    .spell = spell,
};

const struct family FAMILY_COMMAND_A = {
    .text_config = "text_config", .content = CONTENT_AS_SENT, .pictures = &PICTURES};
