/* runner.h: the language model on its device. Owns the weights, the KV pages and all scratch,
 * reserved at open; runs steps in the order launched. One thread. */
#pragma once

#include "lib/base/macros.h"
#include "lib/checkpoint/checkpoint.h"
#include "lib/compute/group.h"
#include "lib/options/device.h"
#include "worker/step.h"

/* A zero picks the default. */
struct runner_config {
    uint32_t max_model_len;      /* default: the model's, or what the pages can hold */
    uint32_t max_seqs;           /* default: follows from the pages */
    uint32_t max_batched_tokens; /* default: by device */
    uint32_t kv_pages;           /* overrides kv_bytes */
    uint64_t kv_bytes;           /* default: what the budget leaves on a GPU, 2 GiB on a CPU */
    double gpu_share;            /* of the card's memory, for this process and gpu_reserved */
    uint64_t gpu_reserved;       /* bytes of that share which belong to encoders */
    bool caching;                /* of prefixes */
    uint32_t n_snapshots;        /* default: follows from the budget */
    bool keep_logits;
    const struct group *group; /* NULL for a worker of one process */
};

/* The pages hold at least one sequence of max_model_len, prefilled in chunks of
 * max_batched_tokens, if pages behind a window are given back before each step is planned. */
struct runner_info {
    const char *device;
    uint32_t vocab_size, hidden, max_positions;
    uint32_t max_model_len, max_seqs, max_batched_tokens, kv_pages;
    struct kv_layout kv;
    bool recurrent, caching;
    uint32_t n_snapshots;   /* slots after the sequences' own */
    uint32_t stream_tokens; /* a lower budget for steps while a sequence is decoding; or 0 */
    bool deterministic;
    bool bidirectional;    /* so a prompt goes whole, and alone if it is past max_batched_tokens */
    uint32_t readout_rows; /* of the model's own readout, with which it cannot generate; or 0 */
};

/* Inside a prompt, a chunk or a cached prefix can end only at a multiple of this. */
static inline uint32_t runner_grain(const struct runner_info *info) {
    return info->bidirectional ? info->max_model_len : info->deterministic ? DETERMINISTIC_GRID : 1;
}

static inline uint32_t runner_most_tokens(const struct runner_info *info) {
    return MAX(info->max_batched_tokens, runner_grain(info));
}

struct runner;

/* Loads the model and logs the memory plan. All ranks of a group call it at once, and get the same
 * limits. NULL on failure. */
struct runner *runner_open(const struct checkpoint *ckpt, const struct device_options *device,
                           const struct runner_config *config, struct error *err);
/* Accepts NULL. In rank 0, it ends the other ranks' runner_follow. */
void runner_close(struct runner *r);
/* All that a rank but 0 does: runs its shard of each step that rank 0 launches. */
enum status runner_follow(struct runner *r, struct error *err);
const struct runner_info *runner_info(const struct runner *r);

/* Copies all that the step points to. A GPU returns at once and a CPU when the work is done.
 * At most STEPS_IN_FLIGHT may be uncollected. Steps run in order, so a page or slot that one
 * step gives up may be named by the next. */
void runner_launch(struct runner *r, const struct step *step);
/* A step with masked samples stops before sampling, and no other can be launched. Write their
 * masks here in turn, mask_words(vocab_size) for each, and then let it go on. */
uint32_t *runner_masks(struct runner *r);
void runner_sample(struct runner *r);
/* Whether runner_collect would return without waiting. */
bool runner_ready(struct runner *r);
/* Waits for the oldest step. *out is valid until the next launch. Failure is fatal. */
enum status runner_collect(struct runner *r, struct step_result *out, struct error *err);
/* Changes many times in the course of a long launch, and stands still if the device hangs. A short
 * launch need not change it. Any thread may call this one. */
uint32_t runner_progress(const struct runner *r);
