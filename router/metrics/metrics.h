/* metrics.h: the cluster's counters and histograms as plain data, and their Prometheus page.
 * Starts as {0}. Loop thread only. */
#pragma once

#include <stdint.h>

#include "lib/base/buf.h"

enum stage {
    STAGE_PLAN,       /* a request, from its last byte to its token ids */
    STAGE_PREPROCESS, /* a picture, from being asked for to its tiles */
    STAGE_TILE_QUEUE, /* a tile */
    STAGE_ENCODE,     /* a batch */
    STAGE_WORKER_QUEUE,
    STAGE_PREFILL,
    STAGE_FIRST_TOKEN,
    STAGE_NEXT_TOKEN,
    STAGE_WHOLE,
    STAGE_COUNT,
};

enum error_cause {
    CAUSE_INVALID,
    CAUSE_UNAUTHORIZED,
    CAUSE_NOT_FOUND,
    CAUSE_TOO_LARGE,
    CAUSE_OVERLOADED,
    CAUSE_UNAVAILABLE,
    CAUSE_INTERNAL,
    CAUSE_COUNT,
};

enum outcome { OUTCOME_STOP, OUTCOME_LENGTH, OUTCOME_ABORT, OUTCOME_COUNT };

enum { HISTOGRAM_BOUNDS = 19 };

struct histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1]; /* not cumulative */
    uint64_t sum_ns;
};

struct pool_counters {
    uint64_t busy_us; /* from members' reports */
    uint64_t lost, isolations;
};

struct metrics {
    uint64_t prompt_tokens, generation_tokens;
    uint64_t outcomes[OUTCOME_COUNT], errors[CAUSE_COUNT];
    uint64_t encoder_tiles, encoder_batches, tiles_retried, tiles_remade;
    uint64_t prefix_queries, prefix_hits, embedding_queries, embedding_hits;
    uint64_t pictures_decoded, tiles_sent;
    uint64_t migrations, stream_migrations;
    struct pool_counters encoders, workers;
    _Atomic uint64_t members_refused; /* also written by the listener's threads */
    /* Summed from members' reports. */
    uint64_t preemptions, steps, expert_blocks, experts_touched;
    struct histogram stages[STAGE_COUNT];
};

/* Gathered when the page is asked for. */
struct gauges {
    uint64_t requests_running, requests_waiting, requests_paused, requests_open, connections;
    uint64_t kv_pages_used, kv_pages;
    uint64_t tile_queue_depth, worker_queue_depth, encoders, workers;
    uint64_t body_bytes, pixel_bytes, embedding_bytes, embedding_cache_bytes;
};

void metrics_observe(struct metrics *m, enum stage stage, uint64_t ns);
void metrics_write(const struct metrics *m, const struct gauges *g, struct buf *out);
