#include "lib/grammar/matcher.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/grammar/masks.h"

/* A walk over the whole of a large vocabulary is about 600,000 units of work.
 * Advancing, which a replay does all at once, also draws on a credit that each token adds to. */
enum { CALL_WORK = 4000000, FULL_CREDIT = 60000000, TOKEN_CREDIT = 5000 };

enum {
    POOL_BYTES = 256 << 20,
    MAX_GRAMMARS = 256, /* past this, those that no matcher uses are dropped */
    /* What one grammar may learn before it starts afresh. */
    LEARNT_BYTES = 32 << 20,
    LEARNT_PLACES = 24000,
};

/* A grammar, and what its matchers have learnt. */
struct entry {
    TAILQ_ENTRY(entry) link;
    LIST_HEAD(, matcher) matchers;
    char *packed;
    size_t len;
    struct grammar grammar;
    struct automaton automaton;
    size_t kept_bytes; /* of the automaton, just after it was compacted */
    size_t bytes;      /* its share of the pool's */
};

struct matcher_pool {
    struct vocabulary vocabulary;
    uint32_t *scratch;
    TAILQ_HEAD(, entry) entries; /* the least recently used first */
    size_t n_entries, n_users;
    size_t bytes; /* that could be freed: all that was learnt, and grammars with no matcher */
};

struct matcher {
    LIST_ENTRY(matcher) link;
    struct matcher_pool *pool;
    struct entry *entry;
    uint32_t place;
    int64_t credit;
    uint64_t work; /* since matcher_take_work */
};

struct matcher_pool *matcher_pool_new(const void *vocabulary, size_t len, uint32_t n_tokens,
                                      struct error *err) {
    struct matcher_pool *pool = xcalloc(1, sizeof *pool);
    if (vocabulary_unpack(vocabulary, len, n_tokens, &pool->vocabulary, err) != ST_OK) {
        free(pool);
        return NULL;
    }
    pool->scratch = xcalloc(pool->vocabulary.n_words, sizeof *pool->scratch);
    pool->n_users = 1;
    TAILQ_INIT(&pool->entries);
    return pool;
}

static void recount(struct matcher_pool *pool, struct entry *e) {
    pool->bytes -= e->bytes;
    e->bytes = automaton_bytes(&e->automaton) - e->kept_bytes;
    if (LIST_EMPTY(&e->matchers))
        e->bytes += e->kept_bytes + 2 * e->len;
    pool->bytes += e->bytes;
}

static void drop(struct matcher_pool *pool, struct entry *e) {
    TAILQ_REMOVE(&pool->entries, e, link);
    pool->n_entries--;
    pool->bytes -= e->bytes;
    automaton_free(&e->automaton);
    grammar_free(&e->grammar);
    free(e->packed);
    free(e);
}

void matcher_pool_free(struct matcher_pool *pool) {
    if (!pool || --pool->n_users > 0)
        return;
    for (struct entry *e = TAILQ_FIRST(&pool->entries), *next; e; e = next) {
        next = TAILQ_NEXT(e, link);
        drop(pool, e);
    }
    vocabulary_free(&pool->vocabulary);
    free(pool->scratch);
    free(pool);
}

static void compact(struct matcher_pool *pool, struct entry *e) {
    struct words places = {0};
    struct matcher *m;
    LIST_FOREACH(m, &e->matchers, link)
        words_push(&places, m->place);
    automaton_compact(&e->automaton, places.at, places.len);
    for (size_t i = 0; i < places.len; i++) {
        m = i ? LIST_NEXT(m, link) : LIST_FIRST(&e->matchers);
        m->place = places.at[i];
    }
    free(places.at);
    e->kept_bytes = automaton_bytes(&e->automaton);
    recount(pool, e);
}

static void trim(struct matcher_pool *pool) {
    for (struct entry *e = TAILQ_FIRST(&pool->entries), *next;
         e && (pool->bytes > POOL_BYTES || pool->n_entries > MAX_GRAMMARS); e = next) {
        next = TAILQ_NEXT(e, link);
        if (LIST_EMPTY(&e->matchers))
            drop(pool, e);
        else if (pool->bytes > POOL_BYTES && e->bytes > 0)
            compact(pool, e);
    }
}

