#include "router/grammar/keywords.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/grammar/formats.h"

enum { KEYWORD_WORK = 40 };

static bool is_count(const json_t *value) {
    return keywords_kind_of(value) == KIND_INTEGER && json_number_value(value) >= 0;
}

static bool is_number(const json_t *value) {
    return json_is_number(value);
}

static bool is_step(const json_t *value) {
    return json_number_value(value) > 0;
}

static bool is_string(const json_t *value) {
    return json_is_string(value);
}

static bool is_list(const json_t *value) {
    return json_is_array(value);
}

static bool is_object(const json_t *value) {
    return json_is_object(value);
}

static bool is_schema(const json_t *value) {
    return json_is_object(value) || json_is_boolean(value);
}

static bool is_items(const json_t *value) {
    return is_schema(value) || is_list(value);
}

static bool is_names(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_string(json_array_get(value, i)))
            return false;
    return json_is_array(value);
}

static bool is_type(const json_t *value) {
    return keywords_type(value) != 0;
}

#define COUNT is_count, "a whole number of 0 or more"
#define NUMBER is_number, "a number"
#define LIST is_list, "an array"
#define SCHEMA is_schema, "a schema"

/* Any other keyword is an annotation. */
static const struct keyword {
    const char *name;
    unsigned kinds;
    bool (*fits)(const json_t *value); /* NULL if it is refused */
    const char *form;
} keywords[] = {
    {"type", 0, is_type, "one of JSON's types, or an array of them"},
    {"properties", KIND_OBJECT, is_object, "an object"},
    {"required", KIND_OBJECT, is_names, "an array of strings"},
    {"additionalProperties", KIND_OBJECT, SCHEMA},
    {"propertyNames", KIND_OBJECT, SCHEMA},
    {"minProperties", KIND_OBJECT, COUNT},
    {"maxProperties", KIND_OBJECT, COUNT},
    {"$ref", 0, is_string, "a string"},
    {"enum", 0, LIST},
    {"anyOf", 0, LIST},
    {"allOf", 0, LIST},
    {"oneOf", 0, LIST},
    {"items", KIND_ARRAY, is_items, "a schema"},
    {"prefixItems", KIND_ARRAY, LIST},
    {"additionalItems", KIND_ARRAY, SCHEMA},
    {"minItems", KIND_ARRAY, COUNT},
    {"maxItems", KIND_ARRAY, COUNT},
    {"pattern", KIND_STRING, is_string, "a string"},
    {"format", 0, is_string, "a string"},
    {"minLength", KIND_STRING, COUNT},
    {"maxLength", KIND_STRING, COUNT},
    {"minimum", KIND_NUMBER, NUMBER},
    {"maximum", KIND_NUMBER, NUMBER},
    {"exclusiveMinimum", KIND_NUMBER, NUMBER},
    {"exclusiveMaximum", KIND_NUMBER, NUMBER},
    {"multipleOf", KIND_NUMBER, is_step, "a number above 0"},
    {.name = "uniqueItems"},
    {.name = "not"},
    {.name = "if"},
    {.name = "contains"},
    {.name = "patternProperties"},
    {.name = "dependencies"},
    {.name = "dependentRequired"},
    {.name = "dependentSchemas"},
    {.name = "unevaluatedItems"},
    {.name = "unevaluatedProperties"},
    {.name = "$dynamicRef"},
    {.name = "$recursiveRef"},
};

enum kind keywords_kind_of(const json_t *value) {
    static const enum kind kinds[] = {
        [JSON_OBJECT] = KIND_OBJECT,   [JSON_ARRAY] = KIND_ARRAY,   [JSON_STRING] = KIND_STRING,
        [JSON_INTEGER] = KIND_INTEGER, [JSON_REAL] = KIND_FRACTION, [JSON_TRUE] = KIND_BOOLEAN,
        [JSON_FALSE] = KIND_BOOLEAN,   [JSON_NULL] = KIND_NULL};
    bool whole = json_is_real(value) && json_real_value(value) == floor(json_real_value(value));
    return whole ? KIND_INTEGER : kinds[json_typeof(value)];
}

static unsigned type_named(const json_t *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(names); i++)
        if (strcmp(json_string_value(name), names[i]) == 0)
            return 1U << i == KIND_FRACTION ? KIND_NUMBER : 1U << i;
    return 0;
}

unsigned keywords_type(const json_t *type) {
    unsigned kinds = type_named(type);
    for (size_t i = 0; i < json_array_size(type); i++) {
        unsigned named = type_named(json_array_get(type, i));
        if (!named || i >= 32)
            return 0;
        kinds |= named;
    }
    return kinds;
}

unsigned keywords_check(struct effort *e, const json_t *schema) {
    unsigned kinds = 0;
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)schema, name, value) {
        if (!effort_spend(e, KEYWORD_WORK + json_array_size(value)))
            return 0;
        const struct keyword *k = keywords;
        while (k < keywords + COUNT_OF(keywords) && strcmp(k->name, name) != 0)
            k++;
        if (k == keywords + COUNT_OF(keywords) ||
            (json_is_false(value) && strcmp(name, "uniqueItems") == 0))
            continue;
        if (!k->fits)
            effort_fail(e, "has the keyword '%s', which is not supported", name);
        else if (!k->fits(value))
            effort_fail(e, "needs '%s' to be %s", name, k->form);
        kinds |= k->kinds;
    }
    const char *format = json_string_value(json_object_get(schema, "format"));
    if (format && formats_is_unsupported(format))
        effort_fail(e, "has the format '%s', which is not supported", format);
    return format && formats_pattern(format) ? kinds | KIND_STRING : kinds;
}

/* Reads up to the next slash, undoing the escapes of URIs and of JSON pointers. */
static const char *read_step(const char *at, struct buf *step) {
    step->len = 0;
    buf_puts(step, "");
    for (; *at && *at != '/'; at++) {
        if (*at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buf_putc(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else if (*at == '~' && (at[1] == '0' || at[1] == '1')) {
            buf_putc(step, *++at == '0' ? '~' : '/');
        } else {
            buf_putc(step, *at);
        }
    }
    return at;
}

const json_t *keywords_resolve(struct effort *e, const json_t *root, const json_t *reference) {
    const char *text = json_string_value(reference), *at = text + (*text == '#');
    const json_t *found = *text == '#' ? root : NULL;
    struct buf step = {0};
    while (found && *at == '/') {
        at = read_step(at + 1, &step);
        char *end;
        size_t index = strtoul(step.data, &end, 10);
        found = json_is_array(found) && step.len && !*end
                    ? json_array_get(found, index)
                    : json_object_getn(found, step.data, step.len);
    }
    buf_free(&step);
    if (!found || *at)
        effort_fail(e, "has the $ref '%.80s', which is no JSON pointer into the schema", text);
    return effort_spend(e, 4 * json_string_length(reference)) ? found : NULL;
}

bool keywords_locate(const json_t *root, const json_t *part, struct buf *out) {
    if (root == part)
        return true;
    size_t len = out->len;
    for (size_t i = 0; i < json_array_size(root); i++, out->len = len) {
        buf_printf(out, "/%zu", i);
        if (keywords_locate(json_array_get(root, i), part, out))
            return true;
    }
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)root, key, value) {
        buf_printf(out, "/%.40s", key);
        if (keywords_locate(value, part, out))
            return true;
        out->len = len;
    }
    return false;
}
