#include "lib/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { NODE_WORK = 12, PLACE_WORK = 100, EMPTY_LIST = 0, BLUR_LEVELS = 64 };

/* No list begins with this. */
#define THREAD_TAG UINT32_MAX

struct thread {
    uint32_t tag, state;
    uint32_t need, room; /* how many more edges the rule must count, and may */
    uint32_t callers;
};

struct call {
    uint32_t rule, least, most, caller;
};

static uint32_t add_node(struct automaton *a, const uint32_t *key, size_t len) {
    uint32_t node = interner_add(&a->nodes, key, len);
    if (node == a->notes.len) {
        words_push(&a->notes, 0);
        words_push(&a->blurred, EMPTY_LIST);
    }
    a->work_left -= NODE_WORK + (int64_t)len / 2;
    return node;
}

static uint32_t add_thread(struct automaton *a, struct thread t) {
    return add_node(a, (uint32_t[]){THREAD_TAG, t.state, t.need, t.room, t.callers}, 5);
}

static struct thread thread_of(const struct automaton *a, uint32_t node) {
    struct thread t;
    memcpy(&t, interner_key(&a->nodes, node, NULL), sizeof t);
    return t;
}

static void append_list(struct automaton *a, struct words *to, uint32_t list) {
    size_t len;
    const uint32_t *threads = interner_key(&a->nodes, list, &len);
    words_append(to, threads, len);
    a->work_left -= (int64_t)len;
}

/* Charges for looking at them. */
static const struct grammar_edge *edges_of(struct automaton *a, struct thread t,
                                           const struct grammar_edge **end) {
    const struct grammar_state *s = &a->grammar->states[t.state];
    *end = a->grammar->edges + s->first_edge + s->n_edges;
    a->work_left -= 2 + s->n_edges;
    return a->work_left < 0 ? *end : *end - s->n_edges;
}

static bool reads_tokens(struct automaton *a, uint32_t list) {
    size_t len;
    const uint32_t *threads = interner_key(&a->nodes, list, &len);
    for (size_t i = 0; i < len; i++)
        for (const struct grammar_edge *end, *e = edges_of(a, thread_of(a, threads[i]), &end);
             e < end; e++)
            if (e->kind == EDGE_TOKEN || e->kind == EDGE_OTHER_TOKEN)
                return true;
    return false;
}

static uint32_t add_place(struct automaton *a, uint32_t list, bool tokens) {
    a->places = xgrow(a->places, &a->places_capacity, a->n_places + 1, sizeof *a->places);
    a->next = xgrow(a->next, &a->next_capacity, a->n_places + 1, sizeof *a->next);
    struct place *p = &a->places[a->n_places];
    *p = (struct place){.threads = list, .reads_tokens = tokens, .likeness = PLACE_UNKNOWN};
    memset(p->after_char, 0xFF, sizeof p->after_char);
    memset(a->next[a->n_places], list == EMPTY_LIST ? PLACE_DEAD : 0xFF, sizeof *a->next);
    a->work_left -= PLACE_WORK;
    return a->notes.at[list] = a->n_places++;
}

static uint32_t place_of(struct automaton *a, uint32_t list) {
    if (a->n_places >= PLACE_UNKNOWN - 1)
        a->work_left = -1;
    if (a->work_left < 0)
        return PLACE_DEAD;
    if (list == EMPTY_LIST || a->notes.at[list])
        return a->notes.at[list];
    bool tokens = reads_tokens(a, list);
    return a->work_left < 0 ? PLACE_DEAD : add_place(a, list, tokens);
}

/* Moves the thread along the edge, if its counts allow that. */
static bool take(const struct automaton *a, struct thread *t, const struct grammar_edge *e) {
    if (e->counts && t->room == 0)
        return false;
    t->need -= e->counts && t->need > 0;
    t->room -= e->counts && t->room != GRAMMAR_UNBOUNDED;
    t->state = e->target;
    return t->room >= a->grammar->states[t->state].reserve;
}

static void follow(struct automaton *a, struct thread t, const struct grammar_edge *e) {
    if (take(a, &t, e))
        words_push(&a->pending, add_thread(a, t));
}

static void note_call(struct automaton *a, struct thread t, const struct grammar_edge *e) {
    if (!take(a, &t, e) || e->most < a->grammar->states[e->value].reserve)
        return;
    a->calls = xgrow(a->calls, &a->calls_capacity, a->n_calls + 1, sizeof *a->calls);
    a->calls[a->n_calls++] = (struct call){e->value, e->least, e->most, add_thread(a, t)};
}

static void visit(struct automaton *a, uint32_t node) {
    struct thread t = thread_of(a, node);
    bool reads = false;
    for (const struct grammar_edge *end, *e = edges_of(a, t, &end); e < end && a->work_left >= 0;
         e++) {
        if (e->kind == EDGE_SKIP)
            follow(a, t, e);
        else if (e->kind == EDGE_CALL)
            note_call(a, t, e);
        else if (e->kind != EDGE_RETURN)
            reads = true;
        else if (t.need == 0)
            append_list(a, &a->pending, t.callers);
    }
    if (reads)
        words_push(&a->found, node);
}

