#include "lib/text/tokenizer/scan.h"

#include <jansson.h>

static void skip_space(struct scan *s) {
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\n' || *s->at == '\r' || *s->at == '\t'))
        s->at++;
}

bool scan_take(struct scan *s, char c) {
    skip_space(s);
    if (s->at == s->end || *s->at != c)
        return false;
    s->at++;
    return true;
}

/* Moves from after a string's opening quote to after its closing one. */
static bool skip_string(struct scan *s) {
    while (s->at < s->end) {
        char c = *s->at++;
        if (c == '"')
            return true;
        if (c == '\\' && s->at < s->end)
            s->at++;
    }
    return false;
}

bool scan_string(struct scan *s, struct buf *out) {
    if (!scan_take(s, '"'))
        return false;
    const char *body = s->at;
    if (!skip_string(s))
        return false;
    size_t len = (size_t)(s->at - body) - 1;
    if (!memchr(body, '\\', len)) {
        buf_append(out, body, len);
        return utf8_valid_prefix(body, len) == len;
    }
    json_t *string = json_loadb(body - 1, len + 2, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!string)
        return false;
    buf_append(out, json_string_value(string), json_string_length(string));
    json_decref(string);
    return true;
}

bool scan_index(struct scan *s, int32_t max, int32_t *out) {
    skip_space(s);
    const char *first = s->at;
    int64_t value = 0;
    while (s->at < s->end && *s->at >= '0' && *s->at <= '9' && value <= max)
        value = value * 10 + (*s->at++ - '0');
    *out = (int32_t)value;
    return s->at > first && value <= max;
}

/* Stops at the comma or bracket after the value. What it passes is checked by whoever reads it. */
static void skip_value(struct scan *s) {
    for (size_t depth = 0; s->at < s->end;) {
        char c = *s->at;
        bool closes = c == '}' || c == ']';
        if (depth == 0 && (closes || c == ','))
            return;
        s->at++;
        if (c == '"')
            skip_string(s);
        else if (c == '{' || c == '[')
            depth++;
        else if (closes)
            depth--;
    }
}

bool scan_member(struct scan object, const char *key, struct scan *value) {
    struct buf name = {0};
    bool found = false;
    for (char before = '{'; !found && scan_take(&object, before); before = ',') {
        name.len = 0;
        if (!scan_string(&object, &name) || !scan_take(&object, ':'))
            break;
        value->at = object.at;
        skip_value(&object);
        value->end = object.at;
        found = strcmp(name.data, key) == 0;
    }
    buf_free(&name);
    return found;
}
