/* By derivatives. What remains to be matched is a Boolean function of *atoms*: "the text ends
 * here", and "a character of this set comes next, and then this task matches". Lookaheads are then
 * just AND and NOT. Functions are kept as reduced decision diagrams, so equal ones are one state.
 */
#include "router/grammar/regex.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/grammar/regex_tree.h"

enum { NO = 0, YES = 1 }; /* the constant functions */
enum { DONE = 0 };        /* the task that any text meets, and as an atom, the text's end */
enum { MAX_DEPTH = 2000, STEP_WORK = 8, NEW_WORK = 48 };
#define UNSEEN UINT32_MAX
#define BUSY (UINT32_MAX - 1)

/* Match `node`, of which `count` repeats are done, then what follows it, and then the task `rest`.
 * The task of a set is also the atom. */
struct task {
    uint32_t node, count, rest;
};

struct branch {
    uint32_t atom, yes, no;
};

struct compiler {
    struct effort *effort;
    struct regex_tree tree;
    struct interner tasks, functions, choices;
    struct words meanings;        /* for each task, elsewhere and at the text's start */
    struct words chosen;          /* for each of `choices` */
    struct words visits, derived; /* for each function */
    uint32_t visit, n_loops;
    int depth;
};

static bool descend(struct compiler *c) {
    if (++c->depth > MAX_DEPTH)
        effort_fail(c->effort, "has too many alternatives or optional parts");
    return effort_spend(c->effort, STEP_WORK);
}

static uint32_t ascend(struct compiler *c, uint32_t result) {
    c->depth--;
    return result;
}

static uint32_t add_task(struct compiler *c, uint32_t node, uint32_t count, uint32_t rest) {
    uint32_t task = interner_add(&c->tasks, (uint32_t[]){node, count, rest}, 3);
    if (2 * (size_t)task == c->meanings.len) {
        words_append(&c->meanings, (uint32_t[]){UNSEEN, UNSEEN}, 2);
        effort_spend(c->effort, NEW_WORK);
    }
    return task;
}

static struct task task_of(const struct compiler *c, uint32_t task) {
    const uint32_t *key = interner_key(&c->tasks, task, NULL);
    return (struct task){key[0], key[1], key[2]};
}

static uint32_t then(struct compiler *c, uint32_t sequence, uint32_t rest) {
    return sequence ? add_task(c, sequence, 0, rest) : rest;
}

static uint32_t add_function(struct compiler *c, struct branch b) {
    uint32_t f = interner_add(&c->functions, (uint32_t[]){b.atom, b.yes, b.no}, 3);
    if (f == c->visits.len) {
        words_push(&c->visits, 0);
        words_push(&c->derived, NO);
        effort_spend(c->effort, NEW_WORK);
    }
    return f;
}

/* Later atoms are nearer the root. A constant goes to itself either way. */
static struct branch branch_of(const struct compiler *c, uint32_t f) {
    const uint32_t *key = interner_key(&c->functions, f, NULL);
    return (struct branch){key[0], key[1], key[2]};
}

/* If f then g, or else h. */
static uint32_t choose(struct compiler *c, uint32_t f, uint32_t g, uint32_t h) {
    if (f == YES || g == h)
        return g;
    if (f == NO)
        return h;
    if (g == YES && h == NO)
        return f;
    if (!descend(c))
        return ascend(c, NO);
    uint32_t args[] = {f, g, h}, choice = interner_add(&c->choices, args, 3);
    if (choice < c->chosen.len)
        return ascend(c, c->chosen.at[choice]);
    words_push(&c->chosen, NO);
    effort_spend(c->effort, NEW_WORK);
    struct branch b[] = {branch_of(c, f), branch_of(c, g), branch_of(c, h)};
    struct branch top = {.atom = MAX(b[0].atom, MAX(b[1].atom, b[2].atom))};
    for (int i = 0; i < 3; i++)
        if (b[i].atom != top.atom)
            b[i].yes = b[i].no = args[i];
    top.yes = choose(c, b[0].yes, b[1].yes, b[2].yes);
    top.no = choose(c, b[0].no, b[1].no, b[2].no);
    uint32_t result = top.yes == top.no ? top.yes : add_function(c, top);
    return ascend(c, c->chosen.at[choice] = result);
}

static uint32_t meaning(struct compiler *c, uint32_t task, bool at_start);

static uint32_t repeat_meaning(struct compiler *c, struct task t, uint32_t after, bool at_start) {
    const struct regex_node *n = &c->tree.nodes[t.node];
    uint32_t stop = t.count >= n->least ? meaning(c, after, at_start) : NO;
    if (t.count == n->most)
        return stop;
    uint32_t count = n->most == REGEX_ANY_NUMBER ? MIN(t.count + 1, n->least) : t.count + 1;
    uint32_t again = then(c, n->inner, add_task(c, t.node, count, t.rest));
    return choose(c, stop, YES, meaning(c, again, at_start));
}

