/* What the model reads: messages, raw prompts and their pictures. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/base64.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/request.h"

bool request_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

/* Adds an image and returns where its `room` bytes go, or NULL. */
static uint8_t *new_image(struct request *r, size_t room, struct error *err) {
    if (r->n_images == r->service->max_images) {
        error_set(err, ST_TOO_LARGE, "the request has more images than --limit-mm-per-prompt (%u)",
                  r->service->max_images);
        return NULL;
    }
    uint8_t *data = malloc(room + 1);
    if (!data) {
        error_set(err, ST_NO_MEMORY, "no memory for image %u", r->n_images + 1);
        return NULL;
    }
    r->images = xrealloc(r->images, r->n_images + 1, sizeof *r->images);
    r->images[r->n_images++] = (struct image_file){.data = data};
    return data;
}

static enum status close_image(struct request *r, size_t len, struct error *err) {
    int64_t limit = r->service->options->max_image_bytes;
    r->images[r->n_images - 1].len = len;
    if (len > (size_t)limit)
        return error_set(err, ST_TOO_LARGE,
                         "image %u is %zu bytes, more than --max-image-bytes (%" PRId64 ")",
                         r->n_images, len, limit);
    return ST_OK;
}

enum status request_add_image(struct request *r, const void *data, size_t len, struct error *err) {
    uint8_t *copy = new_image(r, len, err);
    if (!copy)
        return err->code;
    memcpy(copy, data, len);
    return close_image(r, len, err);
}

/* The media type is not read: the format comes from the bytes. */
static void read_data_url(struct request *r, const struct fields *f, const char *key,
                          const json_t *value) {
    const char *url = json_string_value(value);
    const char *comma = url ? memchr(url, ',', MIN(json_string_length(value), 256)) : NULL;
    if (!url)
        fields_fail(f, key, "must be a string");
    else if (strncasecmp(url, "http:", 5) == 0 || strncasecmp(url, "https:", 6) == 0)
        fields_fail(f, key, "is an http(s) URL, and those are not fetched: send a data URL");
    else if (strncasecmp(url, "data:", 5) != 0 || !comma || comma - url < 12 ||
             strncasecmp(comma - 7, ";base64", 7) != 0)
        fields_fail(f, key, "must be a data URL, such as data:image/png;base64,...");
    if (!comma || f->err->code != ST_OK)
        return;
    size_t len = json_string_length(value) - (size_t)(comma + 1 - url), size;
    uint8_t *data = new_image(r, base64_decoded_room(len), f->err);
    if (!data)
        return;
    if (base64_decode(comma + 1, len, data, &size))
        close_image(r, size, f->err);
    else if (size == len)
        fields_fail(f, key, "is not valid base64: it is cut short");
    else
        fields_fail(f, key, "is not valid base64: see character %zu after the comma", size + 1);
}

void request_read_images(struct request *r, const struct fields *f) {
    const json_t *images = fields_array(f, "images");
    for (size_t i = 0; i < json_array_size(images) && f->err->code == ST_OK; i++) {
        char key[32];
        snprintf(key, sizeof key, "images[%zu]", i);
        read_data_url(r, f, key, json_array_get(images, i));
    }
}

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

static void refuse_image_settings(const struct fields *f) {
    static const char *const limits[] = {"min_pixels", "max_pixels"};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (fields_get(f, limits[i]))
            fields_fail(f, limits[i], "is not supported: use mm_processor_kwargs");
    const json_t *detail = fields_get(f, "detail");
    if (detail && !request_is_word(detail, "auto") && !request_is_word(detail, "high"))
        fields_fail(f, "detail", "must be auto or high; for fewer tiles use mm_processor_kwargs");
}

static void read_image_part(struct request *r, const struct fields *part) {
    fields_require(part, "image_url");
    refuse_image_settings(part);
    const json_t *url = fields_get(part, "image_url");
    if (json_is_string(url)) {
        read_data_url(r, part, "image_url", url);
    } else {
        struct fields image = fields_child(part, "image_url");
        refuse_image_settings(&image);
        read_data_url(r, &image, "url", fields_get(&image, "url"));
    }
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
        } else if (request_is_word(type, "image_url")) {
            read_image_part(r, &part);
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

uint32_t *request_read_ids(const struct request *r, const struct fields *f, const char *key,
                           const json_t *list) {
    uint32_t vocab_size = r->service->model->vocab_size;
    uint32_t *ids = xcalloc(json_array_size(list), sizeof *ids);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
        if (value < 0 || value >= vocab_size)
            fields_fail(f, key, "must hold token ids from 0 to %u, and item %zu is not one",
                        vocab_size - 1, i);
        ids[i] = (uint32_t)value;
    }
    return ids;
}

void request_read_prompt(struct request *r, const struct fields *f) {
    fields_require(f, "prompt");
    const json_t *prompt = fields_get(f, "prompt"), *first = json_array_get(prompt, 0);
    if (json_is_string(first) || json_is_array(first)) {
        if (json_array_size(prompt) > 1)
            fields_fail(f, "prompt", "holds several prompts: send one a request");
        prompt = first;
    }
    if (json_is_string(prompt)) {
        r->input.kind = PROMPT_TEXT;
        r->input.text = json_string_value(prompt);
        r->input.text_len = json_string_length(prompt);
    } else if (json_is_array(prompt)) {
        r->input.kind = PROMPT_TOKENS;
        r->input.tokens = request_read_ids(r, f, "prompt", prompt);
        r->input.n_tokens = json_array_size(prompt);
    } else {
        fields_fail(f, "prompt", "must be a string or a list of token ids");
    }
    r->input.add_special_tokens = fields_bool(f, "add_special_tokens", true);
    r->input.mm_processor_kwargs = fields_child(f, "mm_processor_kwargs").object;
    request_read_images(r, f);
}
