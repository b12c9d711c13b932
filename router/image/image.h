/* image.h: image files to upright, opaque, 8-bit RGB. The format comes from the bytes: PNG, JPEG,
 * WebP or GIF, and of an animation the first frame.
 * Any thread; no I/O. Bad files are ST_INVALID, and the message names the cause. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

/* Borrowed bytes. */
struct image_file {
    const uint8_t *data;
    size_t len;
    /* Decode as Pillow's convert("RGB") does: no turning, alpha dropped, 16-bit grey clipped. */
    bool as_stored;
};

struct image_size {
    uint32_t width, height;
};

/* RGB, row by row, with no padding. Whoever receives one frees `pixels`. */
struct image {
    struct image_size size;
    uint8_t *pixels;
};

struct image_header {
    struct image_size size; /* once upright */
    uint64_t decode_bytes;  /* the most that image_decode holds at once, its result included */
    bool animated;          /* a PNG, JPEG or WebP holds more pictures; a GIF is not looked into */
};

static inline size_t image_bytes(struct image_size size) {
    return (size_t)size.width * size.height * 3;
}

/* Pillow's name, such as JPEG, MPO or WEBP, for formats that are not read too. NULL if unknown. */
const char *image_format_name(struct image_file file);

/* Decodes no pixel. ST_TOO_LARGE past max_pixels. */
enum status image_read_header(struct image_file file, uint64_t max_pixels,
                              struct image_header *header, struct error *err);

/* For a file whose header has been accepted. Applies the EXIF orientation, lays transparency on
 * white, and converts grey, palette, 16-bit and CMYK samples. A file that is cut short or damaged
 * fails; so does a lack of memory, with ST_NO_MEMORY. On failure there is nothing to free. */
enum status image_decode(struct image_file file, struct image *out, struct error *err);
