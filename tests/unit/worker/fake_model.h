/* fake_model.h: stands in for the runner. Its tokens depend on what the pages that it is given
 * really hold and on the rows, so any slip in the bookkeeping changes an answer. It asserts the
 * contract of step.h. */
#pragma once

#include "worker/runner.h"

enum {
    FAKE_VOCAB = 40,
    FAKE_HIDDEN = 2,
    FAKE_MAX_LEN = 160,
    FAKE_MAX_SEQS = 8,
    FAKE_MAX_SNAPSHOTS = 6,
    FAKE_MAX_PAGES = 256,
    FAKE_POISON = FAKE_VOCAB - 1, /* never sampled; a sequence that reads it has broken logits */
};

struct fake_slot {
    uint64_t memory; /* of every token if the model is recurrent, and else of the last */
    uint32_t n_seen;
    uint64_t owner; /* its sequence's seed */
    int32_t last_sampled;
    bool poisoned;
};

struct fake_model {
    struct runner_info info;
    uint64_t cells[FAKE_MAX_PAGES][KV_PAGE_TOKENS];
    struct fake_slot slots[FAKE_MAX_SEQS + FAKE_MAX_SNAPSHOTS];
    uint32_t masks[FAKE_MAX_SEQS][CEIL_DIV(FAKE_VOCAB, 32)];
};

/* Writes one entry of `out` for each sequence that samples. */
void fake_model_run(struct fake_model *m, const struct step *step, struct sampled *out);

/* The same model with no pages, slots or steps: the token that follows n inputs. An input is a
 * token, or for a picture FAKE_VOCAB plus the value that fills its row. */
struct fake_oracle {
    uint64_t cells[FAKE_MAX_LEN], memory;
    uint32_t n;
};
void fake_oracle_read(struct fake_oracle *o, const struct runner_info *info, uint32_t input);
int32_t fake_choose(uint64_t memory, uint64_t seed, const struct token_bias *biases, uint32_t n);
