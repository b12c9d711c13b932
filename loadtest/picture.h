/* picture.h: made-up pictures that compress about as photographs do, so that uploading and decoding
 * them costs what it would in real use. Any thread. */
#pragma once

#include <stdint.h>

#include "lib/base/buf.h"

enum picture_format { PICTURE_JPEG, PICTURE_PNG };

/* As in its media type. */
static inline const char *picture_format_name(enum picture_format format) {
    return format == PICTURE_JPEG ? "jpeg" : "png";
}

/* A message's part, around the file in base64. The start takes the format's name. */
#define PICTURE_PART_START "{\"type\":\"image_url\",\"image_url\":{\"url\":\"data:image/%s;base64,"
#define PICTURE_PART_END "\"}},"

/* Appends the file of these RGB pixels. */
void picture_write(uint8_t *pixels, int width, int height, enum picture_format format,
                   struct buf *file);
/* Appends the file. Every part of the picture depends on the seed. Running out of memory ends the
 * process. */
void picture_make(uint64_t seed, int width, int height, enum picture_format format,
                  struct buf *file);
/* As picture_make, but the bottom right corner, an eighth of each side, depends on `change`. */
void picture_make_changed(uint64_t seed, uint64_t change, int width, int height,
                          enum picture_format format, struct buf *file);
