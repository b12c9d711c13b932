/* span.h: a borrowed run of valid UTF-8 with its marks (see marked.h). Pure functions. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "lib/base/utf8.h"
#include "lib/text/marked.h"

struct span {
    const char *text; /* never NULL */
    size_t len;
    const char *marks; /* NULL: every byte has the mark `from_user` */
    bool from_user;
};

static inline struct span span_of(const char *text) {
    return (struct span){.text = text, .len = strlen(text)};
}

static inline struct span span_of_marked(const struct marked *m) {
    if (m->text.len == 0)
        return span_of("");
    return (struct span){.text = m->text.data, .len = m->text.len, .marks = m->marks.data};
}

static inline struct span span_cut(struct span s, size_t begin, size_t end) {
    return (struct span){s.text + begin, end - begin, s.marks ? s.marks + begin : NULL,
                         s.from_user};
}

static inline bool span_mark(struct span s, size_t at) {
    return s.marks ? s.marks[at] : s.from_user;
}

static inline bool span_equal(struct span a, struct span b) {
    return a.len == b.len && memcmp(a.text, b.text, a.len) == 0;
}

static inline bool span_is(struct span s, const char *text) {
    return span_equal(s, span_of(text));
}

static inline bool span_starts_with(struct span s, struct span prefix) {
    return s.len >= prefix.len && memcmp(s.text, prefix.text, prefix.len) == 0;
}

/* The offset of the first `needle` at or after `from`; SIZE_MAX if there is none. */
static inline size_t span_find(struct span s, size_t from, struct span needle) {
    const char *hit = memmem(s.text + from, s.len - from, needle.text, needle.len);
    return hit ? (size_t)(hit - s.text) : SIZE_MAX;
}

/* Reads the character at *at, which is before the end, and moves past it. */
static inline uint32_t span_next(struct span s, size_t *at) {
    uint32_t c = 0xFFFD;
    int len = utf8_decode(s.text + *at, s.len - *at, &c);
    *at += len > 0 ? (size_t)len : 1;
    return c;
}

/* Reads the character before *at, which is after the start, and moves back over it. */
static inline uint32_t span_previous(struct span s, size_t *at) {
    do
        --*at;
    while (*at > 0 && ((uint8_t)s.text[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return span_next(s, &start);
}

static inline void span_append(struct marked *m, struct span s) {
    if (!s.marks) {
        marked_append(m, s.text, s.len, s.from_user);
        return;
    }
    buf_append(&m->text, s.text, s.len);
    buf_append(&m->marks, s.marks, s.len);
}

/* Unicode's White_Space property. */
static inline bool is_white_space(uint32_t c) {
    return c == ' ' || (c >= '\t' && c <= '\r') || c == 0x85 || c == 0xA0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F ||
           c == 0x205F || c == 0x3000;
}
