/* A chat's messages, put into the form that templates read. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/api/conversation.h"

struct fields conversation_item(const struct fields *f, const char *key, size_t i) {
    char name[48];
    snprintf(name, sizeof name, "%s[%zu]", key, i);
    struct fields item = {.object = json_array_get(fields_get(f, key), i), .err = f->err};
    snprintf(item.path, sizeof item.path, "%.46s%s.", f->path, name);
    if (!json_is_object(item.object))
        fields_fail(f, name, "must be an object");
    return item;
}

bool conversation_has_role(const json_t *message, const char *role) {
    return request_is_word(json_object_get(message, "role"), role);
}

/* The key under which a part of this type has its text, or NULL. */
static const char *text_key(const json_t *type) {
    if (request_is_word(type, "text") || request_is_word(type, "input_text") ||
        request_is_word(type, "output_text"))
        return "text";
    return request_is_word(type, "refusal") ? "refusal" : NULL;
}

static json_t *text_part(json_t *text) {
    return json_pack("{sssO}", "type", "text", "text", text);
}

/* Returns the part as the planner wants it; NULL if it is reasoning, or wrong. It has no other key,
 * since templates take anything with an `image_url`, even a null one, for a picture. */
static json_t *read_part(struct request *r, const struct fields *message, size_t i) {
    json_t *given = json_array_get(fields_get(message, "content"), i);
    if (json_is_string(given))
        return text_part(given);
    struct fields part = conversation_item(message, "content", i);
    fields_require(&part, "type");
    const char *key = text_key(fields_get(&part, "type"));
    if (key) {
        fields_require(&part, key);
        return fields_string(&part, key, NULL) ? text_part(fields_get(&part, key)) : NULL;
    }
    if (request_is_word(fields_get(&part, "type"), "thinking") &&
        conversation_has_role(message->object, "assistant")) {
        if (fields_string(&part, "thinking", NULL))
            json_object_set((json_t *)message->object, "reasoning", fields_get(&part, "thinking"));
        return NULL;
    }
    if (request_read_image_part(r, &part))
        return json_pack("{ss}", "type", "image");
    fields_fail(&part, "type", "'%.40s' is not supported: send text or image_url",
                fields_string(&part, "type", ""));
    return NULL;
}

static json_t *read_parts(struct request *r, const struct fields *message) {
    json_t *parts = json_array();
    size_t count = json_array_size(fields_get(message, "content"));
    for (size_t i = 0; i < count && message->err->code == ST_OK; i++)
        json_array_append_new(parts, read_part(r, message, i));
    return parts;
}

/* Templates ask whether a key is there, and clients send null or [] to mean that it is not. */
static void drop_empty_keys(json_t *message) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(message, next, key, value) {
        bool empty = json_is_null(value) || (json_is_array(value) && !json_array_size(value));
        if (empty && strcmp(key, "content") != 0)
            json_object_del(message, key);
    }
}

static void refuse_images_key(const struct fields *f) {
    if (json_array_size(fields_get(f, "images")) > 0)
        fields_fail(f, "images",
                    "is not read in a chat: send image_url parts in a message's content");
}

/* Clients and templates each know reasoning by one of its two names. */
static void read_past_reasoning(const struct fields *f, json_t *message) {
    json_t *text = fields_get(f, "reasoning_content");
    if (json_string_length(text) == 0)
        text = fields_get(f, "reasoning");
    if (!json_is_string(text)) { /* at most another server's handle on it */
        json_object_del(message, "reasoning");
        return;
    }
    json_object_set(message, "reasoning", text);
    json_object_set(message, "reasoning_content", text);
}

static void read_role(const struct request *r, const struct fields *f) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    bool known = false;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        known |= conversation_has_role(f->object, roles[i]);
    if (!known)
        fields_fail(f, "role", "must be system, developer, user, assistant or tool");
    if (conversation_has_role(f->object, "tool") && !request_format(r)->calls)
        fields_fail(f, "role", "is tool, and " NO_TOOL_CALLING);
    if (fields_get(f, "tool_calls") && !request_format(r)->calls)
        fields_fail(f, "tool_calls", "is given, and " NO_TOOL_CALLING);
    if (fields_get(f, "tool_calls") && !conversation_has_role(f->object, "assistant"))
        fields_fail(f, "tool_calls", "belongs in a message from the assistant");
    if (fields_get(f, "function_call"))
        fields_fail(f, "function_call", "is not supported: use tool_calls");
    if (fields_get(f, "audio"))
        fields_fail(f, "audio", "is not supported");
}

