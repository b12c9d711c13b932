/* What the keywords of a shape's parts come to together. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/grammar/choices.h"
#include "router/grammar/formats.h"
#include "router/grammar/regex.h"

enum { PART_WORK = 300, LOOKUP_WORK = 20 };

void shapes_init(struct shapes *s, struct effort *effort) {
    *s = (struct shapes){.effort = effort};
    choices_init(s);
}

void shapes_free(struct shapes *s) {
    for (size_t i = 0; i < s->n_opened; i++) {
        if (s->opened[i]) {
            free(s->opened[i]->parts);
            free(s->opened[i]->rivals.at);
        }
        free(s->opened[i]);
    }
    free(s->opened);
    interner_free(&s->schemas);
    interner_free(&s->shapes);
    interner_free(&s->choices);
    interner_free(&s->pairs);
    free(s->schema_choices.at);
    free(s->schema_kinds.at);
    free(s->pair_choices.at);
}

void shapes_blame(struct shapes *s, const json_t *schema) {
    if (!effort_ok(s->effort) && !s->culprit)
        s->culprit = schema;
}

long double shapes_number(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number)
                                   : (long double)json_real_value(number);
}

static void narrow_count(struct count_range *range, const json_t *part, const char *least_key,
                         const char *most_key) {
    const json_t *least = json_object_get(part, least_key), *most = json_object_get(part, most_key);
    if (least)
        range->least = (uint32_t)fmin(fmax(range->least, json_number_value(least)), UINT32_MAX);
    if (most)
        range->most = (uint32_t)fmin(range->most, json_number_value(most));
}

/* `sign` is 1 for a lower bound, and -1 for an upper one. */
static void narrow_bound(long double *bound, bool *excluded, int sign, const json_t *given,
                         bool given_excluded) {
    if (!given || sign * shapes_number(given) < sign * *bound)
        return;
    *excluded = given_excluded || (*excluded && shapes_number(given) == *bound);
    *bound = shapes_number(given);
}

static void narrow_numbers(struct shapes *s, struct number_range *r, const json_t *part) {
    narrow_bound(&r->low, &r->above, 1, json_object_get(part, "minimum"), false);
    narrow_bound(&r->low, &r->above, 1, json_object_get(part, "exclusiveMinimum"), true);
    narrow_bound(&r->high, &r->below, -1, json_object_get(part, "maximum"), false);
    narrow_bound(&r->high, &r->below, -1, json_object_get(part, "exclusiveMaximum"), true);
    double step = json_number_value(json_object_get(part, "multipleOf"));
    if (step && r->step && step != r->step)
        effort_fail(s->effort, "has two values of 'multipleOf' at once, which is not supported");
    r->step = step ? step : r->step;
}

/* Before 2020 they were an array under `items`. */
static const json_t *prefix_items(const json_t *part) {
    const json_t *items = json_object_get(part, "items");
    return json_is_array(items) ? items : json_object_get(part, "prefixItems");
}

static void add_part(struct shapes *s, struct shape *shape, uint32_t number) {
    const json_t *part = choices_schema(s, number), *type = json_object_get(part, "type");
    shape->parts[shape->n_parts++] = part;
    shape->kinds &= type ? keywords_type(type) : KIND_ANY;
    shape->typed |= type != NULL;
    shape->mentioned |= s->schema_kinds.at[number];
    if (json_object_get(part, "const") || json_object_get(part, "enum"))
        shape->listing = part;
    narrow_numbers(s, &shape->numbers, part);
    narrow_count(&shape->length, part, "minLength", "maxLength");
    narrow_count(&shape->items, part, "minItems", "maxItems");
    narrow_count(&shape->properties, part, "minProperties", "maxProperties");
    shape->n_prefix_items = MAX(shape->n_prefix_items, json_array_size(prefix_items(part)));
    effort_spend(s->effort, PART_WORK);
    shapes_blame(s, part);
}

