/* runner_state.h: what the parts of the runner share. runner_open.c reserves its memory, runner.c
 * takes steps to the device and the other ranks and back, and pass.c queues their ops. */
#pragma once

#include "lib/compute/cpu/team.h"
#include "worker/graphs.h"
#include "worker/state_memory.h"

/* Comes back from the device in one copy. */
struct results {
    uint32_t experts_touched; /* since the start, wrapping */
    struct sampled sampled[];
};

/* The host's side of one step in flight. */
struct flight {
    void *tables, *rows;
    uint32_t *masks;
    struct results *results;
    float *logits, *readouts;
};

/* What rank 0 sends the other ranks for a step, before its tables. One of no tokens ends them. */
struct order {
    struct step_size size;
    uint32_t n_samples, n_readouts, n_masks; /* without padding */
    uint32_t table_bytes;
    struct step_extras extras;
    bool replayable; /* its size is one that graphs have */
};

struct runner {
    struct device *dev;
    struct model *model;
    struct runner_info info;

    struct state_memory state;
    void *tables;
    struct tensor rows, logits, scores, readouts;
    uint32_t *masks;
    struct sampler_state sampler;
    struct results *results;
    struct graphs graphs;
    struct team *stagers; /* copy a step's embedding rows to its flight */
    uint32_t *row_places; /* theirs */

    struct flight flights[STEPS_IN_FLIGHT];
    struct order unsampled; /* the step that waits for masks, if n_masks is not 0 */
    uint64_t launched, collected;
    uint32_t experts_touched;
    bool ready;
};

static inline uint32_t runner_most_seqs(const struct runner *r) {
    return MIN(r->info.max_seqs, r->info.max_batched_tokens);
}

static inline size_t results_bytes(uint32_t n) {
    return sizeof(struct results) + n * sizeof(struct sampled);
}

/* From rank 0 to the others. Failure is the device's. */
void runner_share(struct runner *r, void *data, size_t bytes);

/* Queues a step whose tables are on the device: all of it, or with masks all but its sampling. */
void pass_queue(struct runner *r, const struct order *order);
void pass_sample(struct runner *r, struct step_size size);