static void read_message(struct request *r, const struct fields *f, json_t *message) {
    drop_empty_keys(message);
    if (conversation_has_role(message, "developer"))
        json_string_set(fields_get(f, "role"), "system");
    read_role(r, f);
    refuse_images_key(f);
    bool from_assistant = conversation_has_role(message, "assistant");

    json_t *content = fields_get(f, "content");
    if (!content && (from_assistant || conversation_has_role(message, "tool")))
        json_object_set_new(message, "content", json_string(fields_string(f, "refusal", "")));
    else if (!json_is_string(content) && !json_is_array(content))
        fields_fail(f, "content", "must be a string or a list of parts");
    if (json_is_array(content))
        json_object_set_new(message, "content", read_parts(r, f));
    if (from_assistant)
        read_past_reasoning(f, message);
}

static void append_system_text(const struct fields *message, struct buf *out) {
    const json_t *content = fields_get(message, "content");
    size_t count = json_is_array(content) ? json_array_size(content) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *text =
            json_is_array(content) ? json_object_get(json_array_get(content, i), "text") : content;
        if (!text)
            fields_fail(message, "content", "may hold no picture in a system message");
        if (json_string_length(text) == 0)
            continue;
        buf_puts(out, out->len == 0 ? "" : i == 0 ? "\n\n" : "\n");
        buf_append(out, json_string_value(text), json_string_length(text));
    }
}

/* For a template that takes only one, at the start. */
static void merge_system_messages(const struct fields *f, json_t *messages) {
    bool misplaced = false;
    for (size_t i = 1; i < json_array_size(messages); i++)
        misplaced |= conversation_has_role(json_array_get(messages, i), "system");
    if (!misplaced)
        return;
    struct buf text = {0};
    json_t *others = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        struct fields message = conversation_item(f, "messages", i);
        if (conversation_has_role(message.object, "system"))
            append_system_text(&message, &text);
        else
            json_array_append(others, json_array_get(messages, i));
    }
    json_array_clear(messages);
    json_t *content = json_stringn_nocheck(text.len ? text.data : "", text.len);
    json_array_append_new(messages, json_pack("{ssso}", "role", "system", "content", content));
    json_array_extend(messages, others);
    json_decref(others);
    buf_free(&text);
}

static void read_messages(struct request *r, const struct fields *f, json_t *messages) {
    /* Pictures are read in the order that they will be shown in. */
    size_t count = json_array_size(messages), *order = conversation_read_history(r, f);
    json_t *ordered = json_array();
    for (size_t i = 0; i < count && f->err->code == ST_OK; i++) {
        struct fields message = conversation_item(f, "messages", order[i]);
        if (f->err->code == ST_OK)
            read_message(r, &message, json_array_get(messages, order[i]));
        json_array_append(ordered, json_array_get(messages, order[i]));
    }
    json_array_clear(messages);
    json_array_extend(messages, ordered);
    json_decref(ordered);
    free(order);
    if (f->err->code == ST_OK && request_format(r)->one_system)
        merge_system_messages(f, messages);
}

void request_read_chat(struct request *r, const struct fields *f) {
    struct prompt_chat *chat = &r->input.chat;
    r->input.kind = PROMPT_CHAT;
    r->input.mm_processor_kwargs = fields_child(f, "mm_processor_kwargs").object;
    chat->template_kwargs = fields_child(f, "chat_template_kwargs").object;
    fields_require(f, "messages");
    json_t *messages = fields_array(f, "messages");
    chat->messages = messages;
    if (json_array_size(messages) == 0)
        fields_fail(f, "messages", "must hold at least one message");
    if (f->err->code != ST_OK)
        return;
    conversation_read_tools(r, f);
    conversation_read_reasoning(r, f);
    conversation_read_format(r, f);
    read_messages(r, f, messages);
    request_refuse_unread_images(r, f);

    chat->continue_final_message = fields_bool(f, "continue_final_message", false);
    chat->add_generation_prompt =
        fields_bool(f, "add_generation_prompt", !chat->continue_final_message);
    if (chat->add_generation_prompt && chat->continue_final_message)
        fields_fail(f, "continue_final_message", "and add_generation_prompt cannot both be true");
    if (fields_bool(f, "add_special_tokens", false))
        fields_fail(f, "add_special_tokens",
                    "is not supported in a chat, whose template adds them");
}
