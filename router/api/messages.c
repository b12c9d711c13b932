/* A chat's messages, put into the form that templates read. */
#include <stdio.h>
#include <string.h>

#include "router/api/request.h"

/* A reader for item i of the list under `key`, which must be an object. */
static struct fields item_of(const struct fields *f, const char *key, size_t i) {
    char name[32];
    snprintf(name, sizeof name, "%s[%zu]", key, i);
    struct fields item = {.object = json_array_get(fields_get(f, key), i), .err = f->err};
    snprintf(item.path, sizeof item.path, "%.60s%s.", f->path, name);
    if (!json_is_object(item.object))
        fields_fail(f, name, "must be an object");
    return item;
}

/* Leaves {"type": "image"} in the place of each picture, as the planner wants it. */
static void read_parts(struct request *r, const struct fields *message, json_t *parts) {
    for (size_t i = 0; i < json_array_size(parts) && message->err->code == ST_OK; i++) {
        struct fields part = item_of(message, "content", i);
        fields_require(&part, "type");
        const json_t *type = fields_get(&part, "type");
        if (request_is_word(type, "text")) {
            fields_require(&part, "text");
            fields_string(&part, "text", NULL);
        } else if (request_read_image_part(r, &part)) {
            json_array_set_new(parts, i, json_pack("{ss}", "type", "image"));
        } else {
            fields_fail(&part, "type", "'%.40s' is not supported: send text or image_url",
                        fields_string(&part, "type", ""));
        }
    }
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

static void read_message(struct request *r, const struct fields *f, json_t *message) {
    drop_empty_keys(message);
    json_t *role = fields_get(f, "role"), *content = fields_get(f, "content");
    if (request_is_word(role, "developer"))
        json_string_set(role, "system");
    bool from_assistant = request_is_word(role, "assistant");
    if (request_is_word(role, "tool") || request_is_word(role, "function"))
        fields_fail(f, "role", "is %s, and tool calling is not supported", json_string_value(role));
    if (!from_assistant && !request_is_word(role, "user") && !request_is_word(role, "system"))
        fields_fail(f, "role", "must be system, developer, user or assistant");
    request_refuse_unsupported(f);
    refuse_images_key(f);

    if (json_is_array(content))
        read_parts(r, f, content);
    else if (!content && from_assistant)
        json_object_set_new(message, "content", json_string(""));
    else if (!json_is_string(content))
        fields_fail(f, "content", "must be a string or a list of parts");
}

void request_read_chat(struct request *r, const struct fields *f) {
    fields_require(f, "messages");
    json_t *messages = fields_array(f, "messages");
    if (json_array_size(messages) == 0)
        fields_fail(f, "messages", "must hold at least one message");
    for (size_t i = 0; i < json_array_size(messages) && f->err->code == ST_OK; i++) {
        struct fields message = item_of(f, "messages", i);
        read_message(r, &message, json_array_get(messages, i));
    }
    refuse_images_key(f);

    struct prompt_chat *chat = &r->input.chat;
    r->input.kind = PROMPT_CHAT;
    r->input.mm_processor_kwargs = fields_child(f, "mm_processor_kwargs").object;
    chat->messages = messages;
    chat->template_kwargs = fields_child(f, "chat_template_kwargs").object;
    chat->continue_final_message = fields_bool(f, "continue_final_message", false);
    chat->add_generation_prompt =
        fields_bool(f, "add_generation_prompt", !chat->continue_final_message);
    if (chat->add_generation_prompt && chat->continue_final_message)
        fields_fail(f, "continue_final_message", "and add_generation_prompt cannot both be true");
    if (fields_bool(f, "add_special_tokens", false))
        fields_fail(f, "add_special_tokens",
                    "is not supported in a chat, whose template adds them");
}
