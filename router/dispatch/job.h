/* job.h: what the dispatcher is given for one generation, and what it asks of its caller. */
#pragma once

#include "lib/base/digest.h"
#include "proto/link.h"
#include "router/metrics/metrics.h"
#include "router/prompt/prompt.h"

/* Where a job's time went. Each is the longest wait of any of its pictures or tiles. */
struct job_report {
    uint64_t preprocess_ns, tile_queue_ns, encode_ns;
    uint32_t attempts;
    uint32_t cached_tiles; /* found in the embedding cache, or already on their way there */
};

/* Embeddings that came with a request, in place of pictures. */
struct given_rows {
    Pb__RowType type;
    size_t row_bytes;
    uint8_t *data;
    uint32_t *first_rows; /* of each span */
};

struct dispatch_actions;

/* The owner keeps all of it alive and unchanged until the job ends. */
struct job_spec {
    void *owner;
    const struct prompt *prompt;
    const struct dispatch_actions *actions; /* all but `send`; NULL for the dispatcher's own */
    /* All but the key, the tokens, their positions and the spans, which the dispatcher fills in. */
    const Pb__Submit *settings;
    struct job_report *report;
    const struct given_rows *given; /* NULL if the spans are tiles */
    bool encode_only; /* the rows go to the owner, and nothing to a worker; there must be a tile */
    const struct digest *contents; /* of each span: the same only for the same rows and salt */
    bool open_ended; /* max_tokens is not the client's, so a shorter context may end it sooner */
    const Pb__Vocabulary *vocabulary; /* with a grammar; the same for all of a dispatcher's jobs */
};

/* One picture being cut. */
struct cut;

struct cut_tile {
    struct image image;
    struct digest key; /* the same only for the same pixels and salt; unread if nothing is cached */
};

/* An action returns at once, and calls nothing of the dispatcher's but dispatch_pause. */
struct dispatch_actions {
    /* The message is borrowed for the call. */
    void (*send)(void *link, const Pb__Message *message);
    /* Must be answered with dispatch_cut_done, even if the job ends first. */
    void (*cut)(void *owner, uint32_t picture, struct cut *cut);
    /* Each token once and in order, whatever befalls the workers. False ends the job. */
    bool (*token)(void *owner, const Pb__Output *output);
    /* For a job with a readout, in place of tokens: once, with a logit for each of its rows. */
    void (*readout)(void *owner, const Pb__Output *output);
    /* For an encode_only job: each span once, its pieces in order. Borrowed for the call. */
    void (*rows)(void *owner, const Pb__Rows *rows);
    /* Once for each job, which no longer exists. `failure` is NULL if it ran to its end or its
     * owner stopped it. */
    void (*end)(void *owner, const struct error *failure);
};

struct dispatch_config {
    struct dispatch_actions actions;
    struct metrics *metrics;
    bool cross_request_batching;
    bool affinity;     /* workers keep prefixes, so conversations go back to them */
    uint32_t max_cuts; /* at once */
    uint64_t pixel_memory, embedding_memory, embedding_cache_bytes;
    uint64_t pool_wait_ns, queue_wait_ns;
};
