/* canvas.h: MiniCPM-V 4.7's positions, which lay a picture's thumbnail and slices over one grid.
 * Pure functions, for its picture_rules. */
#pragma once

#include "router/prompt/family.h"

void canvas_read_markers(const struct fields *config, struct picture_settings *s);
void canvas_place(const struct picture_settings *s, struct prompt *prompt);
