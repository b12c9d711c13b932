#include "router/prompt/limits.h"

#include <inttypes.h>

#include "lib/base/macros.h"
#include "router/prompt/family.h"

enum { MOST = 1 << 30, LOW_DETAIL_PIXELS = 512 * 512 };

void picture_limits_read(const struct fields *f, struct picture_limits *limits) {
    limits->min_pixels = (uint32_t)fields_int(f, "min_pixels", 1, MOST, limits->min_pixels);
    limits->max_pixels = (uint32_t)fields_int(f, "max_pixels", 1, MOST, limits->max_pixels);
    limits->max_tiles = (uint32_t)fields_int(f, "max_tiles", 1, MOST, limits->max_tiles);
}

/* A picture's own bound moves a general one that contradicts it. */
static void narrow(struct picture_limits *general, const struct picture_limits *own) {
    if (own->max_tiles || own->low_detail)
        general->max_tiles = own->low_detail ? 1 : own->max_tiles;
    if (own->min_pixels)
        general->min_pixels = own->min_pixels;
    if (own->max_pixels)
        general->max_pixels = own->max_pixels;
    if (own->max_pixels)
        general->min_pixels = MIN(general->min_pixels, own->max_pixels);
    else if (own->min_pixels && general->max_pixels)
        general->max_pixels = MAX(general->max_pixels, own->min_pixels);
}

static uint64_t area(const struct tiling *t) {
    return image_bytes(tiling_canvas(t)) / 3;
}

static bool is_over(const struct tiling *t, const struct picture_limits *limits) {
    return (limits->max_tiles && t->columns * t->rows > limits->max_tiles) ||
           (limits->max_pixels && area(t) > limits->max_pixels);
}

/* For a model with tiles of a set size, which can only use fewer of them. */
static enum status fit_grid(const struct picture_rules *rules, struct picture_settings *s,
                            struct image_size size, struct tiling *t, struct error *err) {
    while (is_over(t, &s->limits) && t->columns * t->rows > 1) {
        rules->drop_tiles(s, t);
        *t = rules->tile(s, size);
    }
    struct image_size canvas = tiling_canvas(t);
    if (is_over(t, &s->limits))
        return error_set(err, ST_INVALID,
                         "max_pixels is %" PRIu32 ", and this model's one tile is %" PRIu32
                         "x%" PRIu32,
                         s->limits.max_pixels, canvas.width, canvas.height);
    if (area(t) < s->limits.min_pixels)
        return error_set(err, ST_INVALID,
                         "min_pixels is %" PRIu32 ", and this model enlarges it only to %" PRIu32
                         "x%" PRIu32,
                         s->limits.min_pixels, canvas.width, canvas.height);
    return ST_OK;
}

enum status family_tile(const struct picture_rules *rules, struct picture_settings s,
                        struct picture_limits own, struct image_size size, struct tiling *out,
                        struct error *err) {
    if (own.max_pixels && own.min_pixels > own.max_pixels)
        return error_set(err, ST_INVALID, "min_pixels is more than max_pixels");
    if (own.low_detail && !rules->drop_tiles)
        own.max_pixels =
            MIN(own.max_pixels ? own.max_pixels : s.limits.max_pixels, LOW_DETAIL_PIXELS);
    narrow(&s.limits, &own);
    *out = rules->tile(&s, size);
    return rules->drop_tiles ? fit_grid(rules, &s, size, out, err) : ST_OK;
}
