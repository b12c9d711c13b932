/* The tools that a chat offers, and which of them the model may or must call. Their schemas are
 * looked into only where a grammar is made of them. */
#include <string.h>

#include "router/api/conversation.h"

enum { LONGEST_NAME = 128 };

/* A name is written without escapes, between quotes or in a tag. */
static bool is_usable_name(const json_t *name) {
    const char *text = json_string_value(name);
    size_t len = json_string_length(name);
    for (size_t i = 0; i < len; i++)
        if ((unsigned char)text[i] < ' ' || strchr("\"\\<>", text[i]))
            return false;
    return len > 0 && len <= LONGEST_NAME;
}

/* Templates print a tool as JSON, so its keys are put in the usual order, and nulls left out. */
static void tidy(json_t *object, const char *const *first) {
    json_t *given = json_copy(object), *value;
    json_object_clear(object);
    for (; *first; first++)
        json_object_set(object, *first, fields_get(&(struct fields){.object = given}, *first));
    const char *key;
    json_object_foreach(given, key, value) {
        if (!json_is_null(value))
            json_object_set(object, key, value);
    }
    json_decref(given);
}

static void read_tool(const struct request *r, const struct fields *tool, json_t *by_name) {
    const char *type = fields_string(tool, "type", "function");
    if (strcmp(type, "function") != 0)
        fields_fail(tool, "type", "'%.40s' is not supported: send function", type);
    fields_require(tool, "function");
    struct fields function = fields_child(tool, "function");
    fields_require(&function, "name");
    const char *name = fields_string(&function, "name", "");
    if (!is_usable_name(fields_get(&function, "name")))
        fields_fail(&function, "name", "must be 1 to %d bytes, with no control, \", \\, < or >",
                    LONGEST_NAME);
    if (json_object_get(by_name, name))
        fields_fail(&function, "name", "'%s' is that of an earlier tool", name);
    fields_string(&function, "description", NULL);
    fields_bool(&function, "strict", false);
    bool has_parameters = fields_child(&function, "parameters").object != NULL;
    if (tool->err->code != ST_OK)
        return;
    if (!has_parameters && request_format(r)->calls == CALL_SYNTAX_ACTIONS)
        json_object_set_new((json_t *)function.object, "parameters",
                            json_pack("{sss{}}", "type", "object", "properties"));
    json_object_set_new((json_t *)tool->object, "type", json_string("function"));
    tidy((json_t *)tool->object, (const char *[]){"type", "function", NULL});
    tidy((json_t *)function.object, (const char *[]){"name", "description", "parameters", NULL});
    json_object_set(by_name, name, (json_t *)tool->object);
}

/* The name in {"function": {"name": ...}}, or in the same without its inner object. */
static const char *read_reference(const struct fields *f, const json_t *by_name) {
    struct fields named = fields_get(f, "function") ? fields_child(f, "function") : *f;
    fields_require(&named, "name");
    const char *name = fields_string(&named, "name", "");
    if (!json_object_get(by_name, name))
        fields_fail(&named, "name", "is '%.100s', which is not among the tools", name);
    return name;
}

/* Only those that are allowed stay in the list. Returns whether one must be called. */
static bool read_allowed(const struct fields *choice, json_t *tools, json_t *by_name) {
    struct fields allowed = fields_child(choice, "allowed_tools");
    const json_t *mode = fields_get(&allowed, "mode");
    if (!request_is_word(mode, "auto") && !request_is_word(mode, "required"))
        fields_fail(&allowed, "mode", "must be auto or required");
    fields_require(&allowed, "tools");
    size_t count = json_array_size(fields_array(&allowed, "tools"));
    json_t *kept = json_object(), *tool;
    for (size_t i = 0; i < count && choice->err->code == ST_OK; i++) {
        struct fields item = conversation_item(&allowed, "tools", i);
        const char *name = read_reference(&item, by_name);
        json_object_set(kept, name, json_object_get(by_name, name));
    }
    json_array_clear(tools);
    const char *name;
    json_object_foreach(kept, name, tool) {
        json_array_append(tools, tool);
    }
    json_decref(kept);
    return request_is_word(mode, "required");
}

/* Returns whether the model may call a tool. */
static bool read_choice(const struct fields *f, json_t *tools, json_t *by_name,
                        struct constraint *c) {
    const json_t *given = fields_get(f, "tool_choice");
    if (json_is_object(given)) {
        struct fields choice = fields_child(f, "tool_choice");
        const char *type = fields_string(&choice, "type", "function");
        if (strcmp(type, "allowed_tools") == 0)
            c->must_call = read_allowed(&choice, tools, by_name);
        else if (strcmp(type, "function") == 0)
            c->must_call = (c->named = read_reference(&choice, by_name)) != NULL;
        else
            fields_fail(&choice, "type", "must be function or allowed_tools");
    } else if (request_is_word(given, "required")) {
        c->must_call = true;
    } else if (given && !request_is_word(given, "auto") && !request_is_word(given, "none")) {
        fields_fail(f, "tool_choice",
                    "must be none, auto, required or an object that names a tool");
    }
    if (c->must_call && json_array_size(tools) == 0)
        fields_fail(f, "tool_choice", "demands a call, but there are no tools");
    return !request_is_word(given, "none");
}

void conversation_read_tools(struct request *r, const struct fields *f) {
    json_t *tools = fields_array(f, "tools"), *by_name = json_object();
    if (json_array_size(tools) > 0 && !request_format(r)->calls)
        fields_fail(f, "tools", "are given, and " NO_TOOL_CALLING);
    for (size_t i = 0; i < json_array_size(tools) && f->err->code == ST_OK; i++) {
        struct fields tool = conversation_item(f, "tools", i);
        read_tool(r, &tool, by_name);
    }
    bool may_call = read_choice(f, tools, by_name, &r->constraint);
    r->constraint.one_call = !fields_bool(f, "parallel_tool_calls", true);
    json_decref(by_name);
    if (json_array_size(tools) == 0)
        return;
    r->input.chat.tools = tools;
    if (may_call)
        r->constraint.tools = r->tools = json_incref(tools);
}
