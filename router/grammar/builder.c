#include "router/grammar/builder.h"

#include <stdlib.h>

#include "lib/base/mem.h"

enum { STATE_WORK = 16, EDGE_WORK = 48 };

void builder_init(struct builder *b, struct effort *effort) {
    *b = (struct builder){.effort = effort};
    words_push(&b->reserves, 0);
    b->end = builder_state(b);
    builder_edge(b, b->end, (struct grammar_edge){.kind = EDGE_RETURN});
}

void builder_free(struct builder *b) {
    free(b->reserves.at);
    free(b->sources.at);
    free(b->edges);
}

static bool has_room(struct builder *b, size_t used, size_t limit, uint64_t work) {
    if (used == limit)
        effort_fail(b->effort, "is too large: its grammar would have over %zu parts", limit);
    return effort_spend(b->effort, work);
}

uint32_t builder_state(struct builder *b) {
    if (!has_room(b, b->reserves.len, GRAMMAR_MAX_STATES, STATE_WORK))
        return 0;
    words_push(&b->reserves, 0);
    return (uint32_t)b->reserves.len - 1;
}

void builder_reserve(struct builder *b, uint32_t state, uint32_t reserve) {
    if (effort_ok(b->effort))
        b->reserves.at[state] = reserve;
}

void builder_edge(struct builder *b, uint32_t from, struct grammar_edge edge) {
    if (!has_room(b, b->sources.len, GRAMMAR_MAX_EDGES, EDGE_WORK))
        return;
    b->edges = xgrow(b->edges, &b->edges_capacity, b->sources.len + 1, sizeof edge);
    b->edges[b->sources.len] = edge;
    words_push(&b->sources, from);
}

void builder_skip(struct builder *b, uint32_t from, uint32_t to) {
    builder_edge(b, from, (struct grammar_edge){.kind = EDGE_SKIP, .target = to});
}

void builder_range(struct builder *b, uint32_t from, uint8_t low, uint8_t high, uint32_t to) {
    builder_edge(b, from,
                 (struct grammar_edge){.kind = EDGE_BYTES, .low = low, .high = high, .target = to});
}

static uint32_t extend(struct builder *b, uint32_t from, struct grammar_edge edge) {
    edge.target = builder_state(b);
    builder_edge(b, from, edge);
    return edge.target;
}

uint32_t builder_text(struct builder *b, uint32_t from, const char *text) {
    if (!*text)
        return extend(b, from, (struct grammar_edge){.kind = EDGE_SKIP});
    for (const uint8_t *c = (const uint8_t *)text; *c && effort_ok(b->effort); c++)
        from = extend(b, from, (struct grammar_edge){.kind = EDGE_BYTES, .low = *c, .high = *c});
    return from;
}

uint32_t builder_token(struct builder *b, uint32_t from, uint32_t token) {
    return extend(b, from, (struct grammar_edge){.kind = EDGE_TOKEN, .value = token});
}

uint32_t builder_call(struct builder *b, uint32_t from, uint32_t rule) {
    return builder_call_counted(b, from, rule, 0, GRAMMAR_UNBOUNDED);
}

uint32_t builder_call_counted(struct builder *b, uint32_t from, uint32_t rule, uint32_t least,
                              uint32_t most) {
    if (!effort_ok(b->effort) || least > most || most < b->reserves.at[rule])
        return builder_state(b);
    return extend(
        b, from,
        (struct grammar_edge){.kind = EDGE_CALL, .value = rule, .least = least, .most = most});
}

/* A list of edges for each state, linked through numbers that count from 1. */
struct lists {
    uint32_t *first, *next;
};

static struct lists lists_new(size_t n_states, size_t n_links) {
    return (struct lists){xcalloc(n_states, sizeof(uint32_t)), xcalloc(n_links, sizeof(uint32_t))};
}

static void lists_add(struct lists *l, uint32_t state, size_t link) {
    l->next[link] = l->first[state];
    l->first[state] = (uint32_t)link + 1;
}

static void lists_free(struct lists *l) {
    free(l->first);
    free(l->next);
}

static bool is_useful(const struct grammar_edge *e, const bool *ends) {
    return e->kind == EDGE_RETURN || (ends[e->target] && (e->kind != EDGE_CALL || ends[e->value]));
}

/* Which states can get to a return. */
static bool *find_ends(const struct builder *b) {
    bool *ends = xcalloc(b->reserves.len, sizeof *ends);
    struct lists waiting = lists_new(b->reserves.len, 2 * b->sources.len);
    struct words todo = {0};
    for (size_t i = 0; i < b->sources.len; i++) {
        lists_add(&waiting, b->edges[i].target, 2 * i);
        if (b->edges[i].kind == EDGE_CALL)
            lists_add(&waiting, b->edges[i].value, 2 * i + 1);
        if (b->edges[i].kind == EDGE_RETURN)
            words_push(&todo, (uint32_t)i);
    }
    while (todo.len) {
        uint32_t edge = todo.at[--todo.len], state = b->sources.at[edge];
        if (ends[state] || !is_useful(&b->edges[edge], ends))
            continue;
        ends[state] = true;
        for (uint32_t link = waiting.first[state]; link; link = waiting.next[link - 1])
            words_push(&todo, (link - 1) / 2);
    }
    free(todo.at);
    lists_free(&waiting);
    return ends;
}

/* The states that are kept, in the order they are reached. */
struct numbering {
    struct words order;
    uint32_t *numbers; /* + 1 */
};

static uint32_t renumber(struct numbering *n, uint32_t state) {
    if (!n->numbers[state]) {
        words_push(&n->order, state);
        n->numbers[state] = (uint32_t)n->order.len;
    }
    return n->numbers[state] - 1;
}

static void pack_useful(const struct builder *b, const bool *ends, struct buf *out) {
    struct lists leaving = lists_new(b->reserves.len, b->sources.len);
    for (size_t i = 0; i < b->sources.len; i++)
        if (is_useful(&b->edges[i], ends))
            lists_add(&leaving, b->sources.at[i], i);
    struct grammar g = {.states = xcalloc(b->reserves.len, sizeof *g.states),
                        .edges = xcalloc(b->sources.len, sizeof *g.edges)};
    struct numbering n = {.numbers = xcalloc(b->reserves.len, sizeof *n.numbers)};
    for (renumber(&n, 0); g.n_states < n.order.len; g.n_states++) {
        uint32_t state = n.order.at[g.n_states], first = g.n_edges;
        for (uint32_t link = leaving.first[state]; link; link = leaving.next[link - 1]) {
            struct grammar_edge e = b->edges[link - 1];
            e.target = renumber(&n, e.target);
            if (e.kind == EDGE_CALL)
                e.value = renumber(&n, e.value);
            g.edges[g.n_edges++] = e;
        }
        g.states[g.n_states] =
            (struct grammar_state){first, g.n_edges - first, b->reserves.at[state]};
    }
    grammar_pack(&g, out);
    grammar_free(&g);
    free(n.order.at);
    free(n.numbers);
    lists_free(&leaving);
}

void builder_finish(struct builder *b, struct buf *out) {
    if (!effort_ok(b->effort))
        return;
    bool *ends = find_ends(b);
    if (ends[0])
        pack_useful(b, ends, out);
    else
        effort_fail(b->effort, "allows no answer: nothing meets all of its conditions");
    free(ends);
}
