/* Gives a request's messages the form that the template reads, and renders them. jansson has no
 * const sharing, so the casts here are for reference counts; the request's values never change. */
#include <ctype.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/text/template.h"
#include "router/prompt/chat.h"

/* Put after the final message to find its end in the output. The space shows whether the template
 * trims. */
#define CONTINUE_TAG "TESSERA_CONTINUES_HERE "

static void append_string(struct buf *text, const json_t *string) {
    buf_append(text, json_string_value(string), json_string_length(string));
}

/* Takes over `text`, which holds only JSON strings and ASCII. */
static json_t *string_from(struct buf *text) {
    json_t *string = json_stringn_nocheck(text->len ? text->data : "", text->len);
    buf_free(text);
    return string;
}

static json_t *join_parts(const json_t *parts) {
    struct buf text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *piece = json_object_get(json_array_get(parts, i), "text");
        if (i > 0)
            buf_putc(&text, '\n');
        if (json_is_string(piece))
            append_string(&text, piece);
    }
    return string_from(&text);
}

/* Returns a new reference, or NULL if the content can stay as it is. */
static json_t *reshape(json_t *content, enum content_form form) {
    if (form == CONTENT_STRING && !json_is_string(content))
        return join_parts(content);
    if (form == CONTENT_PARTS && json_is_string(content))
        return json_pack("[{s:s, s:O}]", "type", "text", "text", content);
    if (form == CONTENT_PARTS && json_array_size(content) == 0)
        return json_pack("[{s:s, s:s}]", "type", "text", "text", "");
    return NULL;
}

/* Returns a list of shallow copies. */
static json_t *reshape_messages(const json_t *messages, enum content_form form) {
    json_t *copies = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *copy = json_copy(json_array_get(messages, i));
        json_t *content = reshape(json_object_get(copy, "content"), form);
        if (content)
            json_object_set_new(copy, "content", content);
        json_array_append_new(copies, copy);
    }
    return copies;
}

static bool tag_string(json_t *object, const char *key) {
    const json_t *string = json_object_get(object, key);
    if (!json_is_string(string))
        return false;
    struct buf text = {0};
    append_string(&text, string);
    buf_puts(&text, CONTINUE_TAG);
    json_object_set_new(object, key, string_from(&text));
    return true;
}

static enum status tag_final_message(json_t *copies, struct error *err) {
    json_t *message = json_array_get(copies, json_array_size(copies) - 1);
    if (tag_string(message, "content"))
        return ST_OK;
    json_t *parts = json_deep_copy(json_object_get(message, "content"));
    json_object_set_new(message, "content", parts);
    for (size_t i = json_array_size(parts); i-- > 0;)
        if (tag_string(json_array_get(parts, i), "text"))
            return ST_OK;
    return error_set(err, ST_INVALID, "continue_final_message: the final message has no text");
}

static enum status cut_at_tag(struct marked *out, struct error *err) {
    const char *text = out->text.data;
    size_t word = strlen(CONTINUE_TAG) - 1;
    for (size_t end = out->text.len; end >= word; end--) {
        size_t at = end - word;
        if (memcmp(text + at, CONTINUE_TAG, word) != 0)
            continue;
        while (text[end] != ' ' && at > 0 && isspace((unsigned char)text[at - 1]))
            at--;
        marked_truncate(out, at);
        return ST_OK;
    }
    return error_set(err, ST_INVALID,
                     "continue_final_message: the chat template leaves out the final message");
}

static enum status check(const struct chat *chat, const struct prompt_chat *request,
                         struct error *err) {
    static const char *const fields[] = {"messages", "tools", "add_generation_prompt",
                                         "continue_final_message"};
    if (!chat->template)
        return error_set(err, ST_INVALID,
                         "this model has no chat template: send a raw prompt, or start the server "
                         "with --chat-template");
    if (request->continue_final_message && request->add_generation_prompt)
        return error_set(err, ST_INVALID,
                         "continue_final_message needs add_generation_prompt to be false");
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (json_object_get(request->template_kwargs, fields[i]))
            return error_set(err, ST_INVALID,
                             "chat_template_kwargs.%s must be a field of the request itself",
                             fields[i]);
    return ST_OK;
}

enum status chat_render(const struct chat *chat, const struct prompt_chat *request,
                        size_t max_bytes, struct marked *out, struct error *err) {
    TRY(check(chat, request, err));
    json_t *messages = reshape_messages(request->messages, chat->content);
    json_t *user = json_pack("{s:o, s:b, s:O*}", "messages", messages, "add_generation_prompt",
                             request->add_generation_prompt, "tools", request->tools);
    if (request->template_kwargs)
        json_object_update(user, (json_t *)request->template_kwargs);

    enum status status = request->continue_final_message ? tag_final_message(messages, err) : ST_OK;
    struct template_input input = {chat->variables, user, max_bytes};
    if (status == ST_OK && template_render(chat->template, &input, out, err) != ST_OK) {
        if (err->code != ST_TOO_LARGE) {
            err->code = ST_INVALID;
            error_prefix(err, "the chat template cannot render these messages");
        }
        status = err->code;
    }
    if (status == ST_OK && request->continue_final_message)
        status = cut_at_tag(out, err);
    json_decref(user);
    return status;
}
