/* resample.h: resizing that equals torchvision's antialiased uint8 resize, byte for byte.
 * Any thread. */
#pragma once

#include <stdbool.h>

#include "router/image/image.h"

/* Numbered as in an image processor's `resample` setting. */
enum resample_filter { RESAMPLE_LANCZOS = 1, RESAMPLE_BILINEAR = 2, RESAMPLE_BICUBIC = 3 };

/* Fills to->pixels, which the caller has allocated for to->size. False if memory runs out. */
bool resample(const struct image *from, const struct image *to, enum resample_filter filter);
/* The most that resample allocates for itself. */
uint64_t resample_scratch_bytes(struct image_size from, struct image_size to);
