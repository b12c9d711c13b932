/* The whole of an answer: its reasoning, its content or its calls, and its end. */
#include "router/grammar/constraint.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/grammar/vocabulary.h"
#include "lib/text/tokenizer.h"
#include "router/grammar/literals.h"
#include "router/grammar/regex.h"
#include "router/grammar/tool_calls.h"

enum { MAX_QUOTED_BYTES = 256 << 10 };

struct compilation {
    const struct constraint *constraint;
    const struct answer_frame *frame;
    const bool *loose; /* for each tool, whether any arguments will do; NULL if none is */
    struct effort effort;
    struct values values;
    char field[64]; /* that is being compiled */
};

static const json_t *tool_field(const struct constraint *c, size_t index, const char *key) {
    const json_t *function = json_object_get(json_array_get(c->tools, index), "function");
    return fields_get(&(struct fields){.object = function}, key);
}

static size_t n_tools(const struct constraint *c, const struct answer_frame *frame) {
    return frame->calls == CALL_SYNTAX_NONE ? 0 : json_array_size(c->tools);
}

static void add_token(struct builder *b, uint32_t from, int32_t token, uint32_t to) {
    if (token >= 0)
        builder_edge(
            b, from,
            (struct grammar_edge){.kind = EDGE_TOKEN, .value = (uint32_t)token, .target = to});
}

/* A new state that stays where it is on any token but markers and stop tokens. */
static uint32_t free_text(struct builder *b, uint32_t from) {
    uint32_t state = builder_text(b, from, "");
    builder_edge(b, state, (struct grammar_edge){.kind = EDGE_OTHER_TOKEN, .target = state});
    return state;
}

/* Returns the state in which the answer may stop. After that, as with ignore_eos, all is free. */
static uint32_t write_ending(struct builder *b, const struct answer_frame *frame) {
    uint32_t done = builder_state(b), stopped = builder_state(b), after = free_text(b, stopped);
    builder_skip(b, after, b->end);
    const int32_t markers[] = {frame->reasoning_end, frame->text_start, frame->text_end,
                               frame->call_start, frame->call_end};
    for (size_t i = 0; i < COUNT_OF(markers); i++)
        add_token(b, after, markers[i], after);
    for (uint32_t i = 0; i < frame->n_stop_tokens; i++) {
        add_token(b, done, (int32_t)frame->stop_tokens[i], after);
        add_token(b, after, (int32_t)frame->stop_tokens[i], after);
    }
    return done;
}

/* Returns the state in which the answer proper begins. Readers drop up to two newlines before it,
 * so content that may begin with its own needs both. */
static uint32_t write_reasoning(struct builder *b, const struct answer_frame *frame,
                                enum content_rule content) {
    uint32_t over = builder_token(b, free_text(b, 0), (uint32_t)frame->reasoning_end);
    if (frame->text_start >= 0)
        return over;
    uint32_t one = builder_text(b, over, "\n"), begin = builder_text(b, one, "\n");
    if (content == CONTENT_REGEX || content == CONTENT_CHOICE)
        return begin;
    builder_skip(b, over, begin);
    builder_skip(b, one, begin);
    return begin;
}

static uint32_t write_rule(struct compilation *k, uint32_t from) {
    const struct constraint *c = k->constraint;
    struct values *v = &k->values;
    if (c->content == CONTENT_REGEX) {
        struct dfa_text pattern = {json_string_value(c->rule), json_string_length(c->rule)};
        return values_text(v, regex_compile(&k->effort, pattern, true), false, from);
    }
    if (c->content == CONTENT_CHOICE)
        return values_text(v, literals_strings(&v->shapes, c->rule), false, from);
    uint32_t end = builder_state(&v->builder);
    v->shapes.root = c->rule;
    uint32_t choice = shapes_choice(&v->shapes, c->content == CONTENT_SCHEMA ? c->rule : NULL);
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(&v->shapes, choice, i)); i++) {
        bool object = c->content == CONTENT_OBJECT || (c->means_object && !shape->n_parts);
        values_write(v, shape, object ? KIND_OBJECT : KIND_ANY, from, end);
    }
    values_complete(v);
    return end;
}

