/* What decides the shape of an answer: whether it has reasoning, and the grammar that holds it. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/api/conversation.h"

enum { MOST_GRAMMAR_BYTES = 32 << 20 }; /* of a request: each choice sends its worker a copy */

void conversation_offer(struct request *r, const struct fields *f, const char *name,
                        json_t *value) {
    struct prompt_chat *chat = &r->input.chat;
    if (!chat->template_kwargs) {
        json_object_set_new((json_t *)f->object, "chat_template_kwargs", json_object());
        chat->template_kwargs = fields_get(f, "chat_template_kwargs");
    }
    json_t *given = json_object_get(chat->template_kwargs, name);
    if (given && !json_is_null(given))
        json_decref(value);
    else
        json_object_set_new((json_t *)chat->template_kwargs, name, value);
}

/* What the fields read so far say of reasoning. */
struct wish {
    bool on;
    const char *key; /* NULL if none has said anything */
};

static void note_wish(struct wish *wish, const struct fields *f, const char *key, bool on) {
    if (wish->key && wish->on != on)
        fields_fail(f, key, "turns reasoning %s, and %s turns it %s", on ? "on" : "off", wish->key,
                    on ? "off" : "on");
    *wish = (struct wish){on, key};
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcasecmp(*words, word) != 0)
        words++;
    return *words != NULL;
}

/* Servers differ on whether each of these fields is a flag or a level, so any may be either. */
static void read_switch(struct wish *wish, const struct fields *f, const char *key) {
    static const char *const off[] = {"none", "false", "off", "disabled", NULL};
    static const char *const on[] = {"minimal", "low", "medium",  "high",     "xhigh", "max",
                                     "true",    "on",  "enabled", "adaptive", NULL};
    static const char *const neither[] = {"", "auto", "default", NULL};
    const json_t *value = fields_get(f, key);
    const char *word = json_string_value(value);
    if (json_is_boolean(value) || json_is_integer(value))
        note_wish(wish, f, key, json_is_true(value) || json_integer_value(value) != 0);
    else if (word && (is_among(word, on) || is_among(word, off)))
        note_wish(wish, f, key, is_among(word, on));
    else if (value && !(word && is_among(word, neither)))
        fields_fail(f, key, "must be true, false, none, minimal, low, medium, high, xhigh or max");
}

static struct fields read_switch_or_object(struct wish *wish, const struct fields *f,
                                           const char *key) {
    if (json_is_object(fields_get(f, key)))
        return fields_child(f, key);
    read_switch(wish, f, key);
    return (struct fields){.err = f->err};
}

/* OpenRouter's `reasoning`, and the `thinking` of DeepSeek and Anthropic. */
static void read_other_apis(struct request *r, struct wish *wish, const struct fields *f) {
    struct fields reasoning = read_switch_or_object(wish, f, "reasoning");
    struct fields thinking = read_switch_or_object(wish, f, "thinking");
    read_switch(wish, &reasoning, "effort");
    read_switch(wish, &reasoning, "enabled");
    r->hide_reasoning |= fields_bool(&reasoning, "exclude", false);
    const char *type = fields_string(&thinking, "type", NULL);
    if (type)
        note_wish(wish, f, "thinking", strcmp(type, "disabled") != 0);
    request_note_reasoning_budget(r, &reasoning, "max_tokens");
    request_note_reasoning_budget(r, &thinking, "budget_tokens");
}

void conversation_read_reasoning(struct request *r, const struct fields *f) {
    struct wish wish = {0};
    read_switch(&wish, f, "reasoning_effort");
    if (wish.key)
        conversation_offer(r, f, wish.key, json_incref(fields_get(f, wish.key)));
    const char *name = request_format(r)->reasoning_switch;
    if (!name) /* there is nothing to switch */
        return;
    struct fields kwargs = fields_child(f, "chat_template_kwargs");
    r->hide_reasoning = !fields_bool(f, "include_reasoning", true);
    read_switch(&wish, f, "enable_thinking");
    read_other_apis(r, &wish, f);
    read_switch(&wish, &kwargs, "reasoning_effort");
    read_switch(&wish, &kwargs, "enable_thinking");
    read_other_apis(r, &wish, &kwargs);
    r->reasoning_off_field = wish.on ? NULL : wish.key;
    /* Templates compare it with true and false, and a null would hide the default. */
    json_object_del((json_t *)kwargs.object, name);
    if (wish.key)
        conversation_offer(r, f, name, json_boolean(wish.on));
}

