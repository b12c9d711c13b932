/* rope.h: the rotary embedding that a text config asks for. */
#pragma once

#include "lib/base/json.h"
#include "lib/compute/device.h"

struct rope_traits {
    enum rope_style style;
    double share;      /* of a head that is rotated; only a family with less than 1 may set it */
    bool three_planes; /* frequencies follow time, height and width in turn */
};

/* What is not supported fails the reader. */
struct rope rope_load(struct device *d, const struct fields *text, uint32_t head_dim,
                      const struct rope_traits *traits);
