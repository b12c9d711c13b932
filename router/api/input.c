/* What the model reads: raw prompts and pictures. */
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

static void refuse_image_settings(const struct fields *f) {
    static const char *const limits[] = {"min_pixels", "max_pixels"};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (fields_get(f, limits[i]))
            fields_fail(f, limits[i], "is not supported: use mm_processor_kwargs");
    const json_t *detail = fields_get(f, "detail");
    if (detail && !request_is_word(detail, "auto") && !request_is_word(detail, "high"))
        fields_fail(f, "detail", "must be auto or high; for fewer tiles use mm_processor_kwargs");
}

bool request_read_image_part(struct request *r, const struct fields *part) {
    if (!request_is_word(fields_get(part, "type"), "image_url"))
        return false;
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
    return true;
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
