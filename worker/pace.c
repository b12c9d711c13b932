#include "worker/pace.h"

#include <math.h>

#include "lib/base/macros.h"

/* Enough to reach every expert. Larger steps are slow for other reasons, such as long contexts. */
enum { SMALL_STEP_TOKENS = 512 };

static int size_class(uint32_t n_tokens) {
    return (int)(log2(n_tokens) * PACE_SIZES_PER_DOUBLING);
}

void pace_record(struct pace *pace, uint32_t n_tokens, uint64_t ns) {
    int size = size_class(n_tokens);
    uint64_t known = pace->sizes[size].ns;
    /* Follows a quicker step at once and a slower one by degrees. */
    pace->sizes[size].ns = known ? MIN(ns, (3 * known + ns) / 4) : ns;
    pace->sizes[size].n_tokens = n_tokens;
}

uint64_t pace_expect(const struct pace *pace, uint32_t n_tokens) {
    int size = size_class(n_tokens);
    while (size > 0 && !pace->sizes[size].n_tokens)
        size--;
    return pace->sizes[size].ns;
}

uint64_t pace_overhead(const struct pace *pace) {
    uint64_t per_token = UINT64_MAX, overhead = 0;
    for (int size = 0; size < PACE_SIZES; size++)
        if (pace->sizes[size].n_tokens)
            per_token = MIN(per_token, pace->sizes[size].ns / pace->sizes[size].n_tokens);
    for (int size = size_class(SMALL_STEP_TOKENS); size >= 0; size--)
        overhead = MAX(overhead, pace->sizes[size].ns - per_token * pace->sizes[size].n_tokens);
    return overhead;
}
