#include "router/prompt/chat_format.h"

#include <string.h>

#include "lib/base/macros.h"
#include "router/prompt/builder.h"

static const struct known_format {
    const char *spellings[MARKER_NONE];
    enum call_syntax calls;
    const char *call_word; /* in every template that teaches those calls */
    const char *reasoning_switch;
} known_formats[] = {
    {{"<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>",
      "<|START_ACTION|>", "<|END_ACTION|>"},
     CALL_SYNTAX_ACTIONS,
     "tool_name",
     "reasoning"},
    {{"<think>", "</think>", NULL, NULL, "<tool_call>", "</tool_call>"},
     CALL_SYNTAX_XML,
     "<function=",
     "enable_thinking"},
};

static bool mentions(const struct chat *chat, const char *text) {
    return chat->source && strstr(chat->source, text);
}

/* Some templates raise at a later system message, and others leave it out. */
static bool takes_one_system(const struct chat *chat) {
    json_t *messages =
        json_pack("[{ssss}{ssss}{ssss}]", "role", "user", "content", "a", "role", "system",
                  "content", "TESSERA_PROBE", "role", "user", "content", "b");
    struct marked text = {0};
    struct error err = {0};
    bool shown = chat_render(chat, &(struct prompt_chat){.messages = messages}, 1 << 20, &text,
                             &err) == ST_OK &&
                 strstr(text.text.data, "TESSERA_PROBE");
    marked_free(&text);
    json_decref(messages);
    return !shown;
}

/* Markers come in pairs. Returns whether the model has any of the format's. */
static bool find_markers(struct chat_format *format, const struct known_format *known,
                         const struct chat *chat, const struct tokenizer *tokenizer) {
    bool any = false;
    for (int i = 0; i < MARKER_NONE; i++) {
        const char *start = known->spellings[i - i % 2];
        /* A model may begin to reason unprompted. */
        bool used = start && (mentions(chat, start) ||
                              (i <= MARKER_REASONING_END && tokenizer_find(tokenizer, start) >= 0));
        int32_t id = used ? tokenizer_find(tokenizer, known->spellings[i]) : -1;
        format->markers[i].spelling = used ? known->spellings[i] : NULL;
        format->markers[i].id = id;
        format->markers[i].special = tokenizer_is_special(tokenizer, id);
        any |= used;
    }
    return any;
}

void chat_format_find(struct chat_format *format, const struct chat *chat,
                      const struct tokenizer *tokenizer) {
    *format = (struct chat_format){.one_system = takes_one_system(chat),
                                   .shows_response_format = mentions(chat, "response_format")};
    for (size_t i = 0; i < COUNT_OF(known_formats); i++) {
        const struct known_format *known = &known_formats[i];
        if (!find_markers(format, known, chat, tokenizer))
            continue;
        if (format->markers[MARKER_CALL_START].spelling && mentions(chat, known->call_word))
            format->calls = known->calls;
        if (format->markers[MARKER_REASONING_START].spelling)
            format->reasoning_switch = known->reasoning_switch;
        return;
    }
}

const struct chat_format *prompt_builder_format(const struct prompt_builder *b) {
    return &b->format;
}

enum marker chat_format_marker(const struct chat_format *format, int32_t token) {
    int i = 0;
    while (i < MARKER_NONE && (!format->markers[i].spelling || format->markers[i].id != token))
        i++;
    return (enum marker)i;
}

bool chat_format_wraps_text(const struct chat_format *format) {
    return format->markers[MARKER_TEXT_START].spelling != NULL;
}

struct answer_frame chat_format_frame(const struct prompt_builder *b) {
    const struct chat_format *format = &b->format;
    struct answer_frame frame = {.reasoning_start = format->markers[MARKER_REASONING_START].id,
                                 .reasoning_end = format->markers[MARKER_REASONING_END].id,
                                 .text_start = format->markers[MARKER_TEXT_START].id,
                                 .text_end = format->markers[MARKER_TEXT_END].id,
                                 .call_start = format->markers[MARKER_CALL_START].id,
                                 .call_end = format->markers[MARKER_CALL_END].id,
                                 .stop_tokens = b->model.stop_tokens,
                                 .n_stop_tokens = b->model.n_stop_tokens};
    if (frame.call_start >= 0 && frame.call_end >= 0)
        frame.calls = format->calls;
    return frame;
}

static bool ends_turn(const struct prompt_builder *b, uint32_t token) {
    bool found = false;
    for (uint32_t i = 0; i < b->model.n_stop_tokens; i++)
        found |= b->stop_tokens[i] == token;
    return found;
}

/* For a marker that takes several tokens: whether nothing but newlines follows it. */
static bool ends_with(const struct tokenizer *tokenizer, const uint32_t *tokens, size_t count,
                      const char *spelling) {
    size_t whole = strlen(spelling), left = whole;
    while (left > 0 && count > 0) {
        size_t len;
        const char *bytes = tokenizer_bytes(tokenizer, (int32_t)tokens[--count], &len);
        while (left > 0 && len-- > 0)
            if ((left < whole || bytes[len] != '\n') && bytes[len] != spelling[--left])
                return false;
    }
    return left == 0;
}

/* Whether that marker of reasoning is the last of any in the prompt's open turn. */
static bool is_last_marker(const struct prompt_builder *b, const uint32_t *tokens, size_t count,
                           enum marker wanted) {
    const char *spelling = b->format.markers[wanted].spelling;
    if (spelling && b->format.markers[wanted].id < 0)
        return ends_with(b->tokenizer, tokens, count, spelling);
    while (spelling && count > 0 && !ends_turn(b, tokens[--count])) {
        enum marker marker = chat_format_marker(&b->format, (int32_t)tokens[count]);
        if (marker != MARKER_NONE)
            return marker == wanted;
    }
    return false;
}

bool chat_format_may_reason(const struct prompt_builder *b, const uint32_t *tokens, size_t count) {
    return b->format.reasoning_switch && !is_last_marker(b, tokens, count, MARKER_REASONING_END);
}

bool chat_format_in_reasoning(const struct prompt_builder *b, const uint32_t *tokens,
                              size_t count) {
    return is_last_marker(b, tokens, count, MARKER_REASONING_START);
}