static struct shape *open_shape(struct shapes *s, uint32_t number) {
    size_t len;
    const uint32_t *key = interner_key(&s->shapes, number, &len);
    struct count_range any = {0, UINT32_MAX};
    struct shape *shape = xmalloc(sizeof *shape);
    *shape = (struct shape){.parts = xcalloc(len, sizeof *shape->parts),
                            .kinds = KIND_ANY,
                            .numbers = {.low = -INFINITY, .high = INFINITY},
                            .length = any,
                            .items = any,
                            .properties = any};
    for (size_t i = 0; i < len; i++) {
        if (key[i] & RIVAL)
            words_push(&shape->rivals, key[i] & ~RIVAL);
        else
            add_part(s, shape, key[i]);
    }
    effort_spend(s->effort, PART_WORK + 16 * len);
    return shape;
}

const struct shape *shapes_at(struct shapes *s, uint32_t choice, size_t index) {
    size_t len;
    const uint32_t *shapes = interner_key(&s->choices, choice, &len);
    if (index >= len || !effort_spend(s->effort, LOOKUP_WORK))
        return NULL;
    uint32_t number = shapes[index];
    s->opened = xgrow(s->opened, &s->opened_capacity, number + 1, sizeof *s->opened);
    while (s->n_opened <= number)
        s->opened[s->n_opened++] = NULL;
    if (!s->opened[number])
        s->opened[number] = open_shape(s, number);
    return effort_ok(s->effort) ? s->opened[number] : NULL;
}

uint32_t shapes_property(struct shapes *s, const struct shape *shape, const char *name,
                         size_t len) {
    uint32_t choice = CHOICE_ANYTHING;
    for (size_t i = 0; i < shape->n_parts && effort_spend(s->effort, LOOKUP_WORK + len); i++) {
        const json_t *part = shape->parts[i];
        const json_t *own = json_object_getn(json_object_get(part, "properties"), name, len);
        const json_t *schema = own ? own : json_object_get(part, "additionalProperties");
        choice = shapes_both(s, choice, shapes_choice(s, schema));
    }
    return choice;
}

uint32_t shapes_item(struct shapes *s, const struct shape *shape, size_t index) {
    uint32_t choice = CHOICE_ANYTHING;
    for (size_t i = 0; i < shape->n_parts && effort_spend(s->effort, LOOKUP_WORK); i++) {
        const json_t *part = shape->parts[i], *rest = json_object_get(part, "items");
        const json_t *own = json_array_get(prefix_items(part), index);
        if (json_is_array(rest))
            rest = json_object_get(part, "additionalItems");
        choice = shapes_both(s, choice, shapes_choice(s, own ? own : rest));
    }
    return choice;
}

uint32_t shapes_under(struct shapes *s, const struct shape *shape, const char *keyword) {
    uint32_t choice = CHOICE_ANYTHING;
    for (size_t i = 0; i < shape->n_parts && effort_spend(s->effort, LOOKUP_WORK); i++)
        choice =
            shapes_both(s, choice, shapes_choice(s, json_object_get(shape->parts[i], keyword)));
    return choice;
}

static struct dfa compile_pattern(struct effort *e, const json_t *pattern) {
    bool was_ok = effort_ok(e);
    struct dfa_text text = {json_string_value(pattern), json_string_length(pattern)};
    struct dfa texts = regex_compile(e, text, false);
    if (was_ok && !effort_ok(e)) {
        struct error cause = e->err;
        error_set(&e->err, cause.code, "has a 'pattern' that %s", cause.text);
    }
    return texts;
}

struct dfa shapes_texts(struct shapes *s, const struct shape *shape) {
    struct effort *e = s->effort;
    struct dfa texts = dfa_of_length(e, 0);
    for (size_t i = 0; i < shape->n_parts && effort_spend(e, LOOKUP_WORK); i++) {
        const json_t *pattern = json_object_get(shape->parts[i], "pattern");
        const char *format = json_string_value(json_object_get(shape->parts[i], "format"));
        if (pattern)
            dfa_intersect(e, &texts, compile_pattern(e, pattern));
        if (format && (format = formats_pattern(format)))
            dfa_intersect(e, &texts, regex_match_all(e, format));
        shapes_blame(s, shape->parts[i]);
    }
    return texts;
}

const json_t *shapes_listed(const json_t *part, size_t index) {
    const json_t *constant = json_object_get(part, "const");
    if (constant)
        return index == 0 ? constant : NULL;
    return json_array_get(json_object_get(part, "enum"), index);
}
