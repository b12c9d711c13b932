/* Calling builtins; the global functions; the methods of dictionaries; and the tests. */
#include <time.h>

#include "lib/text/jinja/builtins.h"

const struct builtin *builtin_find(const struct builtin *table, struct span name) {
    for (; table->name; table++)
        if (span_is(name, table->name))
            return table;
    return NULL;
}

const struct builtin *filter_find(struct span name) {
    const struct builtin *filter = builtin_find(value_filters, name);
    return filter ? filter : builtin_find(sequence_filters, name);
}

struct value builtin_run(const struct builtin *builtin, struct call call) {
    call.variant = builtin->variant;
    vm_spend(call.vm, 1);
    job_enter(&call.vm->job);
    struct value result = builtin->run(&call);
    job_leave(&call.vm->job);
    return result;
}

struct value call_arg(const struct call *call, size_t position, const char *name,
                      struct value fallback) {
    if (position < call->n_args)
        return call->args[position];
    const struct value *named = dict_find(call->vm, &call->named, STRING(span_of(name)));
    return named ? *named : fallback;
}

struct value call_need(const struct call *call, size_t position, const char *name) {
    if (position >= call->n_args && !dict_find(call->vm, &call->named, STRING(span_of(name))))
        vm_fail(call->vm, "the argument '%s' is missing", name);
    return call_arg(call, position, name, NONE);
}

