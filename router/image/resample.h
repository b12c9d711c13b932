/* resample.h: resizing that equals torchvision's antialiased uint8 resize, byte for byte.
 * Any thread. */
#pragma once

#include "router/image/image.h"

/* Numbered as in an image processor's `resample` setting. */
enum resample_filter { RESAMPLE_LANCZOS = 1, RESAMPLE_BILINEAR = 2, RESAMPLE_BICUBIC = 3 };

struct resampler;

/* Borrows from->pixels. NULL if memory runs out. */
struct resampler *resampler_new(const struct image *from, struct image_size to,
                                enum resample_filter filter);
void resampler_free(struct resampler *r); /* accepts NULL */
/* Fills `part` with the rectangle of the result that has this corner. Several threads may fill
 * parts at once. False if memory runs out. */
bool resampler_fill(const struct resampler *r, uint32_t left, uint32_t top,
                    const struct image *part);

/* All of it at once, into to->pixels. */
bool resample(const struct image *from, const struct image *to, enum resample_filter filter);
/* The most that a resampler allocates while it fills that many parts of that width. */
uint64_t resample_scratch_bytes(struct image_size from, struct image_size to, uint32_t parts,
                                uint32_t part_width);
