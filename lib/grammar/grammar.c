#include "lib/grammar/grammar.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed grammars are little-endian");

enum { VERSION = 1 };

struct header {
    uint32_t version, n_states, n_edges;
};

void grammar_pack(const struct grammar *g, struct buf *out) {
    buf_append(out, &(struct header){VERSION, g->n_states, g->n_edges}, sizeof(struct header));
    buf_append(out, g->states, g->n_states * sizeof *g->states);
    buf_append(out, g->edges, g->n_edges * sizeof *g->edges);
}

bool grammar_names(const struct grammar *g, uint32_t token) {
    for (uint32_t i = 0; i < g->n_named; i++)
        if (g->named[i] == token)
            return true;
    return false;
}

static bool name_token(struct grammar *g, uint32_t token) {
    if (grammar_names(g, token))
        return true;
    if (g->n_named == GRAMMAR_MAX_NAMED)
        return false;
    g->named[g->n_named++] = token;
    return true;
}

static bool take_edge(struct grammar *g, const struct grammar_edge *e, uint32_t n_tokens) {
    if (e->kind > EDGE_RETURN || e->counts > 1 || e->target >= g->n_states || e->low > e->high)
        return false;
    if (e->kind == EDGE_CALL)
        return e->value < g->n_states && e->least <= e->most;
    return e->kind != EDGE_TOKEN || (e->value < n_tokens && name_token(g, e->value));
}

static enum status check(struct grammar *g, uint32_t n_tokens, struct error *err) {
    for (uint32_t i = 0; i < g->n_states; i++) {
        const struct grammar_state *s = &g->states[i];
        if ((uint64_t)s->first_edge + s->n_edges > g->n_edges)
            return error_set(err, ST_INVALID, "the grammar's state %u is malformed", i);
        g->max_reserve = MAX(g->max_reserve, s->reserve);
    }
    for (uint32_t i = 0; i < g->n_edges; i++)
        if (!take_edge(g, &g->edges[i], n_tokens))
            return error_set(err, ST_INVALID, "the grammar's edge %u is malformed", i);
    return ST_OK;
}

enum status grammar_unpack(const void *packed, size_t len, uint32_t n_tokens, struct grammar *g,
                           struct error *err) {
    *g = (struct grammar){0};
    struct header h;
    if (len < sizeof h)
        return error_set(err, ST_INVALID, "the grammar is cut short");
    memcpy(&h, packed, sizeof h);
    if (h.version != VERSION)
        return error_set(err, ST_INVALID, "the grammar has version %u, and this release reads %d",
                         h.version, VERSION);
    size_t state_bytes = h.n_states * sizeof *g->states, edge_bytes = h.n_edges * sizeof *g->edges;
    if (h.n_states == 0 || h.n_states > GRAMMAR_MAX_STATES || h.n_edges > GRAMMAR_MAX_EDGES ||
        len != sizeof h + state_bytes + edge_bytes)
        return error_set(err, ST_INVALID,
                         "a grammar of %zu bytes cannot have %u states and %u edges", len,
                         h.n_states, h.n_edges);
    const char *body = (const char *)packed + sizeof h;
    *g = (struct grammar){.states = xmemdup(body, state_bytes),
                          .edges = xmemdup(body + state_bytes, edge_bytes),
                          .n_states = h.n_states,
                          .n_edges = h.n_edges};
    enum status status = check(g, n_tokens, err);
    if (status != ST_OK)
        grammar_free(g);
    return status;
}

void grammar_free(struct grammar *g) {
    free(g->states);
    free(g->edges);
    *g = (struct grammar){0};
}
