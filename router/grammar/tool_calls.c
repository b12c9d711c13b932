#include "router/grammar/tool_calls.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/grammar/literals.h"
#include "router/grammar/members.h"
#include "router/grammar/regex.h"
#include "router/output/json_out.h"

#define VALUE_END "\n</parameter>"

/* A bare string may not hold its own end, nor read as a value of another kind that is allowed. */
static char *barred_strings(unsigned kinds) {
    static const struct {
        unsigned kinds;
        const char *pattern;
    } lookalikes[] = {{KIND_NULL, "null"},
                      {KIND_BOOLEAN, "true|false"},
                      {KIND_NUMBER, "-?\\d+(\\.\\d+)?([eE][+-]?\\d+)?"},
                      {KIND_ARRAY, "\\[[\\x00-\\u{10FFFF}]*\\]"},
                      {KIND_OBJECT, "\\{[\\x00-\\u{10FFFF}]*\\}"}};
    struct buf pattern = {0};
    buf_puts(&pattern, "[\\x00-\\u{10FFFF}]*" VALUE_END "[\\x00-\\u{10FFFF}]*");
    for (size_t i = 0; i < COUNT_OF(lookalikes); i++)
        if (kinds & lookalikes[i].kinds)
            buf_printf(&pattern, "|%s", lookalikes[i].pattern);
    return buf_take(&pattern);
}

static unsigned allowed_kinds(struct shapes *s, uint32_t choice) {
    unsigned kinds = 0;
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(s, choice, i)); i++) {
        unsigned listed = shape->listing ? 0 : KIND_ANY;
        const json_t *value;
        for (size_t k = 0; (value = shapes_listed(shape->listing, k)) && effort_spend(s->effort, 8);
             k++)
            listed |= keywords_kind_of(value);
        kinds |= shape->kinds & listed;
    }
    return kinds;
}

/* The object whose members are being written. The reader types an argument by what any branch of
 * the tool's schema allows under its name. */
struct arguments {
    struct values *values;
    uint32_t whole;
};

static char *barred_for(struct arguments *a, struct dfa_text name) {
    struct shapes *s = &a->values->shapes;
    unsigned kinds = 0;
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(s, a->whole, i)); i++)
        kinds |= allowed_kinds(s, shapes_property(s, shape, name.bytes, name.len));
    return barred_strings(kinds);
}

static uint32_t write_listed(struct values *v, const struct shape *shape, const char *barred,
                             uint32_t from) {
    json_t *allowed = literals_allowed(&v->shapes, shape);
    struct dfa texts = literals_strings(&v->shapes, allowed);
    if (texts.n_states)
        dfa_subtract(v->builder.effort, &texts, regex_match_all(v->builder.effort, barred));
    json_decref(allowed);
    return values_text(v, texts, false, from);
}

/* From the end of the name. Strings are bare, and other values are JSON. */
static uint32_t write_value(struct arguments *a, struct dfa_text name, uint32_t choice,
                            uint32_t from) {
    struct values *v = a->values;
    struct builder *b = &v->builder;
    char *barred = barred_for(a, name);
    uint32_t end = builder_state(b);
    from = builder_text(b, from, ">\n");
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(&v->shapes, choice, i)); i++) {
        if (shape->listing)
            builder_skip(b, write_listed(v, shape, barred, from), end);
        else if (values_kinds(v, shape) & KIND_STRING)
            builder_skip(b, values_bare_string(v, shape, barred, from), end);
        values_write(v, shape, KIND_ANY & ~KIND_STRING, from, end);
    }
    free(barred);
    return builder_text(b, end, VALUE_END "\n");
}

static uint32_t write_name(struct builder *b, const char *tag, struct dfa_text name,
                           uint32_t from) {
    if (strcspn(name.bytes, ">\n") != name.len)
        effort_fail(b->effort, "has the name '%.60s', which the model's tool calls cannot hold",
                    name.bytes);
    return builder_text(b, builder_text(b, from, tag), name.bytes);
}

static uint32_t write_parameter(void *context, const struct member *member, uint32_t from) {
    struct arguments *a = context;
    from = write_name(&a->values->builder, "<parameter=", member->name, from);
    return write_value(a, member->name, member->choice, from);
}