static struct value range(const struct call *c) {
    enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */
    int64_t at = c->n_args > 1 ? value_integer(c->vm, c->args[0]) : 0;
    int64_t stop = value_integer(c->vm, call_need(c, c->n_args > 1, "stop"));
    int64_t step = value_integer(c->vm, call_arg(c, 2, "step", INT(1)));
    if (step == 0)
        vm_fail(c->vm, "a range's step cannot be zero");
    struct list list = {0};
    while (step > 0 ? at < stop : at > stop) {
        if (list.len == MAX_RANGE)
            job_fail(&c->vm->job, ST_TOO_LARGE, "a range is longer than %d", MAX_RANGE);
        list_push(c->vm, &list, INT(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return LIST(V_LIST, list);
}

static void dict_update(struct vm *vm, struct dict *to, const struct dict *from) {
    for (size_t i = 0; i < from->len; i++)
        dict_set(vm, to, from->entries[i].key, from->entries[i].value);
}

static struct value make_dict(const struct call *c) {
    struct value made = dict_new(c->vm, c->variant);
    if (c->n_args && c->args[0].kind != V_DICT)
        vm_refuse(c->vm, "expected a dictionary, not", c->args[0]);
    if (c->n_args)
        dict_update(c->vm, made.dict, c->args[0].dict);
    dict_update(c->vm, made.dict, &c->named);
    return made;
}

static struct value raise_exception(const struct call *c) {
    struct span message = to_str(c->vm, call_need(c, 0, "message"));
    error_set(c->vm->job.err, ST_INVALID, "%.*s", (int)message.len, message.text);
    job_abandon(&c->vm->job);
}

static struct value strftime_now(const struct call *c) {
    struct span given = value_string(c->vm, call_need(c, 0, "format"));
    char format[256] = {0}, text[1024];
    if (given.len >= sizeof format)
        vm_fail(c->vm, "a time's format is longer than %zu bytes", sizeof format - 1);
    memcpy(format, given.text, given.len);
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    size_t len = strftime(text, sizeof text, format, &now), start = vm_here(c->vm);
    vm_write(c->vm, (struct span){text, len, NULL, given.from_user || given.marks});
    return vm_take(c->vm, start);
}

const struct builtin functions[] = {
    {"range", range, 0},
    {"dict", make_dict, V_DICT},
    {"namespace", make_dict, V_NAMESPACE},
    {"raise_exception", raise_exception, 0},
    {"strftime_now", strftime_now, 0},
    {0},
};

static struct value dict_get(const struct call *c) {
    const struct value *found = dict_find(c->vm, c->self.dict, call_need(c, 0, "key"));
    return found ? *found : call_arg(c, 1, "default", NONE);
}

enum { VIEW_KEYS, VIEW_VALUES, VIEW_PAIRS };

static struct value dict_view(const struct call *c) {
    struct list view = dict_pairs(c->vm, c->self.dict);
    for (size_t i = 0; c->variant != VIEW_PAIRS && i < view.len; i++)
        view.items[i] = view.items[i].list.items[c->variant];
    return LIST(V_LIST, view);
}

const struct builtin dict_methods[] = {
    {"get", dict_get, 0},
    {"keys", dict_view, VIEW_KEYS},
    {"values", dict_view, VIEW_VALUES},
    {"items", dict_view, VIEW_PAIRS},
    {0},
};

#define KIND(kind) (1 << (kind))
/* Jinja's undefined value has a length and items, and may be called, if only to fail. */
#define SEQUENCES (KIND(V_UNDEFINED) | KIND(V_STRING) | KIND(V_LIST) | KIND(V_TUPLE) | KIND(V_DICT))

static struct value is_kind(const struct call *c) {
    return BOOL(KIND(c->self.kind) & c->variant);
}

static struct value is_constant(const struct call *c) {
    return BOOL(c->self.kind == V_BOOL && c->self.integer == c->variant);
}

static struct value has_parity(const struct call *c) {
    struct value rest = value_operate(c->vm, OP_MODULO, c->self, INT(2));
    return BOOL(value_equal(c->vm, rest, INT(c->variant)));
}

static struct value is_divisible(const struct call *c) {
    return BOOL(!value_truth(value_operate(c->vm, OP_MODULO, c->self, call_need(c, 0, "num"))));
}

static struct value is_same(const struct call *c) {
    struct value other = call_need(c, 0, "other");
    return BOOL(c->self.kind == other.kind && value_equal(c->vm, c->self, other));
}

static struct value compares(const struct call *c) {
    return value_operate(c->vm, c->variant, c->self, call_need(c, 0, "other"));
}

const struct builtin tests[] = {
    {"defined", is_kind, ~KIND(V_UNDEFINED)},
    {"undefined", is_kind, KIND(V_UNDEFINED)},
    {"none", is_kind, KIND(V_NONE)},
    {"boolean", is_kind, KIND(V_BOOL)},
    {"integer", is_kind, KIND(V_INT)},
    {"float", is_kind, KIND(V_FLOAT)},
    {"number", is_kind, KIND(V_BOOL) | KIND(V_INT) | KIND(V_FLOAT)},
    {"string", is_kind, KIND(V_STRING)},
    {"mapping", is_kind, KIND(V_DICT)},
    {"sequence", is_kind, SEQUENCES},
    {"iterable", is_kind, SEQUENCES | KIND(V_GENERATOR) | KIND(V_LOOP)},
    {"callable", is_kind, KIND(V_UNDEFINED) | KIND(V_LOOP) | KIND(V_MACRO) | KIND(V_FUNCTION)},
    {"true", is_constant, true},
    {"false", is_constant, false},
    {"odd", has_parity, 1},
    {"even", has_parity, 0},
    {"divisibleby", is_divisible, 0},
    {"sameas", is_same, 0},
    {"in", compares, OP_IN},
    {"==", compares, OP_EQUAL},
    {"eq", compares, OP_EQUAL},
    {"equalto", compares, OP_EQUAL},
    {"!=", compares, OP_NOT_EQUAL},
    {"ne", compares, OP_NOT_EQUAL},
    {"<", compares, OP_LESS},
    {"lt", compares, OP_LESS},
    {"lessthan", compares, OP_LESS},
    {"<=", compares, OP_LESS_EQUAL},
    {"le", compares, OP_LESS_EQUAL},
    {">", compares, OP_GREATER},
    {"gt", compares, OP_GREATER},
    {"greaterthan", compares, OP_GREATER},
    {">=", compares, OP_GREATER_EQUAL},
    {"ge", compares, OP_GREATER_EQUAL},
    {0},
};
