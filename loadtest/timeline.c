#include "loadtest/timeline.h"

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* Latencies fall in bins that are 4.4% wide, from a microsecond to over an hour. */
enum { SLOTS = 80, BINS_PER_OCTAVE = 16, LOWEST_OCTAVE = -10, BINS = 32 * BINS_PER_OCTAVE };

struct slot {
    double completed, failed, tokens;
    uint32_t bins[TRACES][BINS];
};

struct timeline {
    double width;
    struct slot slots[SLOTS];
};

struct timeline *timeline_new(void) {
    struct timeline *t = xcalloc(1, sizeof *t);
    t->width = 1.0 / 16;
    return t;
}

void timeline_free(struct timeline *t) {
    free(t);
}

static void merge(struct slot *into, const struct slot *from) {
    into->completed += from->completed;
    into->failed += from->failed;
    into->tokens += from->tokens;
    for (size_t trace = 0; trace < TRACES; trace++)
        for (size_t bin = 0; bin < BINS; bin++)
            into->bins[trace][bin] += from->bins[trace][bin];
}

static struct slot *slot_at(struct timeline *t, double seconds) {
    while (seconds >= SLOTS * t->width) {
        for (size_t i = 0; i < SLOTS / 2; i++) {
            merge(&t->slots[2 * i + 1], &t->slots[2 * i]);
            t->slots[i] = t->slots[2 * i + 1];
        }
        memset(t->slots + SLOTS / 2, 0, sizeof t->slots / 2);
        t->width *= 2;
    }
    return &t->slots[(size_t)(seconds / t->width)];
}

void timeline_add(struct timeline *t, double first, double end, double tokens,
                  const double ms[TRACES]) {
    struct slot *last = slot_at(t, end);
    last->completed++;
    for (size_t trace = 0; trace < TRACES; trace++) {
        double bin = (log2(ms[trace]) - LOWEST_OCTAVE) * BINS_PER_OCTAVE;
        if (ms[trace] >= 0)
            last->bins[trace][(size_t)MIN(MAX(bin, 0), BINS - 1)]++;
    }
    for (struct slot *slot = slot_at(t, first); slot < last; slot++) {
        double until = (double)(slot + 1 - t->slots) * t->width;
        double part = tokens * (until - first) / (end - first);
        slot->tokens += part;
        tokens -= part;
        first = until;
    }
    last->tokens += tokens;
}

void timeline_add_failure(struct timeline *t, double end) {
    slot_at(t, end)->failed++;
}

static double percentile(const uint32_t *bins, double count, double percent) {
    size_t bin = 0;
    for (uint64_t below = bins[0]; (double)below < count * percent / 100; below += bins[bin])
        bin++;
    return exp2(((double)bin + 0.5) / BINS_PER_OCTAVE + LOWEST_OCTAVE);
}

static json_t *spread_json(const uint32_t *bins) {
    double count = 0;
    for (size_t bin = 0; bin < BINS; bin++)
        count += bins[bin];
    if (count == 0)
        return json_null();
    return json_pack("{s:f,s:f}", "p50", percentile(bins, count, 50), "p99",
                     percentile(bins, count, 99));
}

json_t *timeline_json(const struct timeline *t, double seconds) {
    json_t *rows = json_array();
    /* A sliver at the end joins the row before it, since its rates would be wild. */
    size_t count = (size_t)MIN(MAX(round(seconds / t->width), 1), SLOTS);
    for (size_t i = 0; i < count; i++) {
        struct slot s = t->slots[i];
        if (i + 1 == count && count < SLOTS)
            merge(&s, &t->slots[count]);
        double start = (double)i * t->width, width = i + 1 == count ? seconds - start : t->width;
        json_array_append_new(rows,
                              json_pack("{s:f,s:f,s:f,s:f,s:o,s:o,s:o}", "time_s", start + width,
                                        "request_throughput", s.completed / width, "failure_rate",
                                        s.failed / width, "output_throughput", s.tokens / width,
                                        "ttft_ms", spread_json(s.bins[TRACE_TTFT]), "tpot_ms",
                                        spread_json(s.bins[TRACE_TPOT]), "e2el_ms",
                                        spread_json(s.bins[TRACE_E2E])));
    }
    return rows;
}
