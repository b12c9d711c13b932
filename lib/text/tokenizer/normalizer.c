#include "lib/text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

static bool read_step(void *target, const char *type, const struct fields *f) {
    static const struct {
        const char *name;
        int form;
    } forms[] = {{"NFC", UTF8PROC_COMPOSE},
                 {"NFD", UTF8PROC_DECOMPOSE},
                 {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
                 {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT}};
    struct normalizer *n = target;
    struct normalizer_step *step = &n->steps[n->n_steps++];
    if (strcmp(type, "Prepend") == 0) {
        step->kind = NORMALIZE_PREPEND;
        step->content = span_of(fields_string(f, "prepend", ""));
        return true;
    }
    if (strcmp(type, "Replace") == 0) {
        struct fields pattern = fields_child(f, "pattern");
        step->kind = NORMALIZE_REPLACE;
        step->pattern = span_of(fields_string(&pattern, "String", ""));
        step->content = span_of(fields_string(f, "content", ""));
        if (step->pattern.len == 0)
            fields_fail(f, "pattern", "of Replace is supported only as a String");
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (strcmp(type, forms[i].name) == 0)
            step->form = forms[i].form | UTF8PROC_STABLE;
    return step->form != 0;
}

void normalizer_load(struct normalizer *n, const struct fields *root) {
    steps_read(root, "normalizer", "normalizers", read_step, n);
}

void replace_all(struct span text, struct span pattern, struct span content, struct marked *out) {
    size_t from = 0;
    for (size_t at; (at = span_find(text, from, pattern)) != SIZE_MAX; from = at + pattern.len) {
        span_append(out, span_cut(text, from, at));
        marked_append(out, content.text, content.len, span_mark(text, at));
    }
    span_append(out, span_cut(text, from, text.len));
}

struct code_points {
    int32_t *data;
    size_t len, capacity;
};

static int combining_class(int32_t c) {
    return utf8proc_get_property(c)->combining_class;
}

/* A counting sort by class, since utf8proc's own ordering is quadratic in a run of marks. */
static void sort_marks(int32_t *marks, size_t count) {
    size_t next[257] = {0};
    int32_t *copy = xmemdup(marks, count * sizeof *marks);
    for (size_t i = 0; i < count; i++)
        next[combining_class(copy[i]) + 1]++;
    for (size_t i = 1; i < COUNT_OF(next); i++)
        next[i] += next[i - 1];
    for (size_t i = 0; i < count; i++)
        marks[next[combining_class(copy[i])]++] = copy[i];
    free(copy);
}

static void order_marks(struct code_points *p) {
    for (size_t begin = 0, end; begin < p->len; begin = end + 1) {
        bool sorted = true;
        for (end = begin; end < p->len && combining_class(p->data[end]); end++)
            sorted &=
                end == begin || combining_class(p->data[end - 1]) <= combining_class(p->data[end]);
        if (!sorted)
            sort_marks(p->data + begin, end - begin);
    }
}

/* The result is UTF-8 again, in the memory of `p`. */
static struct span normalize_run(struct span run, int form, struct code_points *p) {
    enum { LONGEST_DECOMPOSITION = 18 };
    p->len = 0;
    for (size_t at = 0; at < run.len;) {
        p->data = xgrow(p->data, &p->capacity, p->len + LONGEST_DECOMPOSITION + 1, sizeof *p->data);
        p->len += (size_t)utf8proc_decompose_char((int32_t)span_next(run, &at), p->data + p->len,
                                                  LONGEST_DECOMPOSITION, form, NULL);
    }
    order_marks(p);
    size_t len = (size_t)utf8proc_reencode(p->data, (utf8proc_ssize_t)p->len, form);
    return (struct span){.text = (const char *)p->data, .len = len};
}

/* What did not change keeps its marks; the rest is the user's if any of its source was. */
static void append_changed(struct span before, struct span after, struct marked *out) {
    size_t same = 0;
    while (same < MIN(before.len, after.len) && before.text[same] == after.text[same])
        same++;
    bool from_user = false;
    for (size_t i = same; i < before.len; i++)
        from_user |= span_mark(before, i);
    span_append(out, span_cut(before, 0, same));
    marked_append(out, after.text + same, after.len - same, from_user);
}

/* ASCII never changes, except that its last character may take the marks that follow. */
static void normalize_unicode(struct span text, int form, struct marked *out) {
    struct code_points points = {0};
    size_t done = 0;
    for (size_t at = 0; at < text.len; at++) {
        if ((uint8_t)text.text[at] < 0x80)
            continue;
        size_t begin = at > 0 ? at - 1 : 0;
        span_append(out, span_cut(text, done, begin));
        while (at < text.len && (uint8_t)text.text[at] >= 0x80)
            at++;
        struct span run = span_cut(text, begin, at);
        append_changed(run, normalize_run(run, form, &points), out);
        done = at;
    }
    span_append(out, span_cut(text, done, text.len));
    free(points.data);
}

struct span normalizer_apply(const struct normalizer *n, struct span text,
                             struct marked scratch[2]) {
    for (size_t i = 0; i < n->n_steps && text.len; i++) {
        const struct normalizer_step *step = &n->steps[i];
        struct marked *out = &scratch[i % 2];
        marked_truncate(out, 0);
        if (step->kind == NORMALIZE_UNICODE) {
            normalize_unicode(text, step->form, out);
        } else if (step->kind == NORMALIZE_REPLACE) {
            replace_all(text, step->pattern, step->content, out);
        } else {
            span_append(out, step->content);
            span_append(out, text);
        }
        text = span_of_marked(out);
    }
    return text;
}
