/* image_files.h: image files made in memory, for tests. The caller frees each buffer. */
#pragma once

#include <stdbool.h>

#include "lib/base/buf.h"
#include "router/image/image.h"

/* `format` is one of libpng's PNG_FORMAT_ values. NULL samples are all zero. */
struct buf make_png(struct image_size size, unsigned format, const void *samples);
/* One channel is grey, three are RGB and four CMYK. `exif` starts at its TIFF header. */
struct buf make_jpeg(struct image_size size, int channels, const uint8_t *samples, bool progressive,
                     struct image_file exif);

static inline struct image_file as_file(struct buf bytes) {
    return (struct image_file){.data = (const uint8_t *)bytes.data, .len = bytes.len};
}
