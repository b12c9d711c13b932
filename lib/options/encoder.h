/* encoder.h: the flags of an encoder. */
#pragma once

#include "lib/base/flags.h"

struct encoder_options {
    const char *member_id; /* NULL: from the role, the host and the process id */
    int64_t max_batch_patches;
    int64_t max_tile_patches; /* 0: the family's own */
};

extern const struct flag encoder_flags[];
