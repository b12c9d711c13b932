/* The tool calls that a client replays, and the results that answer them. Clients reuse ids from
 * turn to turn, leave them out, and send results in the order that they finished. */
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/conversation.h"
#include "router/api/long_integers.h"

struct history {
    struct json_limits limits; /* what is left for all arguments together */
    bool renumbers;
    json_t *numbers; /* of the latest call with each id */
    size_t n_calls;
    size_t next; /* the call that a result with no id answers */
};

struct result {
    size_t call, message;
};

static int64_t count_values(json_t *value) {
    int64_t count = 1;
    for (size_t i = 0; i < json_array_size(value); i++)
        count += count_values(json_array_get(value, i));
    for (void *it = json_object_iter(value); it; it = json_object_iter_next(value, it))
        count += count_values(json_object_iter_value(it));
    return count;
}

/* OpenAI's API has them as a string, and templates as an object. */
static void read_arguments(struct history *h, const struct fields *f) {
    json_t *given = fields_get(f, "arguments"), *object = NULL;
    if (json_is_object(given))
        return;
    if (given && !json_is_string(given))
        fields_fail(f, "arguments", "must be a JSON object, or a string that holds one");
    if (json_string_length(given) > 0 && !request_is_word(given, "null")) {
        char *name = xasprintf("%sarguments", f->path);
        long_integers_parse(name, json_string_value(given), json_string_length(given), h->limits,
                            LONG_INTEGERS_QUOTED, &object, f->err);
        free(name);
    }
    h->limits.values -= count_values(object) - 1;
    json_object_set_new((json_t *)f->object, "arguments", object ? object : json_object());
}

static void read_call(struct history *h, const struct fields *call) {
    fields_require(call, "function");
    struct fields function = fields_child(call, "function");
    fields_require(&function, "name");
    fields_string(&function, "name", NULL);
    const char *id = fields_string(call, "id", "");
    if (call->err->code != ST_OK)
        return;
    read_arguments(h, &function);
    if (*id)
        json_object_set_new(h->numbers, id, json_integer((json_int_t)h->n_calls));
    if (h->renumbers)
        json_object_set_new((json_t *)call->object, "id", json_sprintf("%zu", h->n_calls));
    h->n_calls++;
}

/* The number of the call that it answers, or SIZE_MAX. */
static size_t read_result(struct history *h, const struct fields *message) {
    const char *id = fields_string(message, "tool_call_id", "");
    const json_t *number = json_object_get(h->numbers, id);
    size_t call = number ? (size_t)json_integer_value(number) : SIZE_MAX;
    if (!*id && h->next < h->n_calls)
        call = h->next;
    h->next++;
    if (h->renumbers && call != SIZE_MAX)
        json_object_set_new((json_t *)message->object, "tool_call_id", json_sprintf("%zu", call));
    return call;
}

static int by_call(const void *a, const void *b) {
    const struct result *x = a, *y = b;
    if (x->call != y->call)
        return x->call < y->call ? -1 : 1;
    return (x->message > y->message) - (x->message < y->message);
}

/* Where a format has no ids, a result's place is all that ties it to its call. */
static void sort_results(struct result *results, size_t count, size_t *order) {
    for (size_t i = 0; i < count; i++)
        if (results[i].call == SIZE_MAX)
            return;
    size_t first = results[0].message;
    qsort(results, count, sizeof *results, by_call);
    for (size_t i = 0; i < count; i++)
        order[first + i] = results[i].message;
}

size_t *conversation_read_history(struct request *r, const struct fields *f) {
    const json_t *messages = fields_get(f, "messages");
    size_t count = json_array_size(messages), n_results = 0;
    size_t *order = xcalloc(count, sizeof *order);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    enum call_syntax syntax = request_format(r)->calls;
    if (!syntax)
        return order;
    /* Command's template can number calls itself, but in time that grows with their square. */
    const json_t *kwargs = r->input.chat.template_kwargs;
    struct history h = {.limits = request_json_limits(r),
                        .renumbers = syntax == CALL_SYNTAX_ACTIONS &&
                                     !json_object_get(kwargs, "regen_tool_call_ids"),
                        .numbers = json_object()};
    if (h.renumbers && !json_object_get(kwargs, "documents"))
        conversation_offer(r, f, "regen_tool_call_ids", json_false());
    struct result *results = xcalloc(count, sizeof *results);
    for (size_t i = 0; i < count && f->err->code == ST_OK; i++) {
        struct fields message = conversation_item(f, "messages", i);
        size_t n_calls = json_array_size(fields_array(&message, "tool_calls"));
        h.next = n_calls ? h.n_calls : h.next;
        for (size_t k = 0; k < n_calls && f->err->code == ST_OK; k++) {
            struct fields call = conversation_item(&message, "tool_calls", k);
            read_call(&h, &call);
        }
        if (!conversation_has_role(message.object, "tool"))
            continue;
        results[n_results++] = (struct result){read_result(&h, &message), i};
        if (conversation_has_role(json_array_get(messages, i + 1), "tool"))
            continue;
        /* Pictures listed beside the messages belong to their parts in the order sent. */
        if (syntax == CALL_SYNTAX_XML && json_array_size(fields_get(f, "images")) == 0)
            sort_results(results, n_results, order);
        n_results = 0;
    }
    free(results);
    json_decref(h.numbers);
    return order;
}
