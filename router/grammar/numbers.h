/* numbers.h: the JSON numbers in a range. Each is still in it when read as a double. Any thread. */
#pragma once

#include "router/grammar/dfa.h"

/* Long doubles hold every double and every 64-bit integer. */
struct number_range {
    long double low, high; /* infinite where there is no bound */
    bool above, below;     /* the bound itself is excluded */
    double step;           /* they are multiples of this, as decimals; 0 is any */
};

struct dfa numbers_in(struct effort *e, const struct number_range *range, bool integers);
bool numbers_hold(const struct number_range *range, long double value);
