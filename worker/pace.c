#include "worker/pace.h"

#include <math.h>

#include "lib/base/macros.h"

static int size_class(uint32_t n_tokens) {
    return (int)(log2(n_tokens) * PACE_SIZES_PER_DOUBLING);
}

void pace_record(struct pace *pace, uint32_t n_tokens, uint64_t ns) {
    /* Follows a quicker step at once and a slower one by degrees. */
    uint64_t *known = &pace->ns[size_class(n_tokens)];
    *known = *known ? MIN(ns, (3 * *known + ns) / 4) : ns;
}

uint64_t pace_expect(const struct pace *pace, uint32_t n_tokens) {
    int size = size_class(n_tokens);
    while (size > 0 && !pace->ns[size])
        size--;
    return pace->ns[size];
}
