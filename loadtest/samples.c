#include "loadtest/samples.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

void samples_add(struct samples *s, double value) {
    s->seen++;
    s->sum += value;
    s->largest = MAX(s->largest, value);
    /* Reservoir sampling: every value so far is equally likely to be kept. */
    size_t at = s->len < SAMPLES_KEPT ? s->len++ : rng_at(0, s->seen) % s->seen;
    s->values = xgrow(s->values, &s->capacity, s->len, sizeof *s->values);
    if (at < s->len)
        s->values[at] = (float)value;
}

void samples_add_all(struct samples *s, const struct samples *more) {
    for (size_t i = 0; i < more->len; i++)
        samples_add(s, more->values[i]);
}

static int compare(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

void samples_sort(struct samples *s) {
    if (s->len)
        qsort(s->values, s->len, sizeof *s->values, compare);
}

double samples_mean(const struct samples *s) {
    return s->sum / (double)s->seen;
}

double samples_percentile(const struct samples *s, double percent) {
    if (percent == 100)
        return s->largest;
    double rank = percent / 100 * (double)(s->len - 1);
    size_t below = (size_t)rank;
    double low = s->values[below], high = s->values[MIN(below + 1, s->len - 1)];
    return low + (high - low) * (rank - (double)below);
}

void samples_free(struct samples *s) {
    free(s->values);
    *s = (struct samples){0};
}