/* Returns the state in which calls may begin. */
static uint32_t write_content(struct compilation *k, uint32_t begin, uint32_t done) {
    const struct answer_frame *frame = k->frame;
    struct builder *b = &k->values.builder;
    if (k->constraint->content == CONTENT_FREE) {
        uint32_t text = free_text(b, begin);
        add_token(b, text, frame->text_start, text);
        add_token(b, text, frame->text_end, text);
        builder_skip(b, text, done);
        return text;
    }
    snprintf(k->field, sizeof k->field, "%s", k->constraint->field);
    bool wrapped = frame->text_start >= 0 && frame->text_end >= 0;
    uint32_t end =
        write_rule(k, wrapped ? builder_token(b, begin, (uint32_t)frame->text_start) : begin);
    builder_skip(b, wrapped ? builder_token(b, end, (uint32_t)frame->text_end) : end, done);
    return begin;
}

static void write_calls(struct compilation *k, uint32_t begin, uint32_t done) {
    const struct constraint *c = k->constraint;
    struct values *v = &k->values;
    uint32_t rule = builder_state(&v->builder);
    for (size_t i = 0; i < n_tools(c, k->frame) && effort_ok(&k->effort); i++) {
        const json_t *name = tool_field(c, i, "name");
        if (c->named && strcmp(c->named, json_string_value(name)) != 0)
            continue;
        snprintf(k->field, sizeof k->field, "tools[%zu].function.parameters", i);
        bool loose = k->loose && k->loose[i];
        tool_calls_add(v, k->frame->calls, name,
                       loose ? json_true() : tool_field(c, i, "parameters"), rule);
    }
    bool several = !c->one_call && !c->named;
    builder_skip(&v->builder, tool_calls_write(v, k->frame, rule, several, begin), done);
}

static enum status explain(const struct compilation *k, struct error *err) {
    const struct shapes *s = &k->values.shapes;
    struct buf path = {0};
    bool inside =
        s->culprit && s->culprit != s->root && keywords_locate(s->root, s->culprit, &path);
    error_set(err, ST_INVALID, "%s%s%.120s %s", k->field, inside ? " at #" : "",
              inside ? path.data : "", k->effort.err.text);
    buf_free(&path);
    return ST_INVALID;
}

static enum status compile(const struct constraint *c, const struct answer_frame *frame,
                           const bool *loose, struct buf *out, struct error *err) {
    struct compilation k = {c, frame, loose, .effort.left = EFFORT_LIMIT, .field = "tools"};
    struct builder *b = &k.values.builder;
    values_init(&k.values, &k.effort);
    uint32_t done = write_ending(b, frame);
    uint32_t begin = c->in_reasoning ? write_reasoning(b, frame, c->content) : 0;
    if (!c->must_call)
        begin = write_content(&k, begin, done);
    if (n_tools(c, frame) && effort_ok(&k.effort))
        write_calls(&k, begin, done);
    builder_finish(b, out);
    enum status status = effort_ok(&k.effort) ? ST_OK : explain(&k, err);
    values_free(&k.values);
    return status;
}

/* Whether a tool's schema can be enforced. The tools share one effort. */
static bool can_enforce(const struct constraint *c, enum call_syntax syntax, size_t index,
                        int64_t *work_left) {
    struct effort effort = {.left = *work_left};
    struct values v;
    struct buf packed = {0};
    values_init(&v, &effort);
    tool_calls_add(&v, syntax, tool_field(c, index, "name"), tool_field(c, index, "parameters"), 0);
    builder_finish(&v.builder, &packed);
    buf_free(&packed);
    values_free(&v);
    *work_left = effort.left;
    return effort_ok(&effort);
}

static bool is_strict(const struct constraint *c, size_t index) {
    return json_is_true(tool_field(c, index, "strict"));
}

