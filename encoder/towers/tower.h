/* tower.h: a vision tower with its projector, written against the table of ops. The device owns
 * its weights and activations. One thread. */
#pragma once

#include "lib/compute/weights.h"

struct tower {
    struct device *dev;
    uint32_t tile_size; /* tiles are squares of this many pixels a side */
    uint32_t tile_patches, tile_rows;
    uint32_t max_tiles;
    struct tensor rows; /* the output: tile_rows for each tile */
    /* Encodes n tiles of RGB pixels, which lie one after another in device memory. */
    void (*run)(const struct tower *t, const uint8_t *pixels, uint32_t n);
};

/* What a family's loader works with. It reports through the readers and the weights. */
struct tower_source {
    struct fields config, image; /* config.json, and the image processor's settings */
    struct weights *weights;
    struct device *dev;
    uint32_t max_patches;
};

/* False for a model that reads only text. */
bool tower_exists(const struct checkpoint *ckpt);
/* Picks the family by model_type. Release the result with free. NULL on failure. */
struct tower *tower_load(const struct checkpoint *ckpt, struct device *d, bool dummy,
                         uint32_t max_patches, struct error *err);

/* The families. Each returns one allocation that starts with the tower. */
struct tower *command_a_tower_load(const struct tower_source *src);
struct tower *smolvlm_tower_load(const struct tower_source *src);