void conversation_read_format(struct request *r, const struct fields *f) {
    struct constraint *c = &r->constraint;
    constraint_read(f, c);
    if (!request_format(r)->shows_response_format || f->err->code != ST_OK ||
        (c->content != CONTENT_OBJECT && c->content != CONTENT_SCHEMA))
        return;
    char *schema = c->content == CONTENT_SCHEMA
                       ? json_dumps(c->rule, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15))
                       : NULL;
    conversation_offer(r, f, "response_format",
                       json_pack("{ssss*}", "type", "json_object", "json_schema", schema));
    free(schema);
}

/* A grammar knows markers only as tokens, and starts where an answer does. */
static enum status check_enforceable(const struct request *r, const struct answer_frame *frame,
                                     struct error *err) {
    const struct constraint *c = &r->constraint;
    const char *field = c->must_call ? "tool_choice" : c->content ? c->field : NULL;
    if (field && r->input.chat.continue_final_message)
        return error_set(err, ST_INVALID, "%s cannot stand beside continue_final_message", field);
    if (field && ((c->tools && !frame->calls) || (c->in_reasoning && frame->reasoning_end < 0)))
        return error_set(err, ST_INVALID,
                         "%s cannot be enforced: the tokenizer has no tokens for the chat "
                         "template's markers",
                         field);
    return ST_OK;
}

static enum status compile(struct request *r, const struct answer_frame *frame, struct error *err) {
    r->constraint.min_tokens = r->settings.min_tokens;
    TRY(constraint_compile(&r->constraint, frame, &r->grammar, err));
    if (r->grammar.len * r->n_choices > MOST_GRAMMAR_BYTES)
        return error_set(err, ST_INVALID,
                         "n is %u, and can be at most %zu with a grammar as large as this answer's",
                         r->n_choices, MOST_GRAMMAR_BYTES / r->grammar.len);
    r->settings.grammar = (ProtobufCBinaryData){r->grammar.len, (uint8_t *)r->grammar.data};
    return ST_OK;
}

enum status request_shape_text(struct request *r, struct error *err) {
    struct answer_frame frame = chat_format_frame(r->service->builder);
    frame.reasoning_end = frame.text_start = frame.text_end = frame.call_start = frame.call_end =
        -1;
    frame.calls = CALL_SYNTAX_NONE;
    return compile(r, &frame, err);
}

enum status request_shape_message(struct request *r, struct error *err) {
    const struct prompt_builder *builder = r->service->builder;
    struct constraint *c = &r->constraint;
    struct answer_frame frame = chat_format_frame(builder);
    c->in_reasoning = chat_format_in_reasoning(builder, r->prompt.tokens, r->prompt.n_tokens);
    if (c->in_reasoning && r->reasoning_off_field && r->input.chat.add_generation_prompt)
        return error_set(err, ST_INVALID,
                         "%s turns reasoning off, but this chat template always begins with it",
                         r->reasoning_off_field);
    TRY(check_enforceable(r, &frame, err));
    /* Under tool_choice "none" the model sees the tools, but cannot begin a call. */
    if (r->input.chat.tools && !c->tools && frame.call_start >= 0)
        TRY(request_ban_token(r, (uint32_t)frame.call_start, err));
    if (!frame.calls || r->input.chat.continue_final_message)
        c->tools = NULL;
    TRY(compile(r, &frame, err));
    static const struct chat_format unmarked = {0};
    bool sorted = r->service->options->separate_reasoning || r->tools || r->hide_reasoning;
    answer_begin_message(&r->answer,
                         (struct message_rules){.format = sorted ? request_format(r) : &unmarked,
                                                .tools = r->tools,
                                                .in_reasoning = sorted && c->in_reasoning,
                                                .exact = r->grammar.len > 0,
                                                .one_call = c->one_call});
    return ST_OK;
}
