/* graphs.h: the sizes that steps are padded to so that they can be replayed, and the graphs
 * recorded for them. The device owns the graphs. One thread. */
#pragma once

#include "worker/step_tables.h"

struct graphs {
    bool on_gpu, eager;
    struct recording *recordings;
    size_t count, capacity;
    uint32_t n_prompts; /* graphs of prompts among them */
};

void graphs_fini(struct graphs *g);
/* Pads a size to one that is replayed, within a step's limits. False if the step is not to be
 * replayed. Eager prompts are padded too, since the size chooses kernels and so how they round. */
bool graphs_pad(const struct graphs *g, struct step_size *size, uint32_t most_tokens,
                uint32_t most_seqs);
/* Stands for queue(context), which must queue the same ops for the same padded size and `variant`.
 * The first call runs them, so that their kernels are loaded, and the second records them. */
void graphs_run(struct graphs *g, struct device *d, struct step_size size, bool variant,
                void (*queue)(const void *context), const void *context);

static inline struct step_size decode_size(uint32_t n) {
    return (struct step_size){n, n, n, 1, n, 0};
}
