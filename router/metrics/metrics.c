#include "router/metrics/metrics.h"

#include <inttypes.h>

#include "lib/base/clock.h"

static const double bounds[HISTOGRAM_BOUNDS] = {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
                                                0.1,    0.25,  0.5,    1,     2.5,  5,     10,
                                                20,     40,    80,     160,   640};

static const struct {
    const char *name, *help;
} stages[STAGE_COUNT] = {
    [STAGE_PLAN] = {"request_plan_time_seconds", "Parsing and planning a request."},
    [STAGE_PREPROCESS] = {"preprocess_time_seconds",
                          "Decoding and cutting a picture, with its wait."},
    [STAGE_TILE_QUEUE] = {"tile_queue_time_seconds", "A tile's wait for an encoder."},
    [STAGE_ENCODE] = {"encode_time_seconds", "From sending a batch to its last rows."},
    [STAGE_WORKER_QUEUE] = {"request_queue_time_seconds", "A request's wait at its worker."},
    [STAGE_PREFILL] = {"request_prefill_time_seconds", "From a request's first step to its token."},
    [STAGE_FIRST_TOKEN] = {"time_to_first_token_seconds", "From a request to its first token."},
    [STAGE_NEXT_TOKEN] = {"inter_token_latency_seconds", "From one token to the next."},
    [STAGE_WHOLE] = {"e2e_request_latency_seconds", "From a request to its last token."},
};

void metrics_observe(struct metrics *m, enum stage stage, uint64_t ns) {
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && clock_seconds(ns) > bounds[bucket])
        bucket++;
    m->stages[stage].counts[bucket]++;
    m->stages[stage].sum_ns += ns;
}

static void write_head(struct buf *out, const char *name, const char *type, const char *help) {
    buf_printf(out, "# HELP tessera_%s %s\n# TYPE tessera_%s %s\n", name, help, name, type);
}

static void write_one(struct buf *out, const char *name, const char *type, uint64_t value,
                      const char *help) {
    write_head(out, name, type, help);
    buf_printf(out, "tessera_%s %" PRIu64 "\n", name, value);
}

static void write_labelled(struct buf *out, const char *name, const char *label,
                           const char *const *keys, const uint64_t *values) {
    for (int i = 0; keys[i]; i++)
        buf_printf(out, "tessera_%s{%s=\"%s\"} %" PRIu64 "\n", name, label, keys[i], values[i]);
}

static void write_by_role(struct buf *out, const char *name, const char *type, uint64_t encoders,
                          uint64_t workers, const char *help) {
    write_head(out, name, type, help);
    write_labelled(out, name, "role", (const char *[]){"encoder", "worker", NULL},
                   (uint64_t[]){encoders, workers});
}

