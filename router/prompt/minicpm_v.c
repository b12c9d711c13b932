/* MiniCPM-V: the whole picture as one crop of a set area and, if it is larger than that, a grid of
 * slices after it, each of the same area again. Crops keep the shape of what they show. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/prompt/canvas.h"

enum { MOST_SLICES = 128 };

static void read_tower_4_6(const struct fields *config, struct picture_settings *s) {
    struct fields vision = fields_child(config, "vision_config");
    s->patch = (uint32_t)fields_int(&vision, "patch_size", 1, 256, s->patch);
    const char *mode = fields_string(config, "downsample_mode", "16x");
    if (strcmp(mode, "4x") == 0)
        s->fold = 2;
    else if (strcmp(mode, "16x") != 0)
        fields_fail(config, "downsample_mode", "must be \"16x\" or \"4x\"");
}

static void read_tower_4_7(const struct fields *config, struct picture_settings *s) {
    read_tower_4_6(config, s);
    s->grain = s->fold;
    canvas_read_markers(config, s);
}

static void read_settings(const struct fields *f, struct picture_settings *s) {
    family_check_same(f, "patch_size", s->patch);
    const char *mode = s->fold == 2 ? "4x" : "16x";
    if (strcmp(fields_string(f, "downsample_mode", mode), mode) != 0)
        fields_fail(f, "downsample_mode", "must be \"%s\": the encoder takes it from config.json",
                    mode);
    s->tile = (uint32_t)fields_int(f, "scale_resolution", 1, 4096, s->tile);
    s->max_tiles = (uint32_t)fields_int(f, "max_slice_nums", 1, MOST_SLICES, s->max_tiles);
    s->split = fields_bool(f, "slice_mode", s->split);
    s->numbered = fields_bool(f, "use_image_id", s->numbered);
    picture_limits_read(f, &s->limits);
}

/* How many whole `unit`s are nearest to `length`; at least one. */
static double units(double length, uint32_t unit) {
    return fmax(1, rint(length / unit));
}

static struct image_size crop_size(const struct picture_settings *s, double aspect) {
    double height = trunc(s->tile / sqrt(aspect)), width = trunc(height * aspect);
    uint32_t unit = s->patch * s->grain;
    return (struct image_size){(uint32_t)units(width, unit) * unit,
                               (uint32_t)units(height, unit) * unit};
}

/* The grid of about `wanted` slices that is most like the picture. Ties go to fewer columns. */
static void choose_grid(uint32_t wanted, uint32_t most, double aspect, struct tiling *t) {
    double least = INFINITY;
    for (uint32_t count = MAX(wanted - 1, 2); count <= MIN(wanted + 1, most); count++) {
        for (uint32_t columns = 1; columns <= count; columns++) {
            uint32_t rows = count / columns;
            double error = fabs(log(aspect) - log((double)columns / rows));
            if (rows * columns == count && error < least) {
                least = error;
                t->columns = columns;
                t->rows = rows;
            }
        }
    }
}

static struct tiling tile(const struct picture_settings *s, struct image_size size) {
    double aspect = (double)size.width / size.height;
    struct tiling t = {
        .filter = s->filter, .first = size, .tile = crop_size(s, aspect), .columns = 1, .rows = 1};
    double crops = ceil((double)size.width * size.height / (s->tile * s->tile));
    uint32_t wanted = (uint32_t)fmin(crops, s->max_tiles);
    if (s->split && wanted > 1) {
        choose_grid(wanted, s->max_tiles, aspect, &t);
        t.thumbnail = THUMBNAIL_FIRST;
        t.leading = t.tile;
        t.tile = crop_size(s, units(size.width, t.columns) / units(size.height, t.rows));
    }
    return t;
}

static void spell(const struct spelling *picture, struct buf *out) {
    if (picture->settings->numbered)
        buf_printf(out, "<image_id>%" PRIu32 "</image_id>", picture->index);
    buf_printf(out, "<image>%s</image>", picture->placeholder);
    for (uint32_t i = 0; i + 1 < tiling_count(picture->tiling); i++)
        buf_printf(out, "%s<slice>%s</slice>",
                   i > 0 && i % picture->tiling->columns == 0 ? "\n" : "", picture->placeholder);
}

static const char *const KWARGS[] = {"downsample_mode",
                                     "max_slice_nums",
                                     "scale_resolution",
                                     "slice_mode",
                                     "use_image_id",
                                     FAMILY_LIMITS,
                                     NULL};
static const char *const TOKENS[] = {"<image>",    "</image>",    "<slice>", "</slice>",
                                     "<image_id>", "</image_id>", NULL};

#define SHARED_RULES                                                                               \
    .defaults = {.filter = RESAMPLE_BICUBIC,                                                       \
                 .tile = 448,                                                                      \
                 .patch = 16,                                                                      \
                 .fold = 4,                                                                        \
                 .grain = 4,                                                                       \
                 .split = true,                                                                    \
                 .max_tiles = 9,                                                                   \
                 .numbered = true},                                                                \
    .kwargs = KWARGS, .tokens = TOKENS, .read = read_settings, .tile = tile,                       \
    .drop_tiles = family_drop_tile, .spell = spell

static const struct picture_rules PICTURES_4_6 = {SHARED_RULES, .read_tower = read_tower_4_6};
static const struct picture_rules PICTURES_4_7 = {SHARED_RULES, .read_tower = read_tower_4_7,
                                                  .place = canvas_place};

const struct family FAMILY_MINICPM_V4_6 = {
    .text_config = "text_config", .pictures = &PICTURES_4_6, .chatml = true};
const struct family FAMILY_MINICPM_V4_7 = {
    .text_config = "text_config", .pictures = &PICTURES_4_7, .three_planes = true, .chatml = true};
