/* Calls as Qwen3.5 and MiniCPM-V write them: <function=NAME>, then for each argument
 * <parameter=KEY>, its bare value on lines of its own and </parameter>, and last </function>. */
#include <string.h>

#include "lib/base/macros.h"
#include "router/output/arguments.h"
#include "router/output/calls.h"
#include "router/output/json_out.h"

#define PARAMETER "<parameter="

enum { BEFORE_NAME, BETWEEN_VALUES, BEFORE_VALUE, IN_VALUE };
enum { LONGEST_NAME = 256 };

/* The others are slips that no grammar allows. */
enum { END_EXACT, END_ON_ONE_LINE, END_WITH_THE_CALL };
static const char *const value_ends[] = {"\n</parameter>", "</parameter>",
                                         "\n</function>\n</tool_call>"};

static void close_call(struct message *m) {
    buf_putc(calls_arguments(m), '}');
    calls_close(m);
}

static void take_name(struct message *m, char c) {
    struct buf *tag = &m->reader.word;
    size_t head = strlen(XML_FUNCTION);
    if (m->raw.len || !is_blank(c)) /* but for the newline after </function> */
        buf_putc(&m->raw, c);
    if (tag->len == 0 && is_blank(c))
        return;
    if (tag->len > head && c == '>') {
        calls_open(m, tag->data + head, tag->len - head);
        buf_putc(calls_arguments(m), '{');
        tag->len = 0;
        m->reader.state = BETWEEN_VALUES;
    } else if (tag->len < head ? c == XML_FUNCTION[tag->len]
                               : c != '>' && (unsigned char)c >= ' ' && tag->len < LONGEST_NAME) {
        buf_putc(tag, c);
    } else {
        calls_leave(m);
    }
}

static void open_value(struct message *m, const char *key, size_t len) {
    struct call_reader *r = &m->reader;
    struct buf *out = calls_arguments(m);
    buf_puts(out, r->n_arguments++ ? ", " : "");
    json_out_bytes(out, key, len);
    r->types = arguments_types(m->rules.tools, m->calls[m->n_calls - 1].name, key, len);
    buf_puts(out, r->types == TYPE_STRING ? ": \"" : ": ");
    r->value.len = 0;
    r->state = BEFORE_VALUE;
}

static void take_tag(struct message *m, char c) {
    struct buf *tag = &m->reader.word;
    buf_putc(tag, c);
    if (c != '>')
        return;
    size_t len = tag->len;
    tag->len = 0;
    const char *parameter = memmem(tag->data, len, PARAMETER, strlen(PARAMETER));
    if (parameter) {
        const char *key = parameter + strlen(PARAMETER);
        open_value(m, key, (size_t)(tag->data + len - 1 - key));
    } else if (memmem(tag->data, len, "</function>", strlen("</function>"))) {
        close_call(m);
    }
}

/* What can only be a string goes out as it comes. The rest waits until its type is known. */
static void release(struct message *m, size_t count) {
    struct call_reader *r = &m->reader;
    for (size_t i = 0; i < count; i++) {
        if (r->types == TYPE_STRING)
            json_out_escaped(calls_arguments(m), r->word.data[i]);
        else
            buf_putc(&r->value, r->word.data[i]);
    }
    buf_drop(&r->word, count);
}

static void close_value(struct message *m, size_t end) {
    struct call_reader *r = &m->reader;
    if (r->types == TYPE_STRING)
        buf_putc(calls_arguments(m), '"');
    else
        arguments_write(calls_arguments(m), r->value.len ? r->value.data : "", r->value.len,
                        r->types, m->rules.exact);
    r->word.len = 0;
    r->state = BETWEEN_VALUES;
    if (end == END_WITH_THE_CALL) {
        close_call(m);
        calls_leave(m);
    }
}

static void take_value(struct message *m, char c) {
    struct buf *held = &m->reader.word;
    size_t n_ends = m->rules.exact ? 1 : COUNT_OF(value_ends);
    for (buf_putc(held, c); held->len > 0; release(m, 1)) {
        for (size_t i = 0; i < n_ends; i++) {
            size_t len = strlen(value_ends[i]);
            if (held->len > len || memcmp(held->data, value_ends[i], held->len) != 0)
                continue;
            if (held->len == len)
                close_value(m, i);
            return;
        }
    }
}

static void take(struct message *m, char c) {
    switch (m->reader.state) {
    case BEFORE_NAME:
        take_name(m, c);
        break;
    case BETWEEN_VALUES:
        take_tag(m, c);
        break;
    case BEFORE_VALUE:
        m->reader.state = IN_VALUE;
        if (c != '\n')
            take_value(m, c);
        break;
    default:
        take_value(m, c);
    }
}

static bool in_value(const struct message *m) {
    return m->reader.state >= BEFORE_VALUE;
}

/* A call that was cut short stays broken JSON, so that nobody runs it. */
static void end(struct message *m, bool by_choice) {
    struct call_reader *r = &m->reader;
    if (in_value(m) && r->types == TYPE_STRING && r->word.len)
        release(m, r->word.len);
    else if (!in_value(m) && by_choice)
        close_call(m);
}

const struct call_syntax_reader xml_calls = {take, in_value, end};