/* The model may choose not to call, so no tool's schema is a reason to refuse. */
static enum status compile_optional_calls(const struct constraint *c,
                                          const struct answer_frame *frame, struct buf *out,
                                          struct error *err) {
    size_t n = n_tools(c, frame);
    bool *loose = xcalloc(n, sizeof *loose);
    int64_t work_left = EFFORT_LIMIT;
    for (size_t i = 0; i < n; i++)
        loose[i] =
            !is_strict(c, i) || work_left < 0 || !can_enforce(c, frame->calls, i, &work_left);
    struct error first;
    enum status status = compile(c, frame, loose, out, &first);
    if (status != ST_OK) {
        memset(loose, true, n * sizeof *loose);
        status = compile(c, frame, loose, out, err);
    }
    free(loose);
    return status;
}

/* vLLM takes a schema as a string of JSON too. */
static enum status compile_quoted(struct constraint c, const struct answer_frame *frame,
                                  struct buf *out, struct error *err) {
    size_t len = json_string_length(c.rule);
    if (len > MAX_QUOTED_BYTES)
        return error_set(err, ST_INVALID, "%s has over %d bytes as a string: send it as an object",
                         c.field, MAX_QUOTED_BYTES);
    json_error_t why;
    json_t *schema = json_loadb(json_string_value(c.rule), len, JSON_ALLOW_NUL, &why);
    if (!schema)
        return error_set(err, ST_INVALID, "%s is not a schema in JSON: %s", c.field, why.text);
    c.rule = schema;
    enum status status = constraint_compile(&c, frame, out, err);
    json_decref(schema);
    return status;
}

enum status constraint_compile(const struct constraint *c, const struct answer_frame *frame,
                               struct buf *out, struct error *err) {
    if (c->content == CONTENT_SCHEMA && json_is_string(c->rule))
        return compile_quoted(*c, frame, out, err);
    bool demanded = c->content != CONTENT_FREE || c->must_call, strict = false;
    for (size_t i = 0; i < n_tools(c, frame); i++)
        strict |= is_strict(c, i);
    if (!demanded && !strict)
        return ST_OK;
    const char *field = c->must_call ? "tool_choice" : demanded ? c->field : "a strict tool";
    if (c->min_tokens)
        return error_set(err, ST_INVALID, "min_tokens cannot be used with %s", field);
    if (c->must_call && n_tools(c, frame) == 0)
        return error_set(err, ST_INVALID, "tool_choice needs a model with tokens that mark calls");
    if (frame->n_stop_tokens == 0 || (c->in_reasoning && frame->reasoning_end < 0))
        return error_set(err, ST_INVALID, "%s needs a model with a token that ends its %s", field,
                         frame->n_stop_tokens ? "reasoning" : "answer");
    if (c->must_call || n_tools(c, frame) == 0)
        return compile(c, frame, NULL, out, err);
    return compile_optional_calls(c, frame, out, err);
}

static bool is_marker(const struct answer_frame *frame, int32_t id) {
    bool found = id == frame->reasoning_start || id == frame->reasoning_end ||
                 id == frame->text_start || id == frame->text_end || id == frame->call_start ||
                 id == frame->call_end;
    for (uint32_t i = 0; i < frame->n_stop_tokens; i++)
        found |= frame->stop_tokens[i] == (uint32_t)id;
    return found;
}

void constraint_vocabulary(const struct tokenizer *tok, uint32_t n_tokens,
                           const struct answer_frame *frame, struct buf *out) {
    struct token_text *tokens = xcalloc(n_tokens, sizeof *tokens);
    for (int32_t id = 0; id < (int32_t)n_tokens; id++) {
        size_t len;
        const char *bytes = tokenizer_bytes(tok, id, &len);
        if (!tokenizer_is_special(tok, id) && !is_marker(frame, id))
            tokens[id] = (struct token_text){(const uint8_t *)bytes, (uint32_t)len, (uint32_t)id};
    }
    vocabulary_pack(tokens, n_tokens, out);
    free(tokens);
}
