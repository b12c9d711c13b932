#include "router/grammar/members.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/grammar/literals.h"

enum { MEMBER_WORK = 200, LOOKUP_WORK = 20 };

void members_free(struct members *m) {
    free(m->at);
    json_decref(m->places);
    dfa_free(&m->other_names);
}

static struct member *find(const struct members *m, struct dfa_text name) {
    const json_t *place = json_object_getn(m->places, name.bytes, name.len);
    return place ? &m->at[json_integer_value(place)] : NULL;
}

static void declare(struct shapes *s, const struct shape *shape, struct members *m,
                    struct dfa_text name, bool required) {
    if (!effort_spend(s->effort, MEMBER_WORK + name.len))
        return;
    struct member *member = find(m, name);
    if (!member) {
        json_object_setn_new_nocheck(m->places, name.bytes, name.len,
                                     json_integer((json_int_t)m->n));
        m->at = xgrow(m->at, &m->capacity, m->n + 1, sizeof *m->at);
        member = &m->at[m->n++];
        *member = (struct member){name, shapes_property(s, shape, name.bytes, name.len), false};
    }
    member->required |= required;
}

static struct dfa_text required_name(const json_t *part, size_t index) {
    const json_t *name = json_array_get(json_object_get(part, "required"), index);
    return (struct dfa_text){json_string_value(name), json_string_length(name)};
}

/* Returns whether the shape wants other properties than these. */
static bool declare_all(struct shapes *s, const struct shape *shape, struct members *m) {
    bool declares = false, invites = false;
    for (size_t i = 0; i < shape->n_parts && effort_spend(s->effort, LOOKUP_WORK); i++) {
        json_t *properties = json_object_get(shape->parts[i], "properties"), *value;
        const char *name;
        json_object_foreach(properties, name, value) {
            declare(s, shape, m, (struct dfa_text){name, strlen(name)}, false);
        }
        declares |= properties != NULL;
        invites |= json_object_get(shape->parts[i], "additionalProperties") != NULL;
    }
    struct dfa_text name;
    for (size_t i = 0; i < shape->n_parts && effort_ok(s->effort); i++)
        for (size_t k = 0; (name = required_name(shape->parts[i], k)).bytes; k++)
            declare(s, shape, m, name, true);
    return invites || !declares;
}

/* The names that `propertyNames` allows. */
static struct dfa allowed_names(struct shapes *s, const struct shape *shape) {
    uint32_t choice = shapes_under(s, shape, "propertyNames");
    const struct shape *names = shapes_at(s, choice, 0);
    if (!names || !(names->kinds & KIND_STRING))
        return (struct dfa){0};
    if (shapes_at(s, choice, 1) || names->rivals.len)
        effort_fail(s->effort, "has alternatives in 'propertyNames', which is not supported");
    if (names->listing) {
        json_t *allowed = literals_allowed(s, names);
        struct dfa listed = literals_strings(s, allowed);
        json_decref(allowed);
        return listed;
    }
    struct dfa texts = shapes_texts(s, names);
    dfa_intersect(s->effort, &texts, dfa_of_length(s->effort, names->length.least));
    if (names->length.most < UINT32_MAX)
        dfa_subtract(s->effort, &texts, dfa_of_length(s->effort, names->length.most + 1));
    return texts;
}

static void plan_names(struct shapes *s, const struct shape *shape, struct members *m) {
    m->other_names = allowed_names(s, shape);
    struct dfa_text *declared = xcalloc(m->n, sizeof *declared);
    for (size_t i = 0; i < m->n; i++) {
        declared[i] = m->at[i].name;
        if (!dfa_holds(&m->other_names, declared[i]))
            m->at[i].choice = CHOICE_NOTHING;
    }
    if (m->most_others)
        dfa_subtract(s->effort, &m->other_names, dfa_of_texts(s->effort, declared, m->n));
    free(declared);
}

