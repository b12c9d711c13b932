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
    /* Added to a generated token's input in the deterministic mode, whose kernels round otherwise.
     */
    FAKE_DECODED = 1000,
};

struct fake_slot {
    uint64_t memory; /* of every token if the model is recurrent, and else of the last */
    uint32_t n_seen;
    uint64_t owner; /* its sequence's seed */
    int32_t last_sampled;
    bool poisoned;
};

/* What the newest step has left to sample. */
struct fake_sample {
    uint32_t slot, top_logprobs, n_biases;
    uint64_t seed;
    struct token_bias biases[FAKE_VOCAB];
    bool masked;
};

struct fake_results {
    struct sampled sampled[FAKE_MAX_SEQS];
    float readouts[FAKE_MAX_SEQS][MAX_READOUT_ROWS];
};

struct fake_model {
    struct runner_info info;
    uint64_t cells[FAKE_MAX_PAGES][KV_PAGE_TOKENS];
    struct fake_slot slots[FAKE_MAX_SEQS + FAKE_MAX_SNAPSHOTS];
    uint32_t masks[FAKE_MAX_SEQS][CEIL_DIV(FAKE_VOCAB, 32)];
    struct fake_sample samples[FAKE_MAX_SEQS];
    uint32_t n_samples;
};

/* Returns false if the step waits for `masks` to be written, and then for fake_model_sample. */
bool fake_model_run(struct fake_model *m, const struct step *step, struct fake_results *out);
void fake_model_sample(struct fake_model *m, struct fake_results *out);

/* The same model with no pages, slots or steps: the token that follows n inputs. An input is a
 * token, or for a picture FAKE_VOCAB plus the value that fills its row. */
struct fake_oracle {
    uint64_t cells[FAKE_MAX_LEN], memory;
    uint32_t n;
};
void fake_oracle_read(struct fake_oracle *o, const struct runner_info *info, uint32_t input);
/* Among the tokens whose bits are set in `allowed`. */
int32_t fake_choose(uint64_t memory, uint64_t seed, const struct token_bias *biases, uint32_t n,
                    uint64_t allowed);
float fake_readout(uint64_t memory, uint32_t row);
