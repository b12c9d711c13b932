/* samples.h: measurements. The count, mean and largest are exact. So are percentiles up to
 * SAMPLES_KEPT measurements, and past that they come from a fair sample of that size.
 * Starts as {0}. One thread. */
#pragma once

#include <stddef.h>

enum { SAMPLES_KEPT = 1 << 20 };

struct samples {
    float *values;
    size_t len, capacity;
    size_t seen;
    double sum, largest;
};

void samples_add(struct samples *s, double value); /* not negative */
void samples_add_all(struct samples *s, const struct samples *more);
void samples_sort(struct samples *s);
/* These two need at least one sample. A percentile needs them sorted, and interpolates between
 * neighbours as NumPy does. */
double samples_mean(const struct samples *s);
double samples_percentile(const struct samples *s, double percent);
void samples_free(struct samples *s);
