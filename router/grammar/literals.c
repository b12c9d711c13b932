#include "router/grammar/literals.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

enum { VALUE_WORK = 8, DUMP_WORK = 200 };

/* As JSON Schema has it, so 1 is 1.0. */
static bool same_value(struct effort *e, const json_t *a, const json_t *b) {
    if (!b || !effort_spend(e, VALUE_WORK + json_string_length(a) / 8))
        return false;
    if (json_is_number(a) && json_is_number(b))
        return shapes_number(a) == shapes_number(b);
    if (json_typeof(a) != json_typeof(b) || json_array_size(a) != json_array_size(b) ||
        json_object_size(a) != json_object_size(b))
        return false;
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!same_value(e, json_array_get(a, i), json_array_get(b, i)))
            return false;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)a, key, value) {
        if (!effort_spend(e, strlen(key)) || !same_value(e, value, json_object_get(b, key)))
            return false;
    }
    return !json_is_string(a) || json_equal(a, b);
}

static bool lists(struct effort *e, const json_t *part, const json_t *value) {
    const json_t *constant = json_object_get(part, "const"), *list = json_object_get(part, "enum");
    if (constant && !same_value(e, value, constant))
        return false;
    for (size_t i = 0; i < json_array_size(list) && effort_ok(e); i++)
        if (same_value(e, value, json_array_get(list, i)))
            return true;
    return !list;
}

static bool length_fits(struct effort *e, struct count_range range, const json_t *string) {
    size_t count = 0;
    effort_spend(e, json_string_length(string));
    for (size_t i = 0; i < json_string_length(string); i++)
        count += (json_string_value(string)[i] & 0xC0) != 0x80;
    return count >= range.least && count <= range.most;
}

/* Leaves out rivals, patterns, formats and what is inside arrays and objects. `origin` is a part
 * whose `enum` is known to have the value, or NULL. */
static bool may_hold(struct effort *e, const struct shape *shape, const json_t *value,
                     const json_t *origin) {
    if (!(shape->kinds & keywords_kind_of(value)))
        return false;
    for (size_t i = 0; i < shape->n_parts && effort_spend(e, VALUE_WORK); i++)
        if (shape->parts[i] != origin && !lists(e, shape->parts[i], value))
            return false;
    if (json_is_number(value))
        return numbers_hold(&shape->numbers, shapes_number(value));
    return !json_is_string(value) || length_fits(e, shape->length, value);
}

void literals_refuse_overlap(struct shapes *s) {
    effort_fail(s->effort, "is in a 'oneOf' whose branches may overlap, which is not supported: "
                           "use anyOf, or tell them apart by type or by a const property");
}

static bool choice_may_hold(struct shapes *s, uint32_t choice, const json_t *value) {
    const struct shape *shape;
    for (size_t i = 0; (shape = shapes_at(s, choice, i)); i++)
        if (may_hold(s->effort, shape, value, NULL))
            return true;
    return false;
}

static struct dfa_text text_of(const json_t *string) {
    return (struct dfa_text){json_string_value(string), json_string_length(string)};
}

json_t *literals_allowed(struct shapes *s, const struct shape *shape) {
    struct effort *e = s->effort;
    struct dfa texts = shapes_texts(s, shape);
    const json_t *origin = json_object_get(shape->listing, "const") ? NULL : shape->listing, *value;
    json_t *allowed = json_array();
    for (size_t i = 0; (value = shapes_listed(shape->listing, i)) && effort_spend(e, DUMP_WORK);
         i++) {
        if (!may_hold(e, shape, value, origin) ||
            (json_is_string(value) && !dfa_holds(&texts, text_of(value))))
            continue;
        if (shape->mentioned & keywords_kind_of(value) & (KIND_ARRAY | KIND_OBJECT))
            effort_fail(e, "has 'enum' or 'const' beside other keywords for arrays or objects, "
                           "which is not supported");
        for (size_t k = 0; k < shape->rivals.len && effort_ok(e); k++)
            if (choice_may_hold(s, shape->rivals.at[k], value))
                literals_refuse_overlap(s);
        json_array_append(allowed, (json_t *)value);
    }
    dfa_free(&texts);
    return allowed;
}

struct dfa literals_strings(struct shapes *s, const json_t *allowed) {
    struct dfa_text *texts = xcalloc(json_array_size(allowed), sizeof *texts);
    size_t n = 0;
    for (size_t i = 0; i < json_array_size(allowed); i++)
        if (json_is_string(json_array_get(allowed, i)))
            texts[n++] = text_of(json_array_get(allowed, i));
    struct dfa dfa = dfa_of_texts(s->effort, texts, n);
    free(texts);
    return dfa;
}

struct dump {
    struct effort *effort;
    struct buf text;
};

static int take_piece(const char *piece, size_t len, void *context) {
    struct dump *d = context;
    if (!effort_spend(d->effort, DUMP_WORK + len))
        return -1;
    buf_append(&d->text, piece, len);
    return 0;
}

/* With 0.1 as that, and not as its 17 digits. */
static json_t *spell(struct effort *e, const json_t *value) {
    struct dump d = {.effort = e};
    bool exact = false;
    for (size_t digits = 15; digits <= 17 && !exact && effort_ok(e); digits++) {
        d.text.len = 0;
        json_dump_callback(value, take_piece, &d, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        json_t *again = json_loadb(d.text.data, d.text.len, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        exact = json_equal(value, again);
        json_decref(again);
    }
    json_t *text = exact ? json_stringn_nocheck(d.text.data, d.text.len) : NULL;
    buf_free(&d.text);
    return text;
}

struct dfa literals_json(struct shapes *s, const json_t *allowed, unsigned kinds) {
    json_t *spelt = json_array();
    for (size_t i = 0; i < json_array_size(allowed) && effort_ok(s->effort); i++)
        if (keywords_kind_of(json_array_get(allowed, i)) & kinds)
            json_array_append_new(spelt, spell(s->effort, json_array_get(allowed, i)));
    struct dfa dfa = literals_strings(s, spelt);
    json_decref(spelt);
    return dfa;
}

bool literals_apart(struct shapes *s, uint32_t choice, uint32_t other) {
    const struct shape *mine, *theirs;
    for (size_t i = 0; (mine = shapes_at(s, choice, i)); i++) {
        const json_t *value;
        for (size_t k = 0; mine->listing && (value = shapes_listed(mine->listing, k)); k++)
            if (choice_may_hold(s, other, value) || !effort_spend(s->effort, VALUE_WORK))
                return false;
        for (size_t k = 0; !mine->listing && (theirs = shapes_at(s, other, k)); k++)
            if (mine->kinds & theirs->kinds)
                return false;
    }
    return true;
}
