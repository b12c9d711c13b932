#include "router/grammar/values.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/grammar/literals.h"
#include "router/grammar/members.h"
#include "router/grammar/regex.h"
#include "router/output/json_out.h"

enum { MAX_INDENT = 32, LOOKUP_WORK = 200 };

static void make_spaces(struct values *v) {
    struct builder *b = &v->builder;
    uint32_t gap = builder_state(b), indent = builder_state(b);
    builder_skip(b, gap, b->end);
    builder_range(b, gap, ' ', ' ', b->end);
    v->space = builder_state(b);
    builder_skip(b, v->space, gap);
    builder_range(b, v->space, '\n', '\n', indent);
    for (int i = 0; i < MAX_INDENT; i++) {
        uint32_t deeper = builder_state(b);
        builder_skip(b, indent, b->end);
        builder_range(b, indent, ' ', ' ', deeper);
        builder_range(b, indent, '\t', '\t', deeper);
        indent = deeper;
    }
    builder_skip(b, indent, b->end);
    builder_range(b, v->comma = builder_state(b), ',', ',', v->space);
    builder_range(b, v->colon = builder_state(b), ':', ':', gap);
}

void values_init(struct values *v, struct effort *effort) {
    *v = (struct values){.speller = {.builder = &v->builder}, .known = json_object()};
    builder_init(&v->builder, effort);
    shapes_init(&v->shapes, effort);
    make_spaces(v);
}

void values_free(struct values *v) {
    builder_free(&v->builder);
    speller_free(&v->speller);
    shapes_free(&v->shapes);
    free(v->rules.at);
    free(v->waiting.at);
    json_decref(v->known);
}

uint32_t values_rule(struct values *v, uint32_t choice) {
    while (v->rules.len <= choice)
        words_push(&v->rules, 0);
    if (!v->rules.at[choice] && effort_ok(v->builder.effort)) {
        v->rules.at[choice] = builder_state(&v->builder);
        words_push(&v->waiting, choice);
    }
    return v->rules.at[choice];
}

static uint32_t rule_of_texts(struct values *v, struct dfa texts, bool escaped) {
    uint32_t rule = speller_rule(&v->speller, &texts, escaped);
    dfa_free(&texts);
    return rule;
}

uint32_t values_text(struct values *v, struct dfa texts, bool escaped, uint32_t from) {
    return builder_call(&v->builder, from, rule_of_texts(v, texts, escaped));
}

/* Where the rule with this description is kept: 0 if it is new. Frees the description. */
static json_t *known_rule(struct values *v, struct buf *description) {
    json_t *rule = json_object_getn(v->known, description->data, description->len);
    if (!rule)
        json_object_setn_new_nocheck(v->known, description->data, description->len,
                                     rule = json_integer(0));
    effort_spend(v->builder.effort, LOOKUP_WORK + description->len);
    buf_free(description);
    return rule;
}

static struct dfa string_texts(struct values *v, const struct shape *shape, const char *barred) {
    struct effort *e = v->builder.effort;
    struct dfa texts = shapes_texts(&v->shapes, shape);
    if (barred)
        dfa_subtract(e, &texts, regex_match_all(e, barred));
    /* A count alone could lead to an end that is too early, with no way on. */
    if (!dfa_stretches(&texts))
        dfa_intersect(e, &texts, dfa_of_length(e, shape->length.least));
    return texts;
}

/* `barred` is NULL for the inside of a JSON string. */
static uint32_t string_rule(struct values *v, const struct shape *shape, const char *barred) {
    struct buf description = {0};
    buf_printf(&description, "string %u %s", shape->length.least, barred ? barred : "");
    for (size_t i = 0; i < 2 * shape->n_parts && effort_ok(v->builder.effort); i++) {
        const json_t *text = json_object_get(shape->parts[i / 2], i % 2 ? "format" : "pattern");
        if (!effort_spend(v->builder.effort, LOOKUP_WORK + json_string_length(text)) || !text)
            continue;
        buf_printf(&description, " %zu %zu ", i % 2, json_string_length(text));
        buf_append(&description, json_string_value(text), json_string_length(text));
    }
    json_t *rule = known_rule(v, &description);
    if (!json_integer_value(rule))
        json_integer_set(rule, rule_of_texts(v, string_texts(v, shape, barred), !barred));
    return (uint32_t)json_integer_value(rule);
}

uint32_t values_bare_string(struct values *v, const struct shape *shape, const char *barred,
                            uint32_t from) {
    return builder_call_counted(&v->builder, from, string_rule(v, shape, barred),
                                shape->length.least, shape->length.most);
}

static uint32_t write_string(struct values *v, const struct shape *shape, uint32_t from) {
    from = builder_text(&v->builder, from, "\"");
    return builder_text(&v->builder, values_bare_string(v, shape, NULL, from), "\"");
}

static uint32_t write_number(struct values *v, const struct number_range *r, bool integers,
                             uint32_t from) {
    struct buf description = {0};
    buf_printf(&description, "number %La %La %a %d%d%d", r->low, r->high, r->step, r->above,
               r->below, integers);
    json_t *rule = known_rule(v, &description);
    if (!json_integer_value(rule))
        json_integer_set(rule, rule_of_texts(v, numbers_in(v->builder.effort, r, integers), false));
    return builder_call(&v->builder, from, (uint32_t)json_integer_value(rule));
}

