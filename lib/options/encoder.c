#include "lib/options/encoder.h"

#define AT(field) offsetof(struct encoder_options, field)

const struct flag encoder_flags[] = {
    {"member-id", FLAG_STRING, AT(member_id), "ID",
     .help = "this member's name in /v1/cluster (default: its role, host and process id)"},
    {"max-batch-patches", FLAG_INT, AT(max_batch_patches), "N", "16384",
     .help = "the most patches in one batch of tiles; 1 encodes every tile alone", .min = 1,
     .max = 1 << 17},
    {"max-tile-patches", FLAG_INT, AT(max_tile_patches), "N",
     .help = "the most patches in a tile too large for a batch, which is encoded layer by layer "
             "between batches (default: 65536 for Qwen3.5)",
     .min = 1, .max = 1 << 16},
    {0},
};
