/* orientation.h: EXIF's eight ways of storing a picture, numbered from 1. Pure functions. */
#pragma once

#include "router/image/image.h"

/* The whole number under a tag of the first directory, or 0. */
uint32_t tiff_number(const uint8_t *tiff, size_t len, unsigned tag);
/* From an EXIF block that starts at its TIFF header. A missing or damaged tag gives 1. */
unsigned orientation_from_exif(const uint8_t *tiff, size_t len);
struct image_size orientation_upright_size(struct image_size stored, unsigned orientation);
/* `upright` has room for as many pixels as `stored`. */
void orientation_apply(const struct image *stored, unsigned orientation, uint8_t *upright);
