/* SmolVLM: the picture is scaled to a longest edge, then stretched to whole tiles, each tagged with
 * its row and column; a thumbnail follows. */
#include <inttypes.h>

#include "lib/base/macros.h"
#include "router/prompt/family.h"

#define FENCE "<fake_token_around_image>"

enum { LONGEST_EDGE = 4096 }; /* transformers goes no further */

static void read_tower(const struct fields *config, struct picture_settings *s) {
    family_read_square_tower(config, "scale_factor", s);
}

static void read_settings(const struct fields *f, struct picture_settings *s) {
    family_check_tile(f, "max_image_size", "longest_edge", s->tile);
    s->split = fields_bool(f, "do_image_splitting", s->split);
    struct fields size = fields_child(f, "size");
    if (size.object && (json_object_size(size.object) != 1 || !fields_get(&size, "longest_edge")))
        fields_fail(f, "size", "must hold longest_edge and nothing else");
    s->longest_edge = (uint32_t)fields_int(&size, "longest_edge", 1, LONGEST_EDGE, s->longest_edge);
    picture_limits_read(f, &s->limits);
}

/* The short side once the long one is `edge`. The order of the operations decides how it rounds. */
static uint32_t short_side(struct image_size size, uint32_t edge) {
    double aspect = (double)size.width / size.height;
    return (uint32_t)(size.width >= size.height ? edge / aspect : edge * aspect);
}

static struct image_size shaped_like(struct image_size size, uint32_t longer, uint32_t shorter) {
    shorter = MAX(shorter, 1);
    return size.width >= size.height ? (struct image_size){longer, shorter}
                                     : (struct image_size){shorter, longer};
}

static struct tiling tile(const struct picture_settings *s, struct image_size size) {
    uint32_t even = ROUND_UP(short_side(size, s->longest_edge), 2);
    struct tiling t = {.filter = s->filter,
                       .first = shaped_like(size, s->longest_edge, even),
                       .tile = {s->tile, s->tile},
                       .columns = 1,
                       .rows = 1};
    uint32_t along = CEIL_DIV(MAX(t.first.width, t.first.height), s->tile);
    if (s->split && along > 1) {
        uint32_t across = CEIL_DIV(short_side(t.first, along * s->tile), s->tile);
        struct image_size grid = shaped_like(t.first, along, across);
        t.columns = grid.width;
        t.rows = grid.height;
        t.thumbnail = THUMBNAIL_OF_CANVAS;
    }
    return t;
}

static void drop_tiles(struct picture_settings *s, const struct tiling *t) {
    s->longest_edge = (MAX(t->columns, t->rows) - 1) * s->tile;
    s->split = s->longest_edge > s->tile; /* or rounding up to an even side could split it still */
}

static void spell(const struct spelling *picture, struct buf *out) {
    const struct tiling *tiling = picture->tiling;
    if (tiling->thumbnail != THUMBNAIL_NONE) {
        for (uint32_t row = 1; row <= tiling->rows; row++) {
            for (uint32_t column = 1; column <= tiling->columns; column++)
                buf_printf(out, FENCE "<row_%" PRIu32 "_col_%" PRIu32 ">%s", row, column,
                           picture->placeholder);
            buf_putc(out, '\n');
        }
        buf_putc(out, '\n');
    }
    buf_printf(out, FENCE "<global-img>%s" FENCE, picture->placeholder);
}

static const struct picture_rules PICTURES = {
    .defaults = {.filter = RESAMPLE_LANCZOS,
                 .tile = 224,
                 .patch = 32,
                 .fold = 2,
                 .split = true,
                 .longest_edge = 1456},
    .kwargs = (const char *const[]){"do_image_splitting", "size", FAMILY_LIMITS, NULL},
    .tokens = (const char *const[]){FENCE, NULL},
    .read_tower = read_tower,
    .read = read_settings,
    .tile = tile,
    .drop_tiles = drop_tiles,
    .spell = spell,
};

const struct family FAMILY_SMOLVLM = {
    .text_config = "text_config", .content = CONTENT_PARTS, .pictures = &PICTURES};
