/* runner.h: a vision tower and its projector on their device. Owns the weights and all scratch,
 * reserved at open; runs what is launched in order. One thread. */
#pragma once

#include "encoder/tile.h"
#include "lib/base/dtype.h"
#include "lib/checkpoint/checkpoint.h"
#include "lib/options/device.h"
#include "lib/options/encoder.h"

enum { BATCHES_IN_FLIGHT = 2 };

struct tile_cost {
    uint32_t patches, rows;
};

struct encoder_info {
    const char *device;
    uint32_t row_width;
    enum dtype row_type;
    uint32_t max_patches;      /* in one batch */
    uint32_t max_tile_patches; /* at least as many; a tile between the two is large */
    uint32_t n_stages;         /* of a large tile */
};

struct encoder_runner;

/* The bytes of a GPU that an encoder with these settings takes. Touches no GPU or weight file.
 * Zero for a checkpoint that has no tower. */
enum status encoder_runner_gpu_bytes(const struct checkpoint *ckpt,
                                     const struct encoder_options *options, uint64_t *bytes,
                                     struct error *err);

/* Loads the tower and logs the memory plan. NULL on failure. */
struct encoder_runner *encoder_runner_open(const struct checkpoint *ckpt,
                                           const struct device_options *device,
                                           const struct encoder_options *options,
                                           struct error *err);
void encoder_runner_close(struct encoder_runner *r); /* accepts NULL */
const struct encoder_info *encoder_runner_info(const struct encoder_runner *r);
/* ST_INVALID for a shape that this tower does not take, and ST_TOO_LARGE past max_tile_patches. */
enum status encoder_runner_measure(const struct encoder_runner *r, uint32_t width, uint32_t height,
                                   struct tile_cost *cost, struct error *err);

/* Copies the pixels of n >= 1 measured tiles that fit max_patches together. A GPU returns at once
 * and a CPU when the work is done. At most BATCHES_IN_FLIGHT launches may be uncollected. */
void encoder_runner_launch(struct encoder_runner *r, const struct tile *tiles, uint32_t n);
/* Launches one stage of a large tile, which is one layer, so that batches can run between its
 * stages. They go in order from 0, each after the one before is collected; starting again at 0
 * gives up the earlier tile. */
void encoder_runner_launch_stage(struct encoder_runner *r, const struct tile *tile, uint32_t layer);
/* Whether encoder_runner_collect would return without waiting. */
bool encoder_runner_ready(struct encoder_runner *r);
/* Waits for the oldest launch. *rows holds its tiles' rows one after another, and is valid until
 * the next launch; it is NULL for a stage that is not the last. Failure is fatal. */
enum status encoder_runner_collect(struct encoder_runner *r, const void **rows, struct error *err);
/* Changes many times in the course of a long launch, and stands still if the device hangs. A short
 * launch need not change it. Any thread may call this one. */
uint32_t encoder_runner_progress(const struct encoder_runner *r);
