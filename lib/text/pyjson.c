#include "lib/text/pyjson.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/text/jinja/loads.h"
#include "lib/text/jinja/print.h"

#define UNBOUNDED (SIZE_MAX / 4) /* the text's length and the rules are the bounds */

enum { LONGEST_REPR = 64 << 10 };

struct pyjson {
    struct vm vm;
    struct span bytes;
    const struct pyjson_rules *rules;
    struct value root;
};

static void parse(void *context) {
    struct pyjson *d = context;
    struct span text = decode_json(&d->vm, d->bytes.text, d->bytes.len, d->rules->strict);
    d->root = read_json(&d->vm, text, d->rules);
}

struct pyjson *pyjson_parse(const char *bytes, size_t len, const struct pyjson_rules *rules,
                            struct error *err) {
    struct pyjson *d = xcalloc(1, sizeof *d);
    d->vm.job.err = err;
    d->vm.job.budget = UNBOUNDED;
    d->bytes = (struct span){.text = len ? bytes : "", .len = len};
    d->rules = rules;
    if (job_run(&d->vm.job, parse, d) == ST_OK)
        return d;
    if (err->code == ST_NO_MEMORY)
        error_set(err, ST_NO_MEMORY, "it does not fit in memory");
    pyjson_free(d);
    return NULL;
}

void pyjson_free(struct pyjson *document) {
    if (document)
        job_free(&document->vm.job);
    free(document);
}

const struct value *pyjson_root(const struct pyjson *document) {
    return &document->root;
}

enum pyjson_kind pyjson_kind(const struct value *v) {
    switch (v ? v->kind : V_NONE) {
    case V_NONE:
        return PYJSON_NONE;
    case V_STRING:
        return PYJSON_STRING;
    case V_LIST:
        return PYJSON_LIST;
    case V_DICT:
        return PYJSON_OBJECT;
    default:
        return PYJSON_SCALAR;
    }
}

bool pyjson_is_true(const struct value *v) {
    return v && value_truth(*v);
}

struct span pyjson_string(const struct value *v) {
    return v && v->kind == V_STRING ? v->string : span_of("");
}

size_t pyjson_count(const struct value *v) {
    return !v ? 0 : v->kind == V_DICT ? v->dict->len : v->kind == V_LIST ? v->list.len : 0;
}

const struct value *pyjson_item(const struct value *v, size_t index) {
    return v->kind == V_DICT ? &v->dict->entries[index].value : &v->list.items[index];
}

struct span pyjson_key(const struct value *object, size_t index) {
    return object->dict->entries[index].key.string;
}

const struct value *pyjson_get(const struct value *v, const char *key) {
    for (size_t i = 0; v && v->kind == V_DICT && i < v->dict->len; i++)
        if (span_is(pyjson_key(v, i), key))
            return pyjson_item(v, i);
    return NULL;
}

double pyjson_find_infinity(const struct value *v) {
    double found = v && v->kind == V_FLOAT && isinf(v->real) ? v->real : 0;
    for (size_t i = 0; found == 0 && i < pyjson_count(v); i++)
        found = pyjson_find_infinity(pyjson_item(v, i));
    return found;
}

struct printing {
    struct vm vm;
    struct value value;
    enum pyjson_form form;
};

static void print(void *context) {
    struct printing *p = context;
    bool spaced = p->form == PYJSON_SPACED;
    struct json_style style = {.sort_keys = p->form == PYJSON_CANONICAL,
                               .between_items = span_of(spaced ? ", " : ","),
                               .after_key = span_of(spaced ? ": " : ":")};
    if (p->form == PYJSON_REPR)
        write_repr(&p->vm, p->value);
    else
        write_json(&p->vm, p->value, &style);
}

void pyjson_write(struct buf *out, const struct value *v, enum pyjson_form form) {
    struct error err;
    struct marked text = {0};
    struct printing p = {.vm = {.job = {.err = &err, .budget = UNBOUNDED},
                                .out = &text,
                                .max_bytes = form == PYJSON_REPR ? LONGEST_REPR : UNBOUNDED,
                                .steps_left = INT64_MAX},
                         .value = v ? *v : NONE,
                         .form = form};
    enum status status = job_run(&p.vm.job, print, &p);
    if (status != ST_OK && form != PYJSON_REPR)
        abort(); /* out of memory */
    buf_append(out, text.text.data, text.text.len);
    buf_puts(out, status == ST_OK ? "" : "...");
    job_free(&p.vm.job);
    marked_free(&text);
}

void pyjson_write_string(struct buf *out, struct span text, enum pyjson_form form) {
    pyjson_write(out, &STRING(text), form);
}

void pyjson_write_number(struct buf *out, double x) {
    pyjson_write(out, &FLOAT(x), PYJSON_COMPACT);
}

void pyjson_show(struct buf *out, const struct value *v, enum pyjson_form form) {
    if (v && v->kind == V_STRING)
        buf_append(out, v->string.text, v->string.len);
    else
        pyjson_write(out, v, form);
}
