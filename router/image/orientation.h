/* orientation.h: EXIF's eight ways of storing a picture, numbered from 1. Pure functions. */
#pragma once

#include "router/image/image.h"

/* From an EXIF block that starts at its TIFF header. A missing or damaged tag gives 1. */
unsigned orientation_from_exif(const uint8_t *tiff, size_t len);
struct image_size orientation_upright_size(struct image_size stored, unsigned orientation);
/* `upright` has room for as many pixels as `stored`. */
void orientation_apply(const struct image *stored, unsigned orientation, uint8_t *upright);
