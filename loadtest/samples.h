/* samples.h: measurements, all kept so that percentiles are exact. Starts as {0}. One thread. */
#pragma once

#include <stddef.h>

struct samples {
    float *values;
    size_t len, capacity;
};

void samples_add(struct samples *s, double value);
void samples_add_all(struct samples *s, const struct samples *more);
void samples_sort(struct samples *s);
/* These two need at least one sample. A percentile needs them sorted, and interpolates between
 * neighbours as NumPy does. */
double samples_mean(const struct samples *s);
double samples_percentile(const struct samples *s, double percent);
void samples_free(struct samples *s);
