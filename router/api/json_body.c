/* jansson reads about 65 MB a second, and most of a body is base64. So one quick pass checks the
 * limits and finds long strings that need no decoding; jansson reads the rest, with "\u0000N" in
 * place of the Nth of them, and they are copied into its tree afterwards. */
#include "router/api/json_body.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"
#include "lib/base/mem.h"

#define MARK "\\u0000"

enum { LONG_STRING_BYTES = 1024, BLOCK = 64 };

struct lifted {
    const char *text;
    size_t len;
};

struct scan {
    const char *text, *end;
    struct lifted *lifted;
    size_t n_lifted, capacity;
    bool marked; /* one of the client's own strings could pass for a stand-in */
};

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

/* Printable ASCII with no escape. Blocks of a fixed length let the compiler use vectors. */
static bool is_plain(const char *text, size_t len) {
    unsigned char odd = 0;
    size_t at = 0;
    for (; at + BLOCK <= len && !odd; at += BLOCK)
        for (int i = 0; i < BLOCK; i++)
            odd |= ((signed char)text[at + i] < ' ') | (text[at + i] == '\\');
    for (; at < len && !odd; at++)
        odd |= ((signed char)text[at] < ' ') | (text[at] == '\\');
    return !odd;
}

/* The closing quote, or NULL. */
static const char *string_end(const char *begin, const char *end) {
    for (const char *quote = begin; (quote = memchr(quote, '"', (size_t)(end - quote))); quote++) {
        const char *escapes = quote;
        while (escapes > begin && escapes[-1] == '\\')
            escapes--;
        if ((quote - escapes) % 2 == 0)
            return quote;
    }
    return NULL;
}

static void note_string(struct scan *s, const char *begin, const char *quote) {
    size_t len = (size_t)(quote - begin);
    s->marked |= len >= strlen(MARK) && memcmp(begin, MARK, strlen(MARK)) == 0;
    if (len < LONG_STRING_BYTES || !is_plain(begin, len))
        return;
    s->lifted = xgrow(s->lifted, &s->capacity, s->n_lifted + 1, sizeof *s->lifted);
    s->lifted[s->n_lifted++] = (struct lifted){begin, len};
}

/* Whatever is broken is left for jansson to describe. */
static enum status scan(struct scan *s, struct json_limits limits, struct error *err) {
    int64_t depth = 0, values = 1;
    bool opened = false;
    for (const char *at = s->text; at < s->end; at++) {
        char c = *at;
        if (is_space(c))
            continue;
        bool closes = c == ']' || c == '}';
        values += c == ',' || (opened && !closes);
        opened = c == '[' || c == '{';
        depth += opened - closes;
        if (depth > limits.depth)
            return error_set(err, ST_TOO_LARGE,
                             "is nested deeper than --max-json-depth (%" PRId64 ")", limits.depth);
        if (values > limits.values)
            return error_set(err, ST_TOO_LARGE,
                             "holds more values than --max-json-values (%" PRId64 ")",
                             limits.values);
        if (c == '"') {
            const char *quote = string_end(at + 1, s->end);
            if (!quote)
                break;
            note_string(s, at + 1, quote);
            at = quote;
        }
    }
    return ST_OK;
}

/* NULL if jansson refuses it, as it does when a stand-in is a key. */
static json_t *load_rest(const struct scan *s) {
    struct buf rest = {0};
    const char *at = s->text;
    for (size_t i = 0; i < s->n_lifted; i++) {
        buf_append(&rest, at, (size_t)(s->lifted[i].text - at));
        buf_printf(&rest, "%s%zu", MARK, i);
        at = s->lifted[i].text + s->lifted[i].len;
    }
    buf_append(&rest, at, (size_t)(s->end - at));
    json_t *json = json_loadb(rest.data, rest.len, JSON_ALLOW_NUL, NULL);
    buf_free(&rest);
    return json;
}

/* False if memory runs out. */
static bool put_back(const struct scan *s, json_t *value) {
    if (json_string_length(value) > 0 && json_string_value(value)[0] == '\0') {
        const struct lifted *lifted = &s->lifted[strtoul(json_string_value(value) + 1, NULL, 10)];
        return json_string_setn_nocheck(value, lifted->text, lifted->len) == 0;
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!put_back(s, json_array_get(value, i)))
            return false;
    for (void *it = json_object_iter(value); it; it = json_object_iter_next(value, it))
        if (!put_back(s, json_object_iter_value(it)))
            return false;
    return true;
}

static enum status load(const struct scan *s, json_t **out, struct error *err) {
    if (s->n_lifted && !s->marked && (*out = load_rest(s))) {
        if (!put_back(s, *out))
            return error_set(err, ST_NO_MEMORY, "does not fit in memory");
    } else {
        json_error_t why;
        *out =
            json_loadb(s->text, (size_t)(s->end - s->text), JSON_ALLOW_NUL | JSON_DECODE_ANY, &why);
        if (!*out)
            return error_set(err, ST_INVALID, "is not valid JSON: %s (line %d, byte %d)", why.text,
                             why.line, why.position);
    }
    return json_is_object(*out) ? ST_OK : error_set(err, ST_INVALID, "must be a JSON object");
}

enum status json_body_parse(const char *what, const char *text, size_t len,
                            struct json_limits limits, json_t **out, struct error *err) {
    struct scan s = {.text = text, .end = text + len};
    if (len >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0)
        s.text += 3; /* RFC 8259 lets a parser skip a byte order mark */
    struct error why;
    *out = NULL;
    bool parsed = scan(&s, limits, &why) == ST_OK && load(&s, out, &why) == ST_OK;
    free(s.lifted);
    if (parsed)
        return ST_OK;
    json_decref(*out);
    *out = NULL;
    return error_set(err, why.code, "%s %s", what, why.text);
}