static int compare_calls(const void *left, const void *right) {
    return memcmp(left, right, sizeof(struct call));
}

/* Starts one thread for each rule that was called with the same bounds. */
static void make_calls(struct automaton *a) {
    if (a->n_calls > 1)
        qsort(a->calls, a->n_calls, sizeof *a->calls, compare_calls);
    a->work_left -= NODE_WORK * (int64_t)a->n_calls;
    for (size_t i = 0; i < a->n_calls;) {
        const struct call *c = &a->calls[i];
        a->list.len = 0;
        for (; i < a->n_calls && memcmp(c, &a->calls[i], offsetof(struct call, caller)) == 0; i++)
            words_push(&a->list, a->calls[i].caller);
        struct thread t = {.state = c->rule, .need = c->least, .room = c->most};
        t.callers = add_node(a, a->list.at, a->list.len);
        words_push(&a->pending, add_thread(a, t));
    }
    a->n_calls = 0;
}

/* The place of the pending threads, and of all that they reach without reading. */
static uint32_t settle(struct automaton *a) {
    a->visit++;
    a->found.len = 0;
    while (a->pending.len && a->work_left >= 0) {
        uint32_t node = a->pending.at[--a->pending.len];
        if (a->notes.at[node] != a->visit) {
            a->notes.at[node] = a->visit;
            visit(a, node);
        }
        if (a->pending.len == 0)
            make_calls(a);
    }
    a->pending.len = a->n_calls = 0;
    if (a->found.len == 0 || a->work_left < 0)
        return PLACE_DEAD;
    words_sort_distinct(&a->found);
    a->work_left -= NODE_WORK * (int64_t)a->found.len;
    return place_of(a, add_node(a, a->found.at, a->found.len));
}

static uint32_t place_of_thread(struct automaton *a, struct thread t) {
    words_push(&a->pending, add_thread(a, t));
    return settle(a);
}

uint32_t automaton_start(struct automaton *a) {
    return place_of_thread(a, (struct thread){.room = GRAMMAR_UNBOUNDED, .callers = EMPTY_LIST});
}

/* Leaves the place's threads in a->list. */
static void open_place(struct automaton *a, uint32_t place) {
    a->list.len = 0;
    append_list(a, &a->list, a->places[place].threads);
}

/* The answer holds for every byte that the same edges read, so all of those are learnt at once. */
uint32_t automaton_learn(struct automaton *a, uint32_t place, uint8_t byte) {
    if (a->work_left < 0)
        return PLACE_DEAD;
    int low = 0, high = UINT8_MAX;
    open_place(a, place);
    for (size_t i = 0; i < a->list.len; i++) {
        struct thread t = thread_of(a, a->list.at[i]);
        for (const struct grammar_edge *end, *e = edges_of(a, t, &end); e < end; e++) {
            if (e->kind != EDGE_BYTES)
                continue;
            if (e->high < byte) {
                low = MAX(low, e->high + 1);
            } else if (e->low > byte) {
                high = MIN(high, e->low - 1);
            } else {
                low = MAX(low, e->low);
                high = MIN(high, e->high);
                follow(a, t, e);
            }
        }
    }
    uint32_t next = settle(a);
    for (int b = low; b <= high && a->work_left >= 0; b++)
        a->next[place][b] = (uint16_t)next;
    return next;
}

uint32_t automaton_read(struct automaton *a, uint32_t place, struct token_text token) {
    uint32_t by_bytes = token.len ? place : PLACE_DEAD;
    for (uint32_t i = 0; i < token.len; i++)
        by_bytes = automaton_step(a, by_bytes, token.bytes[i]);
    if (!a->places[place].reads_tokens)
        return by_bytes;
    bool named = grammar_names(a->grammar, token.id);
    append_list(a, &a->pending, a->places[by_bytes].threads);
    open_place(a, place);
    for (size_t i = 0; i < a->list.len; i++) {
        struct thread t = thread_of(a, a->list.at[i]);
        for (const struct grammar_edge *end, *e = edges_of(a, t, &end); e < end; e++)
            if (named ? e->kind == EDGE_TOKEN && e->value == token.id : e->kind == EDGE_OTHER_TOKEN)
                follow(a, t, e);
    }
    return settle(a);
}

static void allow_other_tokens(const struct grammar *g, uint32_t n_tokens, uint32_t *mask) {
    uint32_t was_barred[GRAMMAR_MAX_NAMED];
    for (uint32_t i = 0; i < g->n_named; i++)
        was_barred[i] = ~mask[g->named[i] / 32] & UINT32_C(1) << g->named[i] % 32;
    memset(mask, 0xFF, n_tokens / 32 * sizeof *mask);
    for (uint32_t token = n_tokens / 32 * 32; token < n_tokens; token++)
        mask_allow(mask, token);
    for (uint32_t i = 0; i < g->n_named; i++)
        mask[g->named[i] / 32] &= ~was_barred[i];
}

