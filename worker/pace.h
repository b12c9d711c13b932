/* pace.h: how long steps have taken, by their number of tokens. Starts as {0}. One thread. */
#pragma once

#include <stdint.h>

enum { PACE_SIZES_PER_DOUBLING = 4, PACE_SIZES = 32 * PACE_SIZES_PER_DOUBLING };

struct pace {
    struct {
        uint64_t ns;
        uint32_t n_tokens;
    } sizes[PACE_SIZES];
};

void pace_record(struct pace *pace, uint32_t n_tokens, uint64_t ns);
/* Errs on the short side, since waiting too long idles the device. 0 if nothing is known. */
uint64_t pace_expect(const struct pace *pace, uint32_t n_tokens);
/* What one more step costs beyond its tokens: the most that small steps take over the best time
 * for a token at any size. Mostly the reading of the weights. */
uint64_t pace_overhead(const struct pace *pace);