static void write_histogram(struct buf *out, const char *name, const struct histogram *h) {
    uint64_t count = 0;
    for (int i = 0; i < HISTOGRAM_BOUNDS; i++) {
        count += h->counts[i];
        buf_printf(out, "tessera_%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, bounds[i], count);
    }
    count += h->counts[HISTOGRAM_BOUNDS];
    buf_printf(out, "tessera_%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    buf_printf(out, "tessera_%s_sum %.6f\n", name, clock_seconds(h->sum_ns));
    buf_printf(out, "tessera_%s_count %" PRIu64 "\n", name, count);
}

static void write_gauges(const struct gauges *g, struct buf *out) {
    const char *type = "gauge";
    write_one(out, "num_requests_running", type, g->requests_running, "Running on workers.");
    write_one(out, "num_requests_waiting", type, g->requests_waiting,
              "Waiting at or for a worker.");
    write_one(out, "num_requests_paused", type, g->requests_paused, "Held for a slow reader.");
    write_one(out, "num_requests_open", type, g->requests_open, "In this router, at any stage.");
    write_one(out, "http_connections", type, g->connections, "Open HTTP connections.");
    write_one(out, "kv_pages_used", type, g->kv_pages_used, "KV pages held by live requests.");
    write_one(out, "kv_pages", type, g->kv_pages, "KV pages of all workers.");
    write_head(out, "kv_cache_usage_perc", type, "The share of KV pages in use, from 0 to 1.");
    buf_printf(out, "tessera_kv_cache_usage_perc %g\n",
               g->kv_pages ? (double)g->kv_pages_used / (double)g->kv_pages : 0);
    write_one(out, "tile_queue_depth", type, g->tile_queue_depth, "Tiles waiting for an encoder.");
    write_one(out, "worker_queue_depth", type, g->worker_queue_depth,
              "This router's requests that wait for a worker, or for their turn at one.");
    write_by_role(out, "members", type, g->encoders, g->workers, "Ready members.");
    write_head(out, "router_memory_bytes", type, "Held against each of the router's budgets.");
    write_labelled(out, "router_memory_bytes", "budget",
                   (const char *[]){"body", "pixel", "embedding", NULL},
                   (uint64_t[]){g->body_bytes, g->pixel_bytes, g->embedding_bytes});
}

static void write_faults(const struct metrics *m, struct buf *out) {
    const char *type = "counter";
    write_one(out, "request_migrations_total", type, m->migrations, "Moves to another worker.");
    write_one(out, "request_stream_migrations_total", type, m->stream_migrations,
              "Those of them that came after the first token.");
    write_one(out, "encoder_tiles_retried_total", type, m->tiles_retried,
              "Tiles taken back from a lost encoder.");
    write_one(out, "encoder_tiles_remade_total", type, m->tiles_remade,
              "Tiles made again because their rows were gone.");
    write_by_role(out, "request_isolations_total", type, m->encoders.isolations,
                  m->workers.isolations, "Requests to be tried alone after two deaths.");
    write_by_role(out, "members_lost_total", type, m->encoders.lost, m->workers.lost,
                  "Members that left without notice.");
    write_one(out, "members_refused_total", type, m->members_refused,
              "Members turned away for their model or capacity.");
}

static void write_caches(const struct metrics *m, const struct gauges *g, struct buf *out) {
    const char *type = "counter";
    write_one(out, "prefix_cache_queries_total", type, m->prefix_queries,
              "Prompt tokens looked up in workers' prefix caches.");
    write_one(out, "prefix_cache_hits_total", type, m->prefix_hits, "Those that were found.");
    write_one(out, "embedding_cache_queries_total", type, m->embedding_queries,
              "Tiles looked up in the embedding cache.");
    write_one(out, "embedding_cache_hits_total", type, m->embedding_hits,
              "Those that were there, or already being encoded.");
    write_one(out, "embedding_cache_bytes", "gauge", g->embedding_cache_bytes,
              "Held by the embedding cache.");
    write_one(out, "pictures_decoded_total", type, m->pictures_decoded, "Image files decoded.");
    write_one(out, "tiles_sent_total", type, m->tiles_sent, "Tiles whose rows went to a worker.");
}

static void write_counters(const struct metrics *m, struct buf *out) {
    const char *type = "counter";
    write_one(out, "prompt_tokens_total", type, m->prompt_tokens, "Prompt tokens prefilled.");
    write_one(out, "generation_tokens_total", type, m->generation_tokens, "Tokens generated.");
    write_head(out, "request_success_total", type, "Generations that ended with no error.");
    write_labelled(out, "request_success_total", "finished_reason",
                   (const char *[]){"stop", "length", "abort", NULL}, m->outcomes);
    write_head(out, "request_errors_total", type, "Requests that were refused or failed.");
    write_labelled(out, "request_errors_total", "cause",
                   (const char *[]){"invalid", "unauthorized", "not_found", "too_large",
                                    "overloaded", "unavailable", "internal", NULL},
                   m->errors);
    write_one(out, "num_preemptions_total", type, m->preemptions, "Sequences preempted.");
    write_one(out, "engine_steps_total", type, m->steps, "Steps that workers ran.");
    write_one(out, "encoder_tiles_total", type, m->encoder_tiles, "Tiles encoded.");
    write_one(out, "encoder_batches_total", type, m->encoder_batches, "Batches encoded.");
    write_one(out, "expert_blocks_total", type, m->expert_blocks, "Expert layers run.");
    write_one(out, "experts_touched_total", type, m->experts_touched,
              "Distinct experts in each expert layer run, summed.");
    write_head(out, "busy_seconds_total", type, "Time that members spent computing.");
    buf_printf(out,
               "tessera_busy_seconds_total{role=\"encoder\"} %.6f\n"
               "tessera_busy_seconds_total{role=\"worker\"} %.6f\n",
               (double)m->encoders.busy_us / 1e6, (double)m->workers.busy_us / 1e6);
}

void metrics_write(const struct metrics *m, const struct gauges *g, struct buf *out) {
    write_gauges(g, out);
    write_counters(m, out);
    write_faults(m, out);
    write_caches(m, g, out);
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        write_head(out, stages[stage].name, "histogram", stages[stage].help);
        write_histogram(out, stages[stage].name, &m->stages[stage]);
    }
}
