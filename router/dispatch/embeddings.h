/* embeddings.h: the rows of tiles, from before they are encoded until they are evicted. No I/O.
 *
 * An embedding lives as long as it has a reader. A whole one is also cached if it fits, and then
 * outlives its readers until it is the least recently used. The rest are only passing through, and
 * their bytes are the caller's to bound. With a capacity of 0 only what has a reader is found. */
#pragma once

#include <sys/queue.h>

#include "router/dispatch/rows.h"

enum { EMBEDDING_OVERHEAD_BYTES = 256 }; /* counted for each that is cached, beside its rows */

/* Starts as {0}. */
struct reader {
    LIST_ENTRY(reader) entry;
    struct embedding *embedding; /* or NULL */
};

struct embedding {
    struct digest key;            /* first, for the tree */
    TAILQ_ENTRY(embedding) entry; /* while it has no reader */
    LIST_HEAD(, reader) readers;
    struct reader *maker; /* the caller's: which reader has the tile */
    struct row_run *runs; /* what has come, in order */
    uint32_t n_runs, rows;
    uint64_t bytes;
    bool whole, cached;
};

struct embeddings {
    uint64_t capacity, cached_bytes, idle_bytes, passing_bytes;
    void *tree;
    struct memo *keys;            /* by content */
    TAILQ_HEAD(, embedding) idle; /* oldest first */
};

void embeddings_init(struct embeddings *c, uint64_t capacity);
/* With no reader left. */
void embeddings_free(struct embeddings *c);

/* Each gives NULL for a miss. What is found may not be whole yet. */
struct embedding *embeddings_find(const struct embeddings *c, const struct digest *key);
struct embedding *embeddings_recall(struct embeddings *c, const struct digest *content);
/* Notes, for embeddings_recall, that a span with this content was cut into that tile. */
void embeddings_remember(struct embeddings *c, const struct digest *content,
                         const struct digest *key);

/* After a miss: an embedding with no rows yet, which counts as `room` bytes until it is whole. */
void embeddings_add(struct embeddings *c, const struct digest *key, uint32_t rows, uint64_t room,
                    struct reader *first);
void embeddings_hold(struct embeddings *c, struct embedding *e, struct reader *reader);
void embeddings_release(struct embeddings *c, struct reader *reader);
/* Takes the run's data. Runs come in order, and one from row 0 starts the embedding afresh. */
void embeddings_put(struct embeddings *c, struct embedding *e, struct row_run run);