static uint32_t work_out(struct compiler *c, uint32_t task, bool at_start) {
    struct task t = task_of(c, task);
    const struct regex_node *n = &c->tree.nodes[t.node];
    if (n->kind == REGEX_SET)
        return add_function(c, (struct branch){task, YES, NO});
    uint32_t after = then(c, n->next, t.rest), f = NO;
    switch (n->kind) {
    case REGEX_REPEAT:
        return repeat_meaning(c, t, after, at_start);
    case REGEX_EITHER:
        for (uint32_t i = t.node; i && effort_ok(c->effort); i = c->tree.nodes[i].other)
            f = choose(c, meaning(c, then(c, c->tree.nodes[i].inner, after), at_start), YES, f);
        return f;
    case REGEX_START:
        return at_start ? meaning(c, after, at_start) : NO;
    case REGEX_END:
        f = add_function(c, (struct branch){DONE, YES, NO});
        break;
    default:
        f = meaning(c, then(c, n->inner, DONE), at_start);
        f = n->kind == REGEX_AHEAD ? f : choose(c, f, NO, YES);
    }
    return choose(c, f, meaning(c, after, at_start), NO);
}

/* A repeat that comes round to itself without reading adds nothing. What was worked out on the way
 * round is then incomplete, and is not kept. */
static uint32_t meaning(struct compiler *c, uint32_t task, bool at_start) {
    if (task == DONE)
        return YES;
    if (!descend(c))
        return ascend(c, NO);
    size_t slot = 2 * (size_t)task + at_start;
    uint32_t f = c->meanings.at[slot], n_loops = c->n_loops;
    c->n_loops += f == BUSY;
    if (f != UNSEEN)
        return ascend(c, f == BUSY ? NO : f);
    c->meanings.at[slot] = BUSY;
    f = work_out(c, task, at_start);
    c->meanings.at[slot] = n_loops == c->n_loops ? f : UNSEEN;
    return ascend(c, f);
}

static bool first_visit(struct compiler *c, uint32_t f) {
    bool first = f > YES && c->visits.at[f] != c->visit;
    c->visits.at[f] = c->visit;
    return first;
}

/* Adds the code points at which one of the function's sets begins or has just ended. */
static void find_cuts(struct compiler *c, uint32_t f, struct words *cuts) {
    if (descend(c) && first_visit(c, f)) {
        struct branch b = branch_of(c, f);
        const struct words *set = &c->tree.nodes[task_of(c, b.atom).node].set;
        for (size_t i = 0; i < set->len; i++)
            words_push(cuts, set->at[i] + i % 2);
        effort_spend(c->effort, STEP_WORK * set->len);
        find_cuts(c, b.yes, cuts);
        find_cuts(c, b.no, cuts);
    }
    ascend(c, NO);
}

/* What the rest of a text must be for the function to hold, if it begins with this character. */
static uint32_t derive(struct compiler *c, uint32_t f, uint32_t code) {
    if (!first_visit(c, f))
        return f <= YES ? f : c->derived.at[f];
    if (!descend(c))
        return ascend(c, NO);
    struct branch b = branch_of(c, f);
    struct task t = task_of(c, b.atom);
    const struct regex_node *n = &c->tree.nodes[t.node];
    uint32_t result = derive(c, b.no, code);
    if (charset_covers(&n->set, code, code) == COVERS_ALL) {
        uint32_t rest = meaning(c, then(c, n->next, t.rest), false);
        result = choose(c, rest, derive(c, b.yes, code), result);
    }
    return ascend(c, c->derived.at[f] = result);
}

static bool expand(void *context, struct dfa_key state, struct dfa_maker *maker) {
    struct compiler *c = context;
    uint32_t f = state.words[0];
    struct words cuts = {0};
    words_append(&cuts, (uint32_t[]){0, CHAR_MAX_CODE + 1}, 2);
    c->visit++;
    find_cuts(c, f, &cuts);
    words_sort_distinct(&cuts);
    for (size_t i = 0; i + 1 < cuts.len && effort_ok(c->effort); i++) {
        c->visit++;
        uint32_t next = derive(c, f, cuts.at[i]);
        if (next != NO)
            dfa_add_move(maker, cuts.at[i], cuts.at[i + 1] - 1, (struct dfa_key){{next}});
    }
    free(cuts.at);
    while (f > YES) {
        struct branch b = branch_of(c, f);
        f = b.atom == DONE ? b.yes : b.no;
    }
    return f == YES;
}

struct dfa regex_compile(struct effort *e, struct dfa_text pattern, bool whole) {
    struct compiler c = {.effort = e, .tree = regex_tree_parse(e, pattern, whole)};
    add_task(&c, 0, 0, DONE);
    add_function(&c, (struct branch){DONE, NO, NO});
    add_function(&c, (struct branch){DONE, YES, YES});
    struct dfa_key start = {{meaning(&c, then(&c, c.tree.root, DONE), true)}};
    struct dfa dfa = dfa_explore(e, start, expand, &c);
    regex_tree_free(&c.tree);
    interner_free(&c.tasks);
    interner_free(&c.functions);
    interner_free(&c.choices);
    free(c.meanings.at);
    free(c.chosen.at);
    free(c.visits.at);
    free(c.derived.at);
    return dfa;
}

struct dfa regex_match_all(struct effort *e, const char *pattern) {
    return regex_compile(e, (struct dfa_text){pattern, strlen(pattern)}, true);
}
