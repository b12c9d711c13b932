#include "router/output/arguments.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/output/json_out.h"

enum { MOST_STEPS = 4096, MOST_DEPTH = 32, LONGEST_STEP = 256 };

struct search {
    const json_t *root;
    int steps_left;
};

/* Either the schema's own types, or those of one of its properties. */
struct question {
    const char *key; /* NULL for the former */
    size_t key_len;
    int depth;
};

static unsigned type_of(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? TYPE_INTEGER
                                                                           : TYPE_FRACTION;
    return json_is_string(value)    ? TYPE_STRING
           : json_is_boolean(value) ? TYPE_BOOLEAN
           : json_is_array(value)   ? TYPE_ARRAY
           : json_is_object(value)  ? TYPE_OBJECT
                                    : TYPE_NULL;
}

static unsigned type_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"string", TYPE_STRING},   {"integer", TYPE_INTEGER},
                 {"boolean", TYPE_BOOLEAN}, {"number", TYPE_INTEGER | TYPE_FRACTION},
                 {"null", TYPE_NULL},       {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(names); i++)
        if (strcasecmp(json_string_value(name), names[i].name) == 0)
            return names[i].types;
    return TYPE_ANY;
}

static unsigned types_listed(const json_t *list, unsigned (*type)(const json_t *)) {
    unsigned types = json_array_size(list) ? 0 : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(list); i++)
        types |= type(json_array_get(list, i));
    return types;
}

static unsigned own_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    const json_t *constant = json_object_get(schema, "const");
    return (json_is_array(type) ? types_listed(type, type_named) : type_named(type)) &
           types_listed(json_object_get(schema, "enum"), type_of) &
           (constant ? type_of(constant) : TYPE_ANY);
}

/* Follows a JSON pointer within the schema. NULL for any other reference. */
static const json_t *resolve(const json_t *at, const char *pointer) {
    if (!pointer || *pointer++ != '#')
        return NULL;
    while (at && *pointer == '/') {
        char step[LONGEST_STEP];
        size_t len = 0;
        for (pointer++; *pointer && *pointer != '/' && len + 1 < sizeof step; pointer++) {
            bool escape = *pointer == '~' && (pointer[1] == '0' || pointer[1] == '1');
            step[len++] = (char)(!escape ? *pointer : *++pointer == '0' ? '~' : '/');
        }
        step[len] = '\0';
        at = json_is_array(at) ? json_array_get(at, strtoul(step, NULL, 10))
                               : json_object_get(at, step);
    }
    return *pointer ? NULL : at;
}

static unsigned find_types(struct search *s, const json_t *schema, struct question q);

/* An alternative that does not name the property says nothing of it. */
static unsigned any_of(struct search *s, const json_t *list, struct question q) {
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(list) && s->steps_left > 0; i++) {
        unsigned found = find_types(s, json_array_get(list, i), q);
        types |= q.key && found == TYPE_ANY ? 0 : found;
    }
    return types ? types : TYPE_ANY;
}

static unsigned find_types(struct search *s, const json_t *schema, struct question q) {
    if (!schema || --s->steps_left <= 0 || ++q.depth > MOST_DEPTH)
        return TYPE_ANY;
    unsigned types;
    if (q.key) {
        const json_t *own =
            json_object_getn(json_object_get(schema, "properties"), q.key, q.key_len);
        types = find_types(s, own ? own : json_object_get(schema, "additionalProperties"),
                           (struct question){.depth = q.depth});
    } else {
        types = own_types(schema);
    }
    types &= find_types(s, resolve(s->root, json_string_value(json_object_get(schema, "$ref"))), q);
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all) && s->steps_left > 0; i++)
        types &= find_types(s, json_array_get(all, i), q);
    types &= any_of(s, json_object_get(schema, "anyOf"), q);
    types &= any_of(s, json_object_get(schema, "oneOf"), q);
    return !q.key && json_is_true(json_object_get(schema, "nullable")) ? types | TYPE_NULL : types;
}

unsigned arguments_types(const json_t *tools, const char *tool, const char *key, size_t key_len) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (strcmp(json_string_value(json_object_get(function, "name")), tool) != 0)
            continue;
        struct search s = {json_object_get(function, "parameters"), MOST_STEPS};
        unsigned types = find_types(&s, s.root, (struct question){key, key_len, 0});
        return types ? types : TYPE_ANY;
    }
    return TYPE_ANY;
}

static const char *from_python(const char *text, size_t len) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (len == strlen(words[i][0]) && memcmp(text, words[i][0], len) == 0)
            return words[i][1];
    return NULL;
}

void arguments_write(struct buf *out, const char *text, size_t len, unsigned types, bool exact) {
    bool may_be_string = types & TYPE_STRING;
    const char *json = text;
    size_t json_len = len;
    while (json_len > 0 && isspace((unsigned char)json[json_len - 1]))
        json_len--;
    for (; json_len > 0 && isspace((unsigned char)*json); json++)
        json_len--;
    bool literal = exact && may_be_string;
    const char *word = literal ? NULL : from_python(json, json_len);
    json = word ? word : json; /* of the same length */
    /* The text itself goes out, so a number keeps all of its digits. */
    json_t *value = json_loadb(json, json_len,
                               JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    bool fits = value && (!may_be_string || (type_of(value) & types & ~(unsigned)TYPE_STRING));
    if (fits && !(literal && json_len < len))
        buf_append(out, json, json_len);
    else
        json_out_bytes(out, text, len);
    json_decref(value);
}