static uint32_t write_array(struct values *v, const struct shape *shape, uint32_t from) {
    struct builder *b = &v->builder;
    struct count_range count = shape->items;
    uint32_t at = builder_call(b, builder_text(b, from, "["), v->space), full = builder_state(b);
    uint32_t closing = builder_call(b, full, v->space), n = 0;
    if (count.least == 0)
        builder_skip(b, at, closing);
    for (; n < shape->n_prefix_items && n < count.most && effort_ok(b->effort); n++) {
        at = builder_call(b, at, values_rule(v, shapes_item(&v->shapes, shape, n)));
        if (n + 1 >= count.least)
            builder_skip(b, at, full);
        at = builder_call(b, at, v->comma);
    }
    if (n < count.most) {
        uint32_t list =
            members_list(b, values_rule(v, shapes_item(&v->shapes, shape, n)), v->comma);
        uint32_t most = count.most == UINT32_MAX ? GRAMMAR_UNBOUNDED : count.most - n;
        builder_skip(b, builder_call_counted(b, at, list, MAX(count.least, n) - n, most), full);
    }
    return builder_text(b, closing, "]");
}

uint32_t values_key(struct values *v, struct dfa_text name, uint32_t from) {
    struct buf quoted = {0};
    json_out_bytes(&quoted, name.bytes, name.len);
    from = builder_text(&v->builder, from, quoted.data);
    buf_free(&quoted);
    return builder_call(&v->builder, from, v->colon);
}

static uint32_t write_member(void *context, const struct member *member, uint32_t from) {
    struct values *v = context;
    from = values_key(v, member->name, from);
    return builder_call(&v->builder, from, values_rule(v, member->choice));
}

static uint32_t write_other_member(void *context, struct members *m, uint32_t from) {
    struct values *v = context;
    struct builder *b = &v->builder;
    from = builder_text(b, from, "\"");
    from = builder_call(b, from, speller_rule(&v->speller, &m->other_names, true));
    from = builder_call(b, builder_text(b, from, "\""), v->colon);
    return builder_call(b, from, values_rule(v, m->other_choice));
}

static uint32_t write_object(struct values *v, const struct shape *shape, uint32_t from) {
    struct builder *b = &v->builder;
    struct members m = members_plan(&v->shapes, shape);
    struct member_syntax syntax = {write_member, write_other_member, v->comma};
    uint32_t open = builder_call(b, builder_text(b, from, "{"), v->space);
    uint32_t closing = builder_call(b, members_write(b, &m, &syntax, v, open), v->space);
    if (m.may_be_empty)
        builder_skip(b, open, closing);
    members_free(&m);
    return builder_text(b, closing, "}");
}

/* A schema with `properties` and no `type` allows a number too, but means an object. */
unsigned values_kinds(struct values *v, const struct shape *shape) {
    unsigned kinds = shape->typed || !shape->mentioned ? shape->kinds : shape->mentioned;
    const struct shape *rival;
    for (size_t i = 0; i < shape->rivals.len && effort_ok(v->builder.effort); i++)
        for (size_t k = 0; (rival = shapes_at(&v->shapes, shape->rivals.at[i], k)); k++)
            if (kinds & rival->kinds & ~(unsigned)KIND_OBJECT)
                literals_refuse_overlap(&v->shapes);
    return kinds;
}

static void write_kinds(struct values *v, const struct shape *shape, unsigned kinds, uint32_t from,
                        uint32_t to) {
    struct builder *b = &v->builder;
    if (kinds & KIND_NULL)
        builder_skip(b, builder_text(b, from, "null"), to);
    if (kinds & KIND_BOOLEAN) {
        builder_skip(b, builder_text(b, from, "true"), to);
        builder_skip(b, builder_text(b, from, "false"), to);
    }
    if (kinds & KIND_NUMBER)
        builder_skip(b, write_number(v, &shape->numbers, !(kinds & KIND_FRACTION), from), to);
    if (kinds & KIND_STRING)
        builder_skip(b, write_string(v, shape, from), to);
    if (kinds & KIND_ARRAY)
        builder_skip(b, write_array(v, shape, from), to);
    if (kinds & KIND_OBJECT)
        builder_skip(b, write_object(v, shape, from), to);
}

void values_write(struct values *v, const struct shape *shape, unsigned kinds, uint32_t from,
                  uint32_t to) {
    if (shape->listing) {
        json_t *allowed = literals_allowed(&v->shapes, shape);
        struct dfa texts = literals_json(&v->shapes, allowed, kinds);
        builder_skip(&v->builder, values_text(v, texts, false, from), to);
        json_decref(allowed);
    } else {
        write_kinds(v, shape, kinds & values_kinds(v, shape), from, to);
    }
    shapes_blame(&v->shapes, shape->n_parts ? shape->parts[shape->n_parts - 1] : NULL);
}

void values_complete(struct values *v) {
    while (v->waiting.len) {
        uint32_t choice = v->waiting.at[--v->waiting.len];
        const struct shape *shape;
        for (size_t i = 0; (shape = shapes_at(&v->shapes, choice, i)); i++)
            values_write(v, shape, KIND_ANY, v->rules.at[choice], v->builder.end);
    }
}