/* Names that are not declared may repeat, so they are only sure to count as one. */
static void plan_counts(struct effort *e, struct count_range range, struct members *m) {
    size_t n_required = 0;
    for (size_t i = 0; i < m->n; i++)
        n_required += m->at[i].required;
    m->may_be_empty = n_required == 0 && range.least == 0;
    if (range.least > MAX(n_required, 1))
        effort_fail(e, "has 'minProperties' above 1 and above the number of required properties, "
                       "which is not supported");
    if (range.most < m->n)
        effort_fail(e, "has 'maxProperties' below the number of declared properties, which is not "
                       "supported");
    else if (m->most_others && range.most < UINT32_MAX)
        m->most_others = range.most - (uint32_t)m->n;
}

/* Makes sure that no object of the plan matches the rival, if need be by requiring a property. */
static bool keep_apart(struct shapes *s, struct members *m, const struct shape *rival) {
    struct member *optional = NULL;
    for (size_t i = 0; i < m->n && effort_ok(s->effort); i++) {
        struct member *mine = &m->at[i];
        uint32_t theirs = shapes_property(s, rival, mine->name.bytes, mine->name.len);
        if (mine->choice == CHOICE_NOTHING || !literals_apart(s, mine->choice, theirs))
            continue;
        if (mine->required)
            return true;
        optional = optional ? optional : mine;
    }
    struct dfa_text name;
    for (size_t i = 0; i < rival->n_parts && !m->most_others && effort_ok(s->effort); i++)
        for (size_t k = 0; (name = required_name(rival->parts[i], k)).bytes; k++)
            if (!effort_spend(s->effort, LOOKUP_WORK + name.len) || !find(m, name))
                return true;
    if (optional)
        optional->required = true;
    return optional != NULL;
}

struct members members_plan(struct shapes *s, const struct shape *shape) {
    struct members m = {.places = json_object()};
    m.other_choice =
        declare_all(s, shape, &m) ? shapes_property(s, shape, NULL, 0) : CHOICE_NOTHING;
    m.most_others = m.other_choice == CHOICE_NOTHING ? 0 : UINT32_MAX;
    plan_names(s, shape, &m);
    const struct shape *rival;
    for (size_t i = 0; i < shape->rivals.len && effort_ok(s->effort); i++)
        for (size_t k = 0; (rival = shapes_at(s, shape->rivals.at[i], k)); k++)
            if (rival->kinds & KIND_OBJECT && !keep_apart(s, &m, rival))
                literals_refuse_overlap(s);
    plan_counts(s->effort, shape->properties, &m);
    return m;
}

uint32_t members_list(struct builder *b, uint32_t item, uint32_t separator) {
    uint32_t rule = builder_state(b), after = builder_state(b);
    builder_reserve(b, rule, 1);
    struct grammar_edge call = {.kind = EDGE_CALL, .value = separator, .most = GRAMMAR_UNBOUNDED};
    call.target = rule;
    builder_edge(b, after, call);
    builder_edge(b, after, (struct grammar_edge){.kind = EDGE_RETURN});
    call.target = after;
    call.value = item;
    call.counts = true;
    builder_edge(b, rule, call);
    return rule;
}

uint32_t members_write(struct builder *b, struct members *m, const struct member_syntax *syntax,
                       void *context, uint32_t from) {
    uint32_t end = builder_state(b);
    size_t n_needed = m->n;
    while (n_needed > 0 && !m->at[n_needed - 1].required)
        n_needed--;
    for (size_t i = 0; i < m->n && effort_ok(b->effort); i++) {
        uint32_t after = syntax->member(context, &m->at[i], from);
        uint32_t next = builder_call(b, after, syntax->separator);
        if (i + 1 >= n_needed)
            builder_skip(b, after, end);
        if (!m->at[i].required)
            builder_skip(b, from, next);
        from = next;
    }
    if (m->most_others) {
        uint32_t other = builder_state(b);
        builder_skip(b, syntax->other(context, m, other), b->end);
        uint32_t list = members_list(b, other, syntax->separator);
        builder_skip(b, builder_call_counted(b, from, list, 1, m->most_others), end);
    }
    return end;
}
