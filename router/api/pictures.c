/* A request's pictures: where each comes from, and the limits that come with it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/data_url.h"
#include "router/api/request.h"

/* Adds an image with no bytes yet, or returns NULL. */
static struct image_file *new_image(struct request *r, struct error *err) {
    if (r->n_images == r->service->max_images) {
        error_set(err, ST_TOO_LARGE, "the request has more images than --limit-mm-per-prompt (%u)",
                  r->service->max_images);
        return NULL;
    }
    r->images = xrealloc(r->images, r->n_images + 1, sizeof *r->images);
    r->limits = xrealloc(r->limits, r->n_images + 1, sizeof *r->limits);
    r->images[r->n_images] = (struct image_file){0};
    r->limits[r->n_images] = (struct picture_limits){0};
    return &r->images[r->n_images++];
}

/* Adds an image and returns where its `room` bytes go, or NULL. */
static uint8_t *open_image(struct request *r, size_t room, struct error *err) {
    struct image_file *image = new_image(r, err);
    if (!image)
        return NULL;
    uint8_t *data = malloc(room + 1);
    if (!data)
        error_set(err, ST_NO_MEMORY, "no memory for image %u", r->n_images);
    image->data = data;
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
    uint8_t *copy = open_image(r, len, err);
    if (!copy)
        return err->code;
    memcpy(copy, data, len);
    return close_image(r, len, err);
}

static void read_data_url(struct request *r, const struct fields *f, const char *key,
                          const struct data_url *url) {
    uint8_t *data = open_image(r, data_url_room(url), f->err);
    struct error why;
    size_t size;
    if (data && data_url_decode(url, data, &size, &why) == ST_OK)
        close_image(r, size, f->err);
    else if (data)
        fields_fail(f, key, "%s", why.text);
}

static void read_web_url(struct request *r, const struct fields *f, const char *key,
                         const char *url) {
    const struct router_options *options = r->service->options;
    struct error why;
    if (!options->enable_image_urls)
        fields_fail(f, key, "is an http(s) URL, and this server fetches none: send a data URL");
    else if (fetch_check_url(url, options->allowed_media_domains, &why) != ST_OK)
        fields_fail(f, key, "cannot be fetched: %s", why.text);
    struct image_file *image = f->err->code == ST_OK ? new_image(r, f->err) : NULL;
    if (image && !downloads_take(&r->downloads, image))
        downloads_ask(&r->downloads, url, xasprintf("%s%s", f->path, key));
}

static void read_source(struct request *r, const struct fields *f, const char *key,
                        const json_t *value) {
    if (!json_is_string(value))
        fields_fail(f, key, "must be a string");
    if (f->err->code != ST_OK)
        return;
    const char *text = json_string_value(value), *start = text + strspn(text, " \t\r\n");
    size_t len = json_string_length(value);
    struct data_url url;
    if (data_url_parse(text, len, &url))
        read_data_url(r, f, key, &url);
    else if ((strncasecmp(start, "http:", 5) == 0 || strncasecmp(start, "https:", 6) == 0) &&
             strlen(text) == len)
        read_web_url(r, f, key, start);
    else
        fields_fail(f, key,
                    "must be an http(s) URL or a data URL, such as data:image/png;base64,...; "
                    "paths and file: URLs are never read");
}

static void read_listed(struct request *r, const struct fields *f, size_t i) {
    char key[32];
    snprintf(key, sizeof key, "images[%zu]", i);
    read_source(r, f, key, json_array_get(fields_get(f, "images"), i));
}

void request_read_images(struct request *r, const struct fields *f) {
    const json_t *images = fields_array(f, "images");
    for (size_t i = 0; i < json_array_size(images) && f->err->code == ST_OK; i++)
        read_listed(r, f, i);
}

static void read_limits(const struct fields *f, struct picture_limits *limits) {
    picture_limits_read(f, limits);
    const json_t *detail = fields_get(f, "detail");
    limits->low_detail |= request_is_word(detail, "low");
    if (detail && !request_is_word(detail, "low") && !request_is_word(detail, "auto") &&
        !request_is_word(detail, "high") && !request_is_word(detail, "original"))
        fields_fail(f, "detail", "must be auto, low, high or original");
    static const char *const sizes[] = {"resized_width", "resized_height"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (fields_get(f, sizes[i]))
            fields_fail(f, sizes[i], "is not supported: use min_pixels and max_pixels");
}

/* Where clients put a picture: in a part, or in an object that the part has there. */
static const char *source_key(const struct fields *f) {
    static const char *const keys[] = {"image_url", "image",  "url", "base64",
                                       "data",      "source", "path"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (fields_get(f, keys[i]))
            return keys[i];
    return NULL;
}

/* For a part that only marks a place, as in the chats that transformers takes. */
static void read_next_listed(struct request *r, const struct fields *part) {
    struct fields body = {.object = r->json, .err = part->err};
    if (r->n_listed_read < json_array_size(fields_array(&body, "images")))
        read_listed(r, &body, r->n_listed_read++);
    else
        fields_fail(part, "image", "is required, since the request's images have none left for it");
}

bool request_read_image_part(struct request *r, const struct fields *part) {
    const json_t *type = fields_get(part, "type");
    bool may_be_bare = request_is_word(type, "image");
    if (!may_be_bare && !request_is_word(type, "image_url") &&
        !request_is_word(type, "input_image"))
        return false;
    struct picture_limits limits = {0};
    read_limits(part, &limits);
    const char *key = source_key(part);
    if (!key && may_be_bare) {
        read_next_listed(r, part);
    } else if (!key) {
        fields_require(part, "image_url");
    } else if (json_is_string(fields_get(part, key))) {
        read_source(r, part, key, fields_get(part, key));
    } else {
        struct fields inner = fields_child(part, key);
        read_limits(&inner, &limits);
        key = source_key(&inner) ? source_key(&inner) : "url";
        read_source(r, &inner, key, fields_get(&inner, key));
    }
    if (part->err->code == ST_OK)
        r->limits[r->n_images - 1] = limits;
    return true;
}

void request_refuse_unread_images(const struct request *r, const struct fields *f) {
    size_t listed = json_array_size(fields_array(f, "images"));
    if (listed > r->n_listed_read)
        fields_fail(f, "images",
                    "has %zu, and the messages have %u parts {\"type\": \"image\"} to take them: "
                    "add those, or send image_url parts",
                    listed, r->n_listed_read);
}
