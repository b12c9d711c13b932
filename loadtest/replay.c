#include "loadtest/replay.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/json.h"
#include "lib/base/mem.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct entry {
    char *body;
    enum route route;
    bool has_images;
};

struct replay {
    struct entry *entries;
    size_t count, capacity;
};

static bool has_images(const json_t *body) {
    const json_t *messages = json_object_get(body, "messages");
    for (size_t m = 0; m < json_array_size(messages); m++) {
        const json_t *parts = json_object_get(json_array_get(messages, m), "content");
        for (size_t p = 0; p < json_array_size(parts); p++)
            if (json_object_get(json_array_get(parts, p), "image_url"))
                return true;
    }
    return json_array_size(json_object_get(body, "images"));
}

static enum status add_request(struct replay *r, json_t *line, const char *model,
                               struct error *err) {
    /* A line of OpenAI's batch files holds its request under "body". */
    json_t *body = json_object_get(line, "body") ? json_object_get(line, "body") : line;
    struct fields fields = {.object = body, .err = err};
    bool chat = fields_get(&fields, "messages");
    if (!chat && !fields_get(&fields, "prompt"))
        return error_set(err, ST_INVALID, "expected an object with \"messages\" or \"prompt\"");
    json_object_set_new(body, "model", json_string(model));
    json_object_set_new(body, "stream", json_true());
    json_object_set_new(body, "stream_options", json_pack("{s:b}", "include_usage", 1));
    r->entries = xgrow(r->entries, &r->capacity, r->count + 1, sizeof *r->entries);
    r->entries[r->count++] = (struct entry){
        json_dumps(body, JSON_COMPACT), chat ? ROUTE_CHAT : ROUTE_COMPLETIONS, has_images(body)};
    return ST_OK;
}

static enum status add_line(struct replay *r, const char *text, size_t len, const char *model,
                            struct error *err) {
    /* Files that were joined have a mark where each began. */
    size_t mark = strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    if (mark + strspn(text + mark, " \t\r") >= len)
        return ST_OK;
    json_error_t problem;
    json_t *line = json_loadb(text + mark, len - mark, JSON_ALLOW_NUL, &problem);
    if (!line)
        return error_set(err, ST_INVALID,
                         "%s at column %d; the file must be UTF-8, with one JSON object a line",
                         problem.text, problem.column);
    enum status status = add_request(r, line, model, err);
    json_decref(line);
    return status;
}

static enum status add_lines(struct replay *r, const struct buf *text, const char *model,
                             struct error *err) {
    for (size_t at = 0, number = 1; at < text->len; number++) {
        const char *start = text->data + at, *end = memchr(start, '\n', text->len - at);
        size_t len = end ? (size_t)(end - start) : text->len - at;
        if (add_line(r, start, len, model, err) != ST_OK)
            return error_prefix(err, "line %zu", number);
        at += len + 1;
    }
    return r->count ? ST_OK : error_set(err, ST_INVALID, "the file holds no request");
}

/* In pieces, since a pipe has no size to check first. */
static enum status read_bounded(const char *path, size_t max_bytes, struct buf *text,
                                struct error *err) {
    enum { PIECE = 1 << 16 };
    FILE *file = fopen(path, "rb");
    if (!file)
        return error_set(err, ST_INVALID, "%s", strerror(errno));
    while (text->len <= max_bytes && !feof(file) && !ferror(file))
        buf_commit(text, fread(buf_reserve(text, PIECE), 1, PIECE, file));
    enum status status = ferror(file) ? error_set(err, ST_INVALID, "%s", strerror(errno)) : ST_OK;
    fclose(file);
    if (text->len > max_bytes)
        return error_set(err, ST_TOO_LARGE, "the file is larger than --max-image-memory");
    return status;
}

struct replay *replay_read(const char *path, const char *model, size_t max_bytes,
                           struct error *err) {
    struct replay *r = xcalloc(1, sizeof *r);
    struct buf text = {0};
    if (read_bounded(path, max_bytes, &text, err) != ST_OK ||
        add_lines(r, &text, model, err) != ST_OK) {
        error_prefix(err, "--replay %s", path);
        replay_free(r);
        r = NULL;
    }
    buf_free(&text);
    return r;
}

void replay_free(struct replay *r) {
    if (!r)
        return;
    for (size_t i = 0; i < r->count; i++)
        free(r->entries[i].body);
    free(r->entries);
    free(r);
}

size_t replay_count(const struct replay *r) {
    return r->count;
}

void replay_request(const struct replay *r, size_t number, struct request *out) {
    const struct entry *entry = &r->entries[number % r->count];
    out->route = entry->route;
    out->has_images = entry->has_images;
    buf_puts(&out->body, entry->body);
}
