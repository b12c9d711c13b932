#include "router/dispatch/embeddings.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/cache/memo.h"

enum { FEWEST_SPANS = 256, MOST_SPANS = 1 << 16 }; /* remembered, in up to 10 MiB */

static int compare(const void *a, const void *b) {
    return memcmp(a, b, sizeof(struct digest));
}

void embeddings_init(struct embeddings *c, uint64_t capacity) {
    size_t spans = MIN(MOST_SPANS, capacity / EMBEDDING_OVERHEAD_BYTES + FEWEST_SPANS);
    *c = (struct embeddings){.capacity = capacity,
                             .keys = memo_new(sizeof(struct digest), sizeof(struct digest), spans)};
    TAILQ_INIT(&c->idle);
}

static void drop_runs(struct embedding *e) {
    while (e->n_runs)
        free(e->runs[--e->n_runs].data);
}

static void destroy(void *embedding) {
    struct embedding *e = embedding;
    drop_runs(e);
    free(e->runs);
    free(e);
}

void embeddings_free(struct embeddings *c) {
    tdestroy(c->tree, destroy);
    memo_free(c->keys);
}

struct embedding *embeddings_find(const struct embeddings *c, const struct digest *key) {
    struct embedding **found = tfind(key, &c->tree, compare);
    return found ? *found : NULL;
}

struct embedding *embeddings_recall(struct embeddings *c, const struct digest *content) {
    const struct digest *key = memo_get(c->keys, content);
    return key ? embeddings_find(c, key) : NULL;
}

void embeddings_remember(struct embeddings *c, const struct digest *content,
                         const struct digest *key) {
    memo_put(c->keys, content, key);
}

static uint64_t cost(const struct embedding *e) {
    return e->bytes + EMBEDDING_OVERHEAD_BYTES;
}

static void end_idleness(struct embeddings *c, struct embedding *e) {
    TAILQ_REMOVE(&c->idle, e, entry);
    c->idle_bytes -= cost(e);
}

static void discard(struct embeddings *c, struct embedding *e) {
    tdelete(e, &c->tree, compare);
    destroy(e);
}

/* Evicts nothing unless that makes enough room. */
static void try_to_cache(struct embeddings *c, struct embedding *e) {
    if (!e->whole || e->cached || c->cached_bytes - c->idle_bytes + cost(e) > c->capacity)
        return;
    for (struct embedding *oldest = TAILQ_FIRST(&c->idle), *next;
         c->cached_bytes + cost(e) > c->capacity; oldest = next) {
        next = TAILQ_NEXT(oldest, entry);
        end_idleness(c, oldest);
        c->cached_bytes -= cost(oldest);
        discard(c, oldest);
    }
    c->passing_bytes -= e->bytes;
    c->cached_bytes += cost(e);
    e->cached = true;
}

void embeddings_hold(struct embeddings *c, struct embedding *e, struct reader *reader) {
    if (e->cached && LIST_EMPTY(&e->readers))
        end_idleness(c, e);
    LIST_INSERT_HEAD(&e->readers, reader, entry);
    reader->embedding = e;
}

void embeddings_add(struct embeddings *c, const struct digest *key, uint32_t rows, uint64_t room,
                    struct reader *first) {
    struct embedding *e = xmalloc(sizeof *e);
    *e = (struct embedding){.key = *key, .rows = rows, .bytes = room};
    c->passing_bytes += room;
    if (!tsearch(e, &c->tree, compare))
        abort(); /* as xmalloc does */
    embeddings_hold(c, e, first);
}

void embeddings_release(struct embeddings *c, struct reader *reader) {
    struct embedding *e = reader->embedding;
    LIST_REMOVE(reader, entry);
    reader->embedding = NULL;
    if (!LIST_EMPTY(&e->readers))
        return;
    try_to_cache(c, e);
    if (e->cached) {
        TAILQ_INSERT_TAIL(&c->idle, e, entry);
        c->idle_bytes += cost(e);
    } else {
        c->passing_bytes -= e->bytes;
        discard(c, e);
    }
}

void embeddings_put(struct embeddings *c, struct embedding *e, struct row_run run) {
    if (run.first_row == 0)
        drop_runs(e);
    e->runs = xrealloc(e->runs, e->n_runs + 1, sizeof run);
    e->runs[e->n_runs++] = run;
    if (run.first_row + run.count < e->rows)
        return;
    c->passing_bytes += e->rows * run.row_bytes - e->bytes;
    e->bytes = e->rows * run.row_bytes;
    e->whole = true;
    try_to_cache(c, e);
}
