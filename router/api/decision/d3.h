/* d3.h: the part of d3's contract that is about pictures. */
#pragma once

#include "router/api/decision/decision.h"

/* Adds the pictures of a list of data URLs. One whose sides are too unequal is refused later, so
 * the first such ratio is left in *too_narrow. */
enum status d3_read_images(struct decision *d, const struct value *images, double *too_narrow);
void d3_explain_damage(struct image_file file, uint32_t index, struct error *err);
