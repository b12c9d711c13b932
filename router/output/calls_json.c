/* Calls as Command A+ writes them: a JSON array of objects with `tool_name` and `parameters`, in
 * either order. The parameters go out as the model wrote them. */
#include <string.h>

#include "router/output/calls.h"

/* Which member of a call's object is being read. */
enum { IN_KEY, IN_NAME, IN_PARAMETERS, IN_OTHER };

/* The string that r->word spells, or NULL. Empties the word. */
static json_t *take_string(struct call_reader *r) {
    json_t *string =
        r->word.len ? json_loadb(r->word.data, r->word.len, JSON_DECODE_ANY, NULL) : NULL;
    r->word.len = 0;
    if (json_string_length(string) > 0)
        return string;
    json_decref(string);
    return NULL;
}

static void end_key(struct call_reader *r) {
    json_t *key = take_string(r);
    const char *text = key ? json_string_value(key) : "";
    if (strcmp(text, "tool_name") == 0)
        r->state = IN_NAME;
    else
        r->state = strcmp(text, "parameters") == 0 && !r->n_arguments ? IN_PARAMETERS : IN_OTHER;
    json_decref(key);
}

static void end_member(struct message *m) {
    struct call_reader *r = &m->reader;
    json_t *name = r->state == IN_NAME && !m->call_open ? take_string(r) : NULL;
    if (name) {
        calls_open(m, json_string_value(name), json_string_length(name));
        if (r->value.len)
            buf_append(calls_arguments(m), r->value.data, r->value.len);
    }
    json_decref(name);
    r->word.len = 0;
    r->state = IN_KEY;
}

static void end_object(struct message *m) {
    end_member(m);
    if (!m->call_open) {
        calls_leave(m);
        return;
    }
    if (!m->reader.n_arguments)
        buf_puts(calls_arguments(m), "{}");
    calls_close(m);
}

/* Of parameters, n_arguments counts the bytes; `null` and the space around them are left out. */
static void keep(struct message *m, char c, bool nested) {
    struct call_reader *r = &m->reader;
    if (r->state == IN_KEY || r->state == IN_NAME) {
        buf_putc(&r->word, c);
    } else if (r->state == IN_PARAMETERS && nested) {
        buf_putc(m->call_open ? calls_arguments(m) : &r->value, c);
        r->n_arguments++;
    }
}

static void take_in_object(struct message *m, char c) {
    struct call_reader *r = &m->reader;
    if (r->in_string || c == '"') {
        r->in_string = !r->in_string || r->escaped || c != '"';
        r->escaped = !r->escaped && c == '\\';
        keep(m, c, true);
    } else if (r->depth > 1 || c == '{' || c == '[') {
        r->depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        keep(m, c, true);
    } else if (c == ':' && r->state == IN_KEY) {
        end_key(r);
    } else if (c == ',') {
        end_member(m);
    } else if (c == '}') {
        end_object(m);
    } else {
        keep(m, c, false);
    }
}

static void take(struct message *m, char c) {
    struct call_reader *r = &m->reader;
    bool between = r->depth == 0 && (is_blank(c) || c == '[' || c == ',' || c == ']');
    if (between)
        return;
    if (!m->call_open)
        buf_putc(&m->raw, c);
    if (r->depth > 0)
        take_in_object(m, c);
    else if (c == '{')
        r->depth = 1;
    else
        calls_leave(m);
}

static bool in_value(const struct message *m) {
    return m->reader.in_string;
}

/* Only the brace of the call's own object is forgiven. */
static void end(struct message *m, bool by_choice) {
    const struct call_reader *r = &m->reader;
    if (by_choice && r->depth == 1 && !r->in_string && r->n_arguments)
        calls_close(m);
}

const struct call_syntax_reader json_calls = {take, in_value, end};
