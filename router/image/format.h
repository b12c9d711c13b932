/* format.h: what image.c asks of each file format. Any thread. */
#pragma once

#include "router/image/image.h"

/* A picture as its file holds it, before it is turned upright. */
struct stored_image {
    struct image_size size;
    unsigned orientation; /* EXIF's, from 1 (upright) to 8 */
    unsigned channels;    /* the bytes that a pixel takes while it is decoded */
    bool transparent;     /* the fourth is alpha */
    bool animated;
    uint64_t scratch_bytes;
};

struct image_format {
    enum status (*describe)(struct image_file file, struct stored_image *out, struct error *err);
    /* `pixels` has room for stored->channels bytes a pixel, and ends up starting with RGB, or with
     * RGBA if the picture is transparent. */
    enum status (*decode)(struct image_file file, const struct stored_image *stored,
                          uint8_t *pixels, struct error *err);
};

extern const struct image_format FORMAT_GIF, FORMAT_JPEG, FORMAT_PNG, FORMAT_WEBP;

/* NULL on failure, which is ST_INVALID and names the format if it is a known one. */
const struct image_format *format_find(struct image_file file, struct error *err);

/* a * b / 255, rounded to nearest. */
static inline uint8_t scale_sample(unsigned a, unsigned b) {
    return (uint8_t)((a * b + 127) / 255);
}

static inline uint32_t read_unsigned(const uint8_t *at, unsigned bytes, bool big_endian) {
    uint32_t value = 0;
    for (unsigned i = 0; i < bytes; i++)
        value = value << 8 | at[big_endian ? i : bytes - 1 - i];
    return value;
}
