/* timeline.h: a run's throughput and latency over time, in fixed memory: when a run outgrows the
 * slots, neighbours are merged. Times are seconds from the run's start. One thread. */
#pragma once

#include <jansson.h>

enum trace { TRACE_TTFT, TRACE_TPOT, TRACE_E2E, TRACES };

struct timeline;

struct timeline *timeline_new(void);
void timeline_free(struct timeline *t); /* accepts NULL */

/* A latency below 0 was not measured. The tokens are spread evenly from `first` to `end`. */
void timeline_add(struct timeline *t, double first, double end, double tokens,
                  const double ms[TRACES]);
void timeline_add_failure(struct timeline *t, double end);
/* The `timeline` of docs/loadtest.md for a run that long. The caller releases it. */
json_t *timeline_json(const struct timeline *t, double seconds);
