/* Where requests ask for structured output: OpenAI's field, and vLLM's present and former ones. */
#include <string.h>

#include "lib/base/macros.h"
#include "router/grammar/constraint.h"

/* OpenAI's {"name", "schema"} in place of a schema would be all annotations, and allow anything. */
static const json_t *unwrapped(const json_t *schema) {
    static const char *const keys[] = {"schema", "name", "description", "strict"};
    const json_t *inner = json_object_get(schema, "schema");
    size_t n_known = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        n_known += json_object_get(schema, keys[i]) != NULL;
    return json_is_object(inner) && n_known == json_object_size(schema) ? inner : schema;
}

static void demand(const struct fields *f, const char *key, struct constraint *c,
                   enum content_rule content, const json_t *rule, const char *field) {
    if (c->content != CONTENT_FREE)
        fields_fail(f, key, "cannot be used with %s", c->field);
    c->content = content;
    c->rule = content == CONTENT_SCHEMA ? unwrapped(rule) : rule;
    c->field = field;
}

static void read_response_format(const struct fields *f, struct constraint *c) {
    struct fields format = fields_child(f, "response_format");
    if (json_object_size(format.object) == 0)
        return;
    fields_require(&format, "type");
    const char *type = fields_string(&format, "type", "text");
    if (strcmp(type, "json_object") == 0) {
        /* Cohere's and llama.cpp's clients put a schema beside this type. */
        const char *key = fields_get(&format, "schema") ? "schema" : "json_schema";
        const json_t *schema = fields_get(&format, key);
        demand(&format, "type", c, schema ? CONTENT_SCHEMA : CONTENT_OBJECT, schema,
               "response_format");
        c->means_object = true;
    } else if (strcmp(type, "json_schema") == 0) {
        fields_require(&format, "json_schema");
        struct fields named = fields_child(&format, "json_schema");
        fields_require(&named, "schema");
        demand(&named, "schema", c, CONTENT_SCHEMA, fields_get(&named, "schema"),
               "response_format.json_schema.schema");
    } else if (strcmp(type, "text") != 0) {
        fields_fail(&format, "type", "must be text, json_object or json_schema");
    }
}

struct guide {
    const char *key, *field;
    enum content_rule content;
};

static void read_guide(const struct fields *f, const struct guide *g, struct constraint *c) {
    const json_t *rule = fields_get(f, g->key);
    if (!rule || (g->content == CONTENT_OBJECT && !fields_bool(f, g->key, false)))
        return;
    if (g->content == CONTENT_FREE)
        fields_fail(f, g->key, "is not supported");
    if (g->content == CONTENT_REGEX)
        fields_string(f, g->key, NULL);
    bool strings = json_array_size(rule) > 0;
    for (size_t i = 0; i < json_array_size(rule); i++)
        strings &= json_is_string(json_array_get(rule, i));
    if (g->content == CONTENT_CHOICE && !strings)
        fields_fail(f, g->key, "must be an array of one or more strings");
    demand(f, g->key, c, g->content, rule, g->field);
}

void constraint_read(const struct fields *f, struct constraint *c) {
    static const struct guide present[] = {
        {"json", "structured_outputs.json", CONTENT_SCHEMA},
        {"json_object", "structured_outputs.json_object", CONTENT_OBJECT},
        {"regex", "structured_outputs.regex", CONTENT_REGEX},
        {"choice", "structured_outputs.choice", CONTENT_CHOICE},
        {.key = "grammar"},
        {.key = "structural_tag"},
        {.key = "whitespace_pattern"},
    };
    static const struct guide former[] = {
        {"guided_json", "guided_json", CONTENT_SCHEMA},
        {"guided_regex", "guided_regex", CONTENT_REGEX},
        {"guided_choice", "guided_choice", CONTENT_CHOICE},
    };
    static const char *const switches[] = {"disable_any_whitespace",
                                           "disable_additional_properties"};
    read_response_format(f, c);
    struct fields outputs = fields_child(f, "structured_outputs");
    for (size_t i = 0; i < COUNT_OF(present); i++)
        read_guide(&outputs, &present[i], c);
    for (size_t i = 0; i < COUNT_OF(former); i++)
        read_guide(f, &former[i], c);
    if (c->content != CONTENT_FREE) /* alone, it changes nothing */
        read_guide(f, &(struct guide){.key = "guided_whitespace_pattern"}, c);
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (fields_bool(&outputs, switches[i], false))
            fields_fail(&outputs, switches[i], "is not supported, except as false");
}