void automaton_allow_tokens(struct automaton *a, uint32_t place, uint32_t n_tokens,
                            uint32_t *mask) {
    bool others = false;
    open_place(a, place);
    for (size_t i = 0; i < a->list.len; i++) {
        struct thread t = thread_of(a, a->list.at[i]);
        for (const struct grammar_edge *end, *e = edges_of(a, t, &end); e < end; e++) {
            struct thread moved = t;
            if (e->kind == EDGE_TOKEN && take(a, &moved, e))
                mask_allow(mask, e->value);
            others |= e->kind == EDGE_OTHER_TOKEN && take(a, &moved, e);
        }
    }
    if (others)
        allow_other_tokens(a->grammar, n_tokens, mask);
}

static bool is_in_string(struct automaton *a, struct thread t) {
    for (const struct grammar_edge *end, *e = edges_of(a, t, &end); e < end; e++)
        if (e->kind == EDGE_RETURN && e->value == RETURN_FROM_STRING)
            return true;
    return false;
}

uint32_t automaton_unbound(struct automaton *a, uint32_t place, uint32_t *room) {
    *room = GRAMMAR_UNBOUNDED;
    open_place(a, place);
    for (size_t i = 0; i < a->list.len; i++) {
        struct thread t = thread_of(a, a->list.at[i]);
        if (t.room == GRAMMAR_UNBOUNDED || !is_in_string(a, t))
            continue;
        if (place_of_thread(a, t) != place)
            break;
        *room = t.room;
        t.room = GRAMMAR_UNBOUNDED;
        return place_of_thread(a, t);
    }
    return place;
}

/* The list with far counts forgotten, in its threads and in `levels` of their callers. */
static uint32_t blur(struct automaton *a, uint32_t list, uint32_t horizon, int levels) {
    if (list == EMPTY_LIST || a->blurred.at[list] != EMPTY_LIST)
        return a->blurred.at[list];
    struct words threads = {0};
    append_list(a, &threads, list);
    for (size_t i = 0; i < threads.len && a->work_left >= 0; i++) {
        struct thread t = thread_of(a, threads.at[i]);
        t.need = MIN(t.need, horizon);
        if (t.room > (uint64_t)horizon + a->grammar->max_reserve)
            t.room = GRAMMAR_UNBOUNDED;
        if (levels > 0)
            t.callers = blur(a, t.callers, horizon, levels - 1);
        threads.at[i] = add_thread(a, t);
    }
    words_sort_distinct(&threads);
    uint32_t blurred = add_node(a, threads.at, threads.len);
    free(threads.at);
    return a->blurred.at[list] = blurred;
}

/* A call is counted before its first byte, and a return is seen after the last: hence the 2. */
uint32_t automaton_likeness(struct automaton *a, uint32_t place, uint32_t horizon) {
    return place_of(a, blur(a, a->places[place].threads, horizon + 2, BLUR_LEVELS));
}

void automaton_init(struct automaton *a, const struct grammar *grammar) {
    *a = (struct automaton){.grammar = grammar};
    add_place(a, add_node(a, NULL, 0), false);
}

void automaton_free(struct automaton *a) {
    for (uint32_t i = 0; i < a->n_places; i++)
        free(a->places[i].mask);
    free(a->places);
    free(a->next);
    interner_free(&a->nodes);
    free(a->notes.at);
    free(a->blurred.at);
    free(a->pending.at);
    free(a->found.at);
    free(a->list.at);
    free(a->calls);
}

size_t automaton_bytes(const struct automaton *a) {
    return a->n_places * (sizeof *a->places + sizeof *a->next) + interner_bytes(&a->nodes) +
           2 * a->notes.capacity * sizeof *a->notes.at + a->mask_bytes;
}

/* Where a node's key names other nodes, which it does to its end. */
static size_t first_link(const uint32_t *key, size_t len) {
    return len && key[0] == THREAD_TAG ? len - 1 : 0;
}

void automaton_compact(struct automaton *a, uint32_t *places, size_t n) {
    struct automaton old = *a;
    automaton_init(a, old.grammar);
    uint32_t *kept = xcalloc(old.nodes.count, sizeof *kept); /* a mark, and then a new number */
    for (size_t i = 0; i < n; i++)
        kept[old.places[places[i]].threads] = 1;
    size_t len;
    for (uint32_t node = old.nodes.count; node-- > 0;) {
        const uint32_t *key = interner_key(&old.nodes, node, &len);
        for (size_t i = first_link(key, len); kept[node] && i < len; i++)
            kept[key[i]] = 1;
    }
    for (uint32_t node = 0; node < old.nodes.count; node++) {
        if (!kept[node])
            continue;
        const uint32_t *key = interner_key(&old.nodes, node, &len);
        a->list.len = 0;
        for (size_t i = 0; i < len; i++)
            words_push(&a->list, i < first_link(key, len) ? key[i] : kept[key[i]]);
        kept[node] = add_node(a, a->list.at, len);
    }
    for (size_t i = 0; i < n; i++) {
        const struct place *was = &old.places[places[i]];
        uint32_t list = kept[was->threads];
        bool known = list == EMPTY_LIST || a->notes.at[list];
        places[i] = known ? a->notes.at[list] : add_place(a, list, was->reads_tokens);
    }
    free(kept);
    automaton_free(&old);
}
