#include "router/grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/utf8.h"
#include "router/grammar/charset.h"

enum { STATE_WORK = 64, MOVE_WORK = 24 };
#define NOWHERE UINT32_MAX

struct dfa_maker {
    struct effort *effort;
    struct interner keys;
    struct dfa dfa;
    uint32_t first_move; /* of the state being expanded */
    size_t states_capacity, moves_capacity;
};

static void append_move(struct dfa_maker *m, struct dfa_move move) {
    struct dfa *d = &m->dfa;
    if (move.low > move.high)
        return;
    struct dfa_move *last = d->n_moves > m->first_move ? &d->moves[d->n_moves - 1] : NULL;
    if (last && last->target == move.target && last->high + 1 == move.low) {
        last->high = move.high;
        return;
    }
    d->moves = xgrow(d->moves, &m->moves_capacity, d->n_moves + 1, sizeof move);
    d->moves[d->n_moves++] = move;
}

void dfa_add_move(struct dfa_maker *m, uint32_t low, uint32_t high, struct dfa_key target) {
    if (!effort_spend(m->effort, MOVE_WORK))
        return;
    uint32_t state = interner_add(&m->keys, target.words, COUNT_OF(target.words));
    append_move(m, (struct dfa_move){low, MIN(high, CHAR_FIRST_SURROGATE - 1), state});
    append_move(m, (struct dfa_move){MAX(low, CHAR_LAST_SURROGATE + 1), high, state});
}

/* Spreads distances back from the ends, which have theirs. */
static void measure(struct dfa *d) {
    uint32_t *first = xcalloc(d->n_states, sizeof *first); /* move + 1 */
    struct {
        uint32_t source, next;
    } *links = xcalloc(d->n_moves, sizeof *links);
    struct words queue = {0};
    for (uint32_t s = 0; s < d->n_states; s++) {
        for (uint32_t i = d->states[s].first_move, n = d->states[s].n_moves; n > 0; i++, n--) {
            links[i].source = s;
            links[i].next = first[d->moves[i].target];
            first[d->moves[i].target] = i + 1;
        }
        if (d->states[s].distance == 0)
            words_push(&queue, s);
    }
    for (size_t at = 0; at < queue.len; at++) {
        for (uint32_t link = first[queue.at[at]]; link; link = links[link - 1].next) {
            struct dfa_state *source = &d->states[links[link - 1].source];
            if (source->distance == NOWHERE) {
                source->distance = d->states[queue.at[at]].distance + 1;
                words_push(&queue, links[link - 1].source);
            }
        }
    }
    free(queue.at);
    free(links);
    free(first);
}

static void drop_dead_states(struct dfa *d) {
    uint32_t *numbers = xcalloc(d->n_states, sizeof *numbers);
    uint32_t n_states = 0, n_moves = 0;
    for (uint32_t s = 0; s < d->n_states; s++)
        numbers[s] = d->states[s].distance == NOWHERE ? NOWHERE : n_states++;
    for (uint32_t s = 0; s < d->n_states; s++) {
        struct dfa_state state = d->states[s];
        if (numbers[s] == NOWHERE)
            continue;
        uint32_t first = n_moves;
        for (uint32_t i = 0; i < state.n_moves; i++) {
            struct dfa_move move = d->moves[state.first_move + i];
            if ((move.target = numbers[move.target]) != NOWHERE)
                d->moves[n_moves++] = move;
        }
        d->states[numbers[s]] = (struct dfa_state){first, n_moves - first, state.distance};
    }
    d->n_states = n_states;
    d->n_moves = n_moves;
    free(numbers);
}

struct dfa dfa_explore(struct effort *e, struct dfa_key start, dfa_expand *expand, void *context) {
    struct dfa_maker m = {.effort = e};
    struct dfa *d = &m.dfa;
    interner_add(&m.keys, start.words, COUNT_OF(start.words));
    while (d->n_states < m.keys.count && effort_spend(e, STATE_WORK)) {
        struct dfa_key key;
        memcpy(&key, interner_key(&m.keys, d->n_states, NULL), sizeof key);
        m.first_move = d->n_moves;
        bool ends = expand(context, key, &m);
        d->states = xgrow(d->states, &m.states_capacity, d->n_states + 1, sizeof *d->states);
        d->states[d->n_states++] =
            (struct dfa_state){m.first_move, d->n_moves - m.first_move, ends ? 0 : NOWHERE};
    }
    interner_free(&m.keys);
    if (effort_ok(e) && d->n_states) {
        measure(d);
        if (d->states[0].distance != NOWHERE) {
            drop_dead_states(d);
            return *d;
        }
    }
    dfa_free(d);
    return *d;
}

void dfa_free(struct dfa *d) {
    free(d->states);
    free(d->moves);
    *d = (struct dfa){0};
}

static int compare_texts(const void *left, const void *right) {
    const struct dfa_text *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, MIN(a->len, b->len));
    return order ? order : (a->len > b->len) - (a->len < b->len);
}

