/* Qwen3.5: the picture keeps its shape, and is one tile whose area lies between two limits. Its
 * tokens take their positions from their rows and columns. */
#include <math.h>

#include "lib/base/macros.h"
#include "router/prompt/positions.h"

enum { MOST_PIXELS = 1 << 30 };

static void read_tower(const struct fields *config, struct picture_settings *s) {
    struct fields vision = fields_child(config, "vision_config");
    s->patch = (uint32_t)fields_int(&vision, "patch_size", 1, 256, s->patch);
    s->fold = (uint32_t)fields_int(&vision, "spatial_merge_size", 1, 16, s->fold);
}

static void read_area(const struct fields *f, const char *key, uint32_t *pixels) {
    *pixels = (uint32_t)fields_int(f, key, 1, MOST_PIXELS, *pixels);
}

static void read_settings(const struct fields *f, struct picture_settings *s) {
    family_check_same(f, "patch_size", s->patch);
    family_check_same(f, "merge_size", s->fold);
    /* These "edges" are areas. */
    struct fields size = fields_child(f, "size");
    size_t known = !!fields_get(&size, "shortest_edge") + !!fields_get(&size, "longest_edge");
    if (json_object_size(size.object) != known)
        fields_fail(f, "size", "may hold shortest_edge and longest_edge, and nothing else");
    read_area(&size, "shortest_edge", &s->limits.min_pixels);
    read_area(&size, "longest_edge", &s->limits.max_pixels);
    picture_limits_read(f, &s->limits);
}

/* The order of the operations decides how they round. */
static struct tiling tile(const struct picture_settings *s, struct image_size size) {
    double unit = s->patch * s->fold, area = (double)size.width * size.height;
    double columns = rint(size.width / unit), rows = rint(size.height / unit);
    if (columns * rows * unit * unit > s->limits.max_pixels) {
        double shrink = sqrt(area / s->limits.max_pixels);
        columns = fmax(1, floor(size.width / shrink / unit));
        rows = fmax(1, floor(size.height / shrink / unit));
    } else if (columns * rows * unit * unit < s->limits.min_pixels) {
        double grow = sqrt(s->limits.min_pixels / area);
        columns = ceil(size.width * grow / unit);
        rows = ceil(size.height * grow / unit);
    }
    return (struct tiling){.filter = s->filter,
                           .first = size,
                           .tile = {(uint32_t)(columns * unit), (uint32_t)(rows * unit)},
                           .columns = 1,
                           .rows = 1};
}

/* The template writes the tokens on either side. */
static void spell(const struct spelling *picture, struct buf *out) {
    buf_puts(out, picture->placeholder);
}

static void place(const struct picture_settings *s, struct prompt *prompt) {
    struct placer p = {.prompt = prompt};
    for (uint32_t i = 0; i < prompt->n_spans; i++) {
        struct cell grid = placer_grid(s, prompt->spans[i].tile);
        placer_text(&p, prompt->spans[i].start);
        placer_tile(&p, (struct cell){0}, grid);
        p.next += MAX(grid.row, grid.column);
    }
    placer_text(&p, prompt->n_tokens);
}

static const struct picture_rules PICTURES = {
    .defaults = {.filter = RESAMPLE_BICUBIC,
                 .patch = 16,
                 .fold = 2,
                 .limits = {.min_pixels = 56 * 56, .max_pixels = 28 * 28 * 1280}},
    .max_aspect = 200,
    .kwargs = (const char *const[]){FAMILY_LIMITS, "size", NULL},
    .tokens = (const char *const[]){NULL},
    .read_tower = read_tower,
    .read = read_settings,
    .tile = tile,
    .spell = spell,
    .place = place,
};

const struct family FAMILY_QWEN3_5 = {
    .text_config = "text_config", .pictures = &PICTURES, .three_planes = true, .chatml = true};
const struct family FAMILY_QWEN3_5_TEXT = {.three_planes = true, .chatml = true};
