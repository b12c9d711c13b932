#include "router/output/message.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "router/output/calls.h"

struct message message_begin(struct message_rules rules) {
    return (struct message){.rules = rules,
                            .place = rules.in_reasoning ? IN_REASONING : IN_CONTENT,
                            .reasoned = rules.in_reasoning};
}

static const struct call_syntax_reader *syntax_of(const struct message *m) {
    return m->rules.format->calls == CALL_SYNTAX_XML ? &xml_calls : &json_calls;
}

static void release_blank(struct message *m, struct buf *to) {
    if (m->blank.len)
        buf_append(to, m->blank.data, m->blank.len);
    m->blank.len = 0;
}

static void take_reasoning(struct message *m, char c) {
    if (c == '\n' && !chat_format_wraps_text(m->rules.format)) {
        buf_putc(&m->blank, c);
        return;
    }
    release_blank(m, &m->reasoning);
    buf_putc(&m->reasoning, c);
    m->has_reasoning = true;
}

static void release_draft(struct message *m) {
    for (size_t i = 0; i < m->draft.len; i++)
        take_reasoning(m, m->draft.data[i]);
    m->draft.len = m->n_draft_opened = 0;
}

/* A marker that no function follows was only mentioned, and holds nothing back. */
static void take_draft(struct message *m, char c) {
    buf_putc(&m->draft, c);
    if (!XML_FUNCTION[m->n_draft_opened] || (m->n_draft_opened == 0 && is_blank(c)))
        return;
    if (c != XML_FUNCTION[m->n_draft_opened++])
        release_draft(m);
}

static void take_content(struct message *m, char c) {
    if (m->rules.tools && is_blank(c)) {
        buf_putc(&m->blank, c);
        return;
    }
    if (m->after_call && !m->has_content)
        m->blank.len = 0;
    release_blank(m, &m->content);
    buf_putc(&m->content, c);
    m->has_content = true;
    m->after_call = false;
}

static void take_byte(struct message *m, char c) {
    bool skipped = c == '\n' && m->newlines_to_skip > 0;
    m->newlines_to_skip = skipped ? m->newlines_to_skip - 1 : 0;
    if (skipped || m->done)
        return;
    if (m->draft.len)
        take_draft(m, c);
    else if (m->place == IN_REASONING)
        take_reasoning(m, c);
    else if (m->place == IN_CONTENT)
        take_content(m, c);
    else
        syntax_of(m)->take(m, c);
}

static void take_bytes(struct message *m, const char *text, size_t len) {
    for (size_t i = 0; i < len; i++)
        take_byte(m, text[i]);
}

static void reset_reader(struct call_reader *reader) {
    buf_free(&reader->word);
    buf_free(&reader->value);
    *reader = (struct call_reader){0};
}

void calls_open(struct message *m, const char *name, size_t len) {
    m->calls = xgrow(m->calls, &m->calls_capacity, m->n_calls + 1, sizeof *m->calls);
    m->calls[m->n_calls++] = (struct tool_call){.name = xmemdup(name, len)};
    m->raw.len = m->blank.len = 0;
    m->call_open = m->after_call = true;
}

struct buf *calls_arguments(struct message *m) {
    return &m->calls[m->n_calls - 1].arguments;
}

void calls_close(struct message *m) {
    reset_reader(&m->reader);
    m->call_open = false;
    m->done = m->rules.one_call && !m->rules.exact;
}

void calls_leave(struct message *m) {
    reset_reader(&m->reader);
    m->place = IN_CONTENT;
    for (size_t i = 0; i < m->raw.len; i++)
        take_content(m, m->raw.data[i]);
    m->raw.len = 0;
}

static void end_calls(struct message *m, bool by_choice) {
    if (m->call_open)
        syntax_of(m)->end(m, by_choice);
    m->broken |= m->call_open;
    m->call_open = false;
    calls_leave(m);
}

static void move_to(struct message *m, enum place place, uint32_t newlines_to_skip) {
    if (m->place == IN_CALLS)
        end_calls(m, true);
    else if (m->place == IN_REASONING || place == IN_REASONING)
        m->blank.len = 0;
    m->place = place;
    m->newlines_to_skip = newlines_to_skip;
    m->reasoned |= place == IN_REASONING;
}