/* A state is a run of the texts, and how many bytes they have been seen to share. */
static bool expand_texts(void *context, struct dfa_key state, struct dfa_maker *maker) {
    const struct dfa_text *texts = context;
    uint32_t i = state.words[0], end = state.words[1], depth = state.words[2];
    while (i < end && texts[i].len == depth)
        i++;
    bool ends = i > state.words[0];
    while (i < end) {
        uint32_t c, first = i;
        const char *bytes = texts[first].bytes + depth;
        uint32_t len = (uint32_t)utf8_decode(bytes, texts[first].len - depth, &c);
        while (i < end && texts[i].len >= depth + len &&
               memcmp(texts[i].bytes + depth, bytes, len) == 0)
            i++;
        dfa_add_move(maker, c, c, (struct dfa_key){{first, i, depth + len}});
    }
    return ends;
}

struct dfa dfa_of_texts(struct effort *e, struct dfa_text *texts, size_t n) {
    for (size_t i = 0; i < n; i++)
        effort_spend(e, STATE_WORK + 4 * texts[i].len);
    if (n == 0 || !effort_ok(e))
        return (struct dfa){0};
    qsort(texts, n, sizeof *texts, compare_texts);
    return dfa_explore(e, (struct dfa_key){{0, (uint32_t)n}}, expand_texts, texts);
}

static bool expand_length(void *context, struct dfa_key state, struct dfa_maker *maker) {
    (void)context;
    uint32_t missing = state.words[0];
    dfa_add_move(maker, 0, CHAR_MAX_CODE, (struct dfa_key){{missing ? missing - 1 : 0}});
    return missing == 0;
}

struct dfa dfa_of_length(struct effort *e, uint32_t least) {
    return dfa_explore(e, (struct dfa_key){{least}}, expand_length, NULL);
}

struct pair {
    const struct dfa *first, *second;
    bool subtract;
};

/* The state's first move that reads `c` or anything above; one that starts too high if none does.
 */
static struct dfa_move move_from(const struct dfa *d, uint32_t state, uint32_t c) {
    uint32_t first = 0, end = state == NOWHERE ? 0 : d->states[state].n_moves, n = end;
    while (first < end) {
        uint32_t middle = (first + end) / 2;
        if (d->moves[d->states[state].first_move + middle].high < c)
            first = middle + 1;
        else
            end = middle;
    }
    return first < n ? d->moves[d->states[state].first_move + first]
                     : (struct dfa_move){NOWHERE, NOWHERE, NOWHERE};
}

static bool expand_pair(void *context, struct dfa_key state, struct dfa_maker *maker) {
    const struct pair *p = context;
    uint32_t a = state.words[0], b = state.words[1];
    for (uint32_t i = 0; i < p->first->states[a].n_moves; i++) {
        struct dfa_move mine = p->first->moves[p->first->states[a].first_move + i];
        for (uint32_t c = mine.low, high; c <= mine.high; c = high + 1) {
            struct dfa_move theirs = move_from(p->second, b, c);
            bool both = theirs.low <= c;
            high = MIN(mine.high, both ? theirs.high : theirs.low - 1);
            if (both || p->subtract)
                dfa_add_move(maker, c, high,
                             (struct dfa_key){{mine.target, both ? theirs.target : NOWHERE}});
        }
    }
    effort_spend(maker->effort, 4 * (uint64_t)p->first->states[a].n_moves);
    bool second_ends = b != NOWHERE && p->second->states[b].distance == 0;
    return p->first->states[a].distance == 0 && second_ends != p->subtract;
}

static void combine(struct effort *e, struct dfa *d, struct dfa other, bool subtract) {
    if (d->n_states) {
        struct dfa_key start = {{0, other.n_states ? 0 : NOWHERE}};
        struct dfa both = dfa_explore(e, start, expand_pair, &(struct pair){d, &other, subtract});
        dfa_free(d);
        *d = both;
    }
    dfa_free(&other);
}

void dfa_intersect(struct effort *e, struct dfa *d, struct dfa other) {
    combine(e, d, other, false);
}

void dfa_subtract(struct effort *e, struct dfa *d, struct dfa other) {
    combine(e, d, other, true);
}

bool dfa_holds(const struct dfa *d, struct dfa_text text) {
    uint32_t state = d->n_states ? 0 : NOWHERE;
    for (size_t at = 0; at < text.len && state != NOWHERE;) {
        uint32_t c;
        at += (size_t)utf8_decode(text.bytes + at, text.len - at, &c);
        struct dfa_move move = move_from(d, state, c);
        state = move.low <= c ? move.target : NOWHERE;
    }
    return state != NOWHERE && d->states[state].distance == 0;
}

bool dfa_stretches(const struct dfa *d) {
    for (uint32_t s = 0; s < d->n_states; s++) {
        bool goes_on = d->states[s].distance > 0;
        for (uint32_t i = 0; i < d->states[s].n_moves && !goes_on; i++)
            goes_on = d->states[d->moves[d->states[s].first_move + i].target].distance == 0;
        if (!goes_on)
            return false;
    }
    return true;
}