static struct automaton *begin_work(struct matcher *m) {
    struct entry *e = m->entry;
    TAILQ_REMOVE(&m->pool->entries, e, link);
    TAILQ_INSERT_TAIL(&m->pool->entries, e, link);
    e->automaton.work_left = CALL_WORK;
    return &e->automaton;
}

/* May renumber the places of any matcher. */
static enum status end_work(struct matcher *m, struct error *err) {
    struct entry *e = m->entry;
    int64_t left = e->automaton.work_left;
    m->work += (uint64_t)(CALL_WORK - left);
    recount(m->pool, e);
    if (e->bytes > LEARNT_BYTES || e->automaton.n_places > LEARNT_PLACES)
        compact(m->pool, e);
    if (m->pool->bytes > POOL_BYTES)
        trim(m->pool);
    if (left < 0 || m->credit < 0 || e->kept_bytes > LEARNT_BYTES)
        return error_set(err, ST_INVALID,
                         "the answer's grammar is too costly to follow: simplify its patterns, or "
                         "give it fewer alternatives that begin alike");
    return ST_OK;
}

static struct entry *find_entry(struct matcher_pool *pool, const void *packed, size_t len,
                                struct error *err) {
    struct entry *e;
    TAILQ_FOREACH(e, &pool->entries, link)
        if (e->len == len && memcmp(e->packed, packed, len) == 0)
            return e;
    e = xcalloc(1, sizeof *e);
    if (grammar_unpack(packed, len, pool->vocabulary.n_tokens, &e->grammar, err) != ST_OK) {
        free(e);
        return NULL;
    }
    e->packed = xmemdup(packed, len);
    e->len = len;
    automaton_init(&e->automaton, &e->grammar);
    TAILQ_INSERT_TAIL(&pool->entries, e, link);
    pool->n_entries++;
    return e;
}

struct matcher *matcher_new(struct matcher_pool *pool, const void *grammar, size_t len,
                            struct error *err) {
    struct entry *e = find_entry(pool, grammar, len, err);
    if (!e)
        return NULL;
    struct matcher *m = xmalloc(sizeof *m);
    *m = (struct matcher){.pool = pool, .entry = e, .credit = FULL_CREDIT};
    LIST_INSERT_HEAD(&e->matchers, m, link);
    pool->n_users++;
    m->place = automaton_start(begin_work(m));
    if (end_work(m, err) == ST_OK)
        return m;
    matcher_free(m);
    return NULL;
}

void matcher_free(struct matcher *m) {
    if (!m)
        return;
    LIST_REMOVE(m, link);
    if (m->entry->kept_bytes > LEARNT_BYTES)
        compact(m->pool, m->entry);
    recount(m->pool, m->entry);
    trim(m->pool);
    matcher_pool_free(m->pool);
    free(m);
}

enum status matcher_advance(struct matcher *m, uint32_t token, struct error *err) {
    struct automaton *a = begin_work(m);
    m->place = automaton_read(a, m->place, vocabulary_token(&m->pool->vocabulary, token));
    m->credit = MIN(m->credit + TOKEN_CREDIT, FULL_CREDIT) - (CALL_WORK - a->work_left);
    TRY(end_work(m, err));
    if (m->place == PLACE_DEAD)
        return error_set(err, ST_INVALID, "the answer's grammar does not allow token %u", token);
    return ST_OK;
}

enum status matcher_mask(struct matcher *m, uint32_t *mask, struct error *err) {
    const struct vocabulary *v = &m->pool->vocabulary;
    bool any = masks_write(begin_work(m), v, m->place, m->pool->scratch, mask);
    enum status status = end_work(m, err);
    if (status == ST_OK && !any)
        status = error_set(err, ST_INVALID,
                           "the model has no token that the answer's grammar allows next");
    if (status != ST_OK)
        memset(mask, 0xFF, CEIL_DIV((size_t)v->n_tokens, 32) * sizeof *mask);
    return status;
}

uint64_t matcher_take_work(struct matcher *m) {
    uint64_t work = m->work;
    m->work = 0;
    return work;
}