/* Returns false for a marker that means nothing where it stands. */
static bool obey(struct message *m, enum marker marker) {
    bool exact = m->rules.exact, wraps = chat_format_wraps_text(m->rules.format);
    /* Left to themselves, models sometimes forget to end their reasoning. */
    bool may_answer = m->place != IN_REASONING || !exact;
    bool may_call = marker == MARKER_CALL_START && m->rules.tools && may_answer;
    bool at_start = !m->has_reasoning && !m->has_content && !m->n_calls && m->place != IN_CALLS &&
                    !m->draft.len;
    if (marker == MARKER_REASONING_START && at_start && !exact) {
        move_to(m, IN_REASONING, UINT32_MAX);
    } else if (marker == MARKER_REASONING_END && m->place == IN_REASONING) {
        release_draft(m);
        move_to(m, IN_CONTENT, exact ? 2 : UINT32_MAX);
    } else if (marker == MARKER_TEXT_START && may_answer) {
        move_to(m, IN_CONTENT, 0);
    } else if (may_call && m->place == IN_REASONING && !wraps) {
        /* Reasoning may try a call out, or quote one from a document. */
        if (!XML_FUNCTION[m->n_draft_opened])
            return false;
        release_draft(m);
        buf_puts(&m->draft, m->rules.format->markers[marker].spelling);
    } else if (may_call) {
        move_to(m, IN_CALLS, 0);
        if (!wraps)
            buf_puts(&m->raw, m->rules.format->markers[marker].spelling);
    } else if (marker == MARKER_CALL_END && m->place == IN_CALLS) {
        bool stray = !m->call_open && !wraps && m->raw.len > 0;
        move_to(m, IN_CONTENT, 0);
        return !stray;
    } else {
        return wraps;
    }
    return true;
}

static void take_marker(struct message *m, enum marker marker) {
    const char *spelling = m->rules.format->markers[marker].spelling;
    bool quoted = m->place == IN_CALLS && syntax_of(m)->in_value(m);
    if (!m->done && (quoted || !obey(m, marker)))
        take_bytes(m, spelling, strlen(spelling));
}

static void release_spelled(struct message *m) {
    take_bytes(m, m->spelled.data, m->spelled.len);
    m->spelled.len = 0;
}

/* A marker that m->spelled is all of, or the beginning of. */
static enum marker being_spelled(const struct message *m) {
    for (int i = 0; i < MARKER_NONE && !m->rules.exact; i++) {
        const char *spelling = m->rules.format->markers[i].spelling;
        if (spelling && (m->rereading || !m->rules.format->markers[i].special) &&
            m->spelled.len <= strlen(spelling) &&
            memcmp(spelling, m->spelled.data, m->spelled.len) == 0)
            return (enum marker)i;
    }
    return MARKER_NONE;
}

void message_push_text(struct message *m, const char *text, size_t len) {
    for (size_t i = 0; i < len; i++) {
        if (text[i] == '<') {
            release_spelled(m);
        } else if (m->spelled.len == 0) {
            take_byte(m, text[i]);
            continue;
        }
        buf_putc(&m->spelled, text[i]);
        enum marker marker = being_spelled(m);
        if (marker == MARKER_NONE) {
            release_spelled(m);
        } else if (m->spelled.len == strlen(m->rules.format->markers[marker].spelling)) {
            m->spelled.len = 0;
            take_marker(m, marker);
        }
    }
}

void message_push_marker(struct message *m, enum marker marker) {
    release_spelled(m);
    take_marker(m, marker);
}

bool message_precedes_answer(const struct message *m, char c) {
    return m->place == IN_REASONING || (c == '\n' && m->newlines_to_skip > 0 && !m->spelled.len);
}

static void reread_draft(struct message *m) {
    struct buf draft = m->draft;
    m->draft = (struct buf){0};
    m->rereading = true;
    move_to(m, IN_CONTENT, 0);
    message_push_text(m, draft.data, draft.len);
    release_spelled(m);
    buf_free(&draft);
}

void message_finish(struct message *m, bool by_choice) {
    release_spelled(m);
    if (by_choice && !XML_FUNCTION[m->n_draft_opened])
        reread_draft(m);
    release_draft(m);
    if (m->place == IN_CALLS) /* under a grammar, a whole call has ended with its marker */
        end_calls(m, by_choice && !m->rules.exact);
    if (m->place == IN_REASONING)
        release_blank(m, &m->reasoning);
    else if (!m->after_call)
        release_blank(m, &m->content);
}

void message_sent(struct message *m) {
    m->reasoning.len = m->content.len = 0;
    for (uint32_t i = m->n_sent_calls - (m->n_sent_calls > 0); i < m->n_calls; i++)
        buf_free(&m->calls[i].arguments);
    m->n_sent_calls = m->n_calls;
}

void message_free(struct message *m) {
    for (uint32_t i = 0; i < m->n_calls; i++) {
        free(m->calls[i].name);
        buf_free(&m->calls[i].arguments);
    }
    free(m->calls);
    reset_reader(&m->reader);
    buf_free(&m->reasoning);
    buf_free(&m->content);
    buf_free(&m->spelled);
    buf_free(&m->blank);
    buf_free(&m->raw);
    buf_free(&m->draft);
}
