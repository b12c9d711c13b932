/* chat_format.h: how a model sets its reasoning, its text and its tool calls apart, as its template
 * and tokenizer show. Read-only once found, so any thread may use it. */
#pragma once

#include "router/grammar/constraint.h"

struct chat;
struct prompt_builder;

enum marker {
    MARKER_REASONING_START,
    MARKER_REASONING_END,
    MARKER_TEXT_START,
    MARKER_TEXT_END,
    MARKER_CALL_START,
    MARKER_CALL_END,
    MARKER_NONE,
};

struct marker_token {
    const char *spelling; /* begins with its only '<'; NULL if the model has no such marker */
    int32_t id;           /* -1 if no one token spells it */
    bool special;         /* its spelling in other tokens is plain text, as in a prompt */
};

struct chat_format {
    struct marker_token markers[MARKER_NONE];
    enum call_syntax calls;       /* that the template teaches */
    const char *reasoning_switch; /* the template's variable; NULL if the model cannot reason */
    bool one_system;              /* the template takes a system message only at the start */
    bool shows_response_format;
};

void chat_format_find(struct chat_format *format, const struct chat *chat,
                      const struct tokenizer *tokenizer);
const struct chat_format *prompt_builder_format(const struct prompt_builder *b);

enum marker chat_format_marker(const struct chat_format *format, int32_t token);
/* Whether text stands between markers of its own, and so needs no blank lines around it. */
bool chat_format_wraps_text(const struct chat_format *format);
/* The same facts, as a grammar needs them. */
struct answer_frame chat_format_frame(const struct prompt_builder *b);
/* False if the model cannot reason, or the prompt has ended its reasoning for it. */
bool chat_format_may_reason(const struct prompt_builder *b, const uint32_t *tokens, size_t count);
/* Whether a prompt ends inside the model's reasoning. */
bool chat_format_in_reasoning(const struct prompt_builder *b, const uint32_t *tokens, size_t count);