static uint32_t write_other_parameter(void *context, struct members *m, uint32_t from) {
    struct arguments *a = context;
    struct builder *b = &a->values->builder;
    dfa_intersect(b->effort, &m->other_names, regex_match_all(b->effort, "[^<>\\x00-\\x1F]+"));
    from = builder_text(b, from, "<parameter=");
    from = builder_call(b, from, speller_rule(&a->values->speller, &m->other_names, false));
    return write_value(a, (struct dfa_text){0}, m->other_choice, from);
}

static void write_parameters(struct arguments *a, const struct shape *shape, uint32_t from,
                             uint32_t to) {
    struct builder *b = &a->values->builder;
    if (shape->listing)
        effort_fail(b->effort, "has 'enum' or 'const' for all of the arguments at once, which is "
                               "not supported");
    struct members m = members_plan(&a->values->shapes, shape);
    struct member_syntax syntax = {write_parameter, write_other_parameter, b->end};
    builder_skip(b, members_write(b, &m, &syntax, a, from), to);
    if (m.may_be_empty)
        builder_skip(b, from, to);
    members_free(&m);
}

static uint32_t write_key(struct values *v, const char *key, uint32_t from) {
    return values_key(v, (struct dfa_text){key, strlen(key)}, from);
}

static uint32_t write_head(struct values *v, enum call_syntax syntax, struct dfa_text name,
                           uint32_t from) {
    struct builder *b = &v->builder;
    if (syntax == CALL_SYNTAX_XML)
        return builder_text(b, write_name(b, "", name, from), ">\n");
    struct buf quoted = {0};
    json_out_bytes(&quoted, name.bytes, name.len);
    from = builder_call(b, builder_text(b, from, quoted.data), v->comma);
    buf_free(&quoted);
    return write_key(v, "parameters", from);
}

void tool_calls_add(struct values *v, enum call_syntax syntax, const json_t *name,
                    const json_t *parameters, uint32_t rule) {
    struct builder *b = &v->builder;
    struct dfa_text text = {json_string_value(name), json_string_length(name)};
    uint32_t from = write_head(v, syntax, text, rule);
    if (!parameters) {
        builder_skip(b, builder_text(b, from, syntax == CALL_SYNTAX_XML ? "" : "{}"), b->end);
        return;
    }
    v->shapes.root = parameters;
    struct arguments a = {v, shapes_choice(&v->shapes, parameters)};
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(&v->shapes, a.whole, i)); i++) {
        if (syntax != CALL_SYNTAX_XML)
            values_write(v, shape, KIND_OBJECT, from, b->end);
        else if (shape->kinds & KIND_OBJECT)
            write_parameters(&a, shape, from, b->end);
    }
    values_complete(v);
}

static uint32_t write_tagged(struct builder *b, const struct answer_frame *frame, uint32_t rule,
                             bool several, uint32_t from) {
    uint32_t start = builder_text(b, from, "");
    uint32_t at = builder_token(b, start, (uint32_t)frame->call_start);
    at = builder_call(b, builder_text(b, at, "\n<function="), rule);
    at = builder_token(b, builder_text(b, at, "</function>\n"), (uint32_t)frame->call_end);
    if (several)
        builder_range(b, at, '\n', '\n', start);
    return at;
}

static uint32_t write_actions(struct values *v, const struct answer_frame *frame, uint32_t rule,
                              bool several, uint32_t from) {
    struct builder *b = &v->builder;
    uint32_t at = builder_text(b, builder_token(b, from, (uint32_t)frame->call_start), "[");
    uint32_t start = builder_call(b, at, v->space);
    at = write_key(v, "tool_call_id", builder_call(b, builder_text(b, start, "{"), v->space));
    at = values_text(v, regex_match_all(b->effort, "\"\\d{1,6}\""), false, at);
    at = builder_call(b, write_key(v, "tool_name", builder_call(b, at, v->comma)), rule);
    at = builder_text(b, builder_call(b, at, v->space), "}");
    if (several)
        builder_skip(b, builder_call(b, at, v->comma), start);
    at = builder_text(b, builder_call(b, at, v->space), "]");
    return builder_token(b, at, (uint32_t)frame->call_end);
}

uint32_t tool_calls_write(struct values *v, const struct answer_frame *frame, uint32_t rule,
                          bool several, uint32_t from) {
    return frame->calls == CALL_SYNTAX_XML ? write_tagged(&v->builder, frame, rule, several, from)
                                           : write_actions(v, frame, rule, several, from);
}
