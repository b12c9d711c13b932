/* sampling.h: how a token is chosen. The choice is a pure function of the logits, these settings,
 * the tokens so far and the new token's index, so any worker can continue a sequence.
 *
 * In order: biases, the three penalties, a mask, temperature, top-k, top-p, min-p (ties at a cut
 * are kept), then the largest score plus Gumbel noise drawn from the seed, the index and the token.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/compute/limits.h"

struct sampling {
    float temperature;        /* 0 is greedy: the lowest id among the largest */
    uint32_t top_k;           /* 0 is off */
    float top_p;              /* 1 is off */
    float min_p;              /* 0 is off */
    float repetition_penalty; /* over prompt and output; 1 is off */
    float presence_penalty;   /* over output */
    float frequency_penalty;  /* over output */
    uint64_t seed;
    bool logprobs;
    uint32_t top_logprobs; /* at most MAX_TOP_LOGPROBS and the vocabulary; needs logprobs */
};

struct token_bias {
    int32_t token;
    float value;
};

/* Logprobs are the model's own, before any setting, and only written when asked for. */
struct sampled {
    int32_t token; /* always inside the vocabulary */
    bool broken;   /* the logits held NaN or +infinity, or every token was banned */
    float logprob;
    int32_t top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};
