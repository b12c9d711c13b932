/* $ref, allOf, anyOf and oneOf, multiplied out. A shape's key is the numbers of its schemas, and of
 * its rivals with RIVAL set. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "router/grammar/choices.h"

enum { MAX_DEPTH = 100, LIST_WORK = 60, WORD_WORK = 12 };
#define UNSEEN UINT32_MAX
#define BUSY (UINT32_MAX - 1)

/* Frees the words. */
static uint32_t add_set(struct shapes *s, struct interner *to, struct words *set) {
    uint32_t number = 0;
    if (effort_spend(s->effort, LIST_WORK + WORD_WORK * set->len)) {
        words_sort_distinct(set);
        number = interner_add(to, set->at, set->len);
    }
    free(set->at);
    return number;
}

static void append_key(struct shapes *s, struct words *to, const struct interner *from,
                       uint32_t number) {
    size_t len;
    const uint32_t *key = interner_key(from, number, &len);
    if (effort_spend(s->effort, len))
        words_append(to, key, len);
}

static uint32_t only_shape(struct shapes *s, const uint32_t *key, size_t len) {
    uint32_t shape = interner_add(&s->shapes, key, len);
    effort_spend(s->effort, LIST_WORK + WORD_WORK * len);
    return interner_add(&s->choices, &shape, 1);
}

void choices_init(struct shapes *s) {
    interner_add(&s->choices, NULL, 0);
    only_shape(s, NULL, 0);
}

const json_t *choices_schema(const struct shapes *s, uint32_t number) {
    const json_t *schema;
    memcpy(&schema, interner_key(&s->schemas, number, NULL), sizeof schema);
    return schema;
}

static uint32_t multiply(struct shapes *s, uint32_t choice, uint32_t other) {
    size_t n, n_other;
    const uint32_t *mine = interner_key(&s->choices, choice, &n);
    const uint32_t *theirs = interner_key(&s->choices, other, &n_other);
    struct words products = {0};
    for (size_t i = 0; i < n * n_other && effort_ok(s->effort); i++) {
        struct words key = {0};
        append_key(s, &key, &s->shapes, mine[i / n_other]);
        append_key(s, &key, &s->shapes, theirs[i % n_other]);
        words_push(&products, add_set(s, &s->shapes, &key));
    }
    return add_set(s, &s->choices, &products);
}

uint32_t shapes_both(struct shapes *s, uint32_t choice, uint32_t other) {
    if (choice == CHOICE_ANYTHING || other == CHOICE_ANYTHING)
        return choice == CHOICE_ANYTHING ? other : choice;
    uint32_t pair = interner_add(&s->pairs, (uint32_t[]){choice, other}, 2);
    if (pair == s->pair_choices.len)
        words_push(&s->pair_choices, multiply(s, choice, other));
    return s->pair_choices.at[pair];
}

static uint32_t any_of(struct shapes *s, const json_t *list, bool only_one) {
    struct words branches = {0}, rivals = {0}, all = {0};
    for (size_t i = 0; i < json_array_size(list) && effort_ok(s->effort); i++)
        words_push(&branches, shapes_choice(s, json_array_get(list, i)));
    for (size_t i = 0; i < branches.len && effort_ok(s->effort); i++) {
        rivals.len = 0;
        for (size_t other = 0; only_one && other < branches.len; other++)
            if (other != i)
                words_push(&rivals, RIVAL | branches.at[other]);
        uint32_t alone = only_shape(s, rivals.at, rivals.len);
        append_key(s, &all, &s->choices, shapes_both(s, branches.at[i], alone));
    }
    free(branches.at);
    free(rivals.at);
    return add_set(s, &s->choices, &all);
}

/* An $id inside a schema changes what the references under it mean. */
static void check_ids(struct shapes *s, const json_t *schema) {
    const char *id = json_string_value(json_object_get(schema, "$id"));
    s->has_inner_id |= id && *id != '#' && schema != s->root;
    s->has_reference |= json_object_get(schema, "$ref") != NULL;
    if (s->has_inner_id && s->has_reference)
        effort_fail(s->effort, "has both $ref and an inner $id, which is not supported");
}

static uint32_t expand(struct shapes *s, const json_t *schema, uint32_t number) {
    s->schema_kinds.at[number] = keywords_check(s->effort, schema);
    check_ids(s, schema);
    if (!effort_ok(s->effort))
        return CHOICE_NOTHING;
    bool constrains = s->schema_kinds.at[number] || json_object_get(schema, "type") ||
                      json_object_get(schema, "const") || json_object_get(schema, "enum");
    uint32_t choice = constrains ? only_shape(s, &number, 1) : CHOICE_ANYTHING;
    const json_t *value = json_object_get(schema, "$ref");
    if (value)
        choice =
            shapes_both(s, choice, shapes_choice(s, keywords_resolve(s->effort, s->root, value)));
    value = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(value) && effort_ok(s->effort); i++)
        choice = shapes_both(s, choice, shapes_choice(s, json_array_get(value, i)));
    if ((value = json_object_get(schema, "anyOf")))
        choice = shapes_both(s, choice, any_of(s, value, false));
    if ((value = json_object_get(schema, "oneOf")))
        choice = shapes_both(s, choice, any_of(s, value, true));
    return choice;
}

uint32_t shapes_choice(struct shapes *s, const json_t *schema) {
    if (!effort_spend(s->effort, WORD_WORK) || json_is_false(schema))
        return CHOICE_NOTHING;
    if (!schema || json_is_true(schema))
        return CHOICE_ANYTHING;
    uint32_t key[2] = {0};
    memcpy(key, &schema, sizeof schema);
    uint32_t number = interner_add(&s->schemas, key, 2);
    if (number == s->schema_choices.len) {
        words_push(&s->schema_choices, UNSEEN);
        words_push(&s->schema_kinds, 0);
        effort_spend(s->effort, (uint64_t)4 * LIST_WORK);
    }
    uint32_t choice = s->schema_choices.at[number];
    if (choice != UNSEEN && choice != BUSY)
        return choice;
    if (!json_is_object(schema))
        effort_fail(s->effort, "must be a schema: an object, true or false");
    else if (choice == BUSY)
        effort_fail(s->effort, "has a $ref to itself that is not inside an object or an array");
    else if (s->depth == MAX_DEPTH)
        effort_fail(s->effort, "has $ref, allOf, anyOf or oneOf nested over %d deep", MAX_DEPTH);
    s->schema_choices.at[number] = BUSY;
    s->depth++;
    choice = expand(s, schema, number);
    s->depth--;
    shapes_blame(s, schema);
    return s->schema_choices.at[number] = choice;
}
