/* The filters that work through a sequence's items. */
#include "lib/text/jinja/builtins.h"

static struct list items_of(const struct call *c) {
    struct list items = value_items(c->vm, c->self);
    vm_spend(c->vm, items.len);
    return items;
}

/* Follows a path such as "function.name" or "content.0"; none is the item itself. */
static struct value follow(struct vm *vm, struct value item, struct value path) {
    if (path.kind != V_STRING)
        return path.kind == V_NONE ? item : value_item(vm, item, path);
    struct span s = value_string(vm, path);
    for (size_t begin = 0, end; begin <= s.len; begin = end + 1) {
        int64_t index = 0;
        for (end = begin; end < s.len && s.text[end] != '.'; end++) {
            bool digit = s.text[end] >= '0' && s.text[end] <= '9' && index < INT32_MAX;
            index = digit && index >= 0 ? index * 10 + s.text[end] - '0' : -1;
        }
        bool numeric = end > begin && index >= 0;
        item = value_item(vm, item, numeric ? INT(index) : STRING(span_cut(s, begin, end)));
    }
    return item;
}

static struct list follow_all(struct vm *vm, struct list items, struct value path) {
    struct list found = list_new(vm, items.len);
    for (size_t i = 0; i < items.len; i++)
        found.items[i] = follow(vm, items.items[i], path);
    return found;
}

/* What items are compared by. The argument "case_sensitive" is at `position`. */
static struct list keys_of(const struct call *c, struct list items, size_t position,
                           struct value path) {
    struct list keys = follow_all(c->vm, items, path);
    bool exact = value_truth(call_arg(c, position, "case_sensitive", NONE));
    for (size_t i = 0; !exact && i < keys.len; i++)
        if (keys.items[i].kind == V_STRING)
            keys.items[i] = string_recase(c->vm, keys.items[i].string, CASE_LOWER);
    return keys;
}

static struct value list(const struct call *c) {
    return LIST(V_LIST, items_of(c));
}

static struct value end_item(const struct call *c) {
    bool indexed = c->self.kind == V_STRING;
    return value_item(c->vm, indexed ? c->self : LIST(V_LIST, value_items(c->vm, c->self)),
                      INT(c->variant));
}

static struct value reverse(const struct call *c) {
    bool text = c->self.kind == V_STRING;
    struct value reversed = value_slice(c->vm, text ? c->self : list(c), NONE, NONE, INT(-1));
    return text ? reversed : LIST(V_GENERATOR, reversed.list);
}

static struct value join(const struct call *c) {
    return string_join(c->vm, to_str(c->vm, call_arg(c, 0, "d", STRING(span_of("")))),
                       follow_all(c->vm, items_of(c), call_arg(c, 1, "attribute", NONE)));
}

static struct value sum(const struct call *c) {
    struct list terms = follow_all(c->vm, items_of(c), call_arg(c, 0, "attribute", NONE));
    struct value total = call_arg(c, 1, "start", INT(0));
    for (size_t i = 0; i < terms.len; i++)
        total = value_operate(c->vm, OP_ADD, total, terms.items[i]);
    return total;
}

static struct list pairs_of(const struct call *c) {
    if (c->self.kind != V_DICT)
        vm_refuse(c->vm, "expected a dictionary, not", c->self);
    return dict_pairs(c->vm, c->self.dict);
}

static struct value pairs(const struct call *c) {
    return LIST(V_GENERATOR, c->self.kind == V_UNDEFINED ? (struct list){0} : pairs_of(c));
}

static struct value dictsort(const struct call *c) {
    struct list sorted = pairs_of(c);
    bool by_value = value_equal(c->vm, call_arg(c, 1, "by", NONE), STRING(span_of("value")));
    list_sort(c->vm, sorted, keys_of(c, sorted, 0, INT(by_value)),
              value_truth(call_arg(c, 2, "reverse", NONE)));
    return LIST(V_LIST, sorted);
}

static struct value sort(const struct call *c) {
    struct list sorted = follow_all(c->vm, items_of(c), NONE);
    list_sort(c->vm, sorted, keys_of(c, sorted, 1, call_arg(c, 2, "attribute", NONE)),
              value_truth(call_arg(c, 0, "reverse", NONE)));
    return LIST(V_LIST, sorted);
}

static struct value unique(const struct call *c) {
    struct list all = items_of(c), kept = {0};
    struct list keys = keys_of(c, all, 0, call_arg(c, 1, "attribute", NONE));
    for (size_t i = 0; i < all.len; i++) {
        struct value earlier = LIST(V_LIST, ((struct list){keys.items, i}));
        if (value_truth(value_operate(c->vm, OP_NOT_IN, keys.items[i], earlier)))
            list_push(c->vm, &kept, all.items[i]);
    }
    return LIST(V_GENERATOR, kept);
}

static struct value extreme(const struct call *c) {
    struct list all = items_of(c);
    struct list keys = keys_of(c, all, 0, call_arg(c, 1, "attribute", NONE));
    size_t best = 0;
    for (size_t i = 1; i < all.len; i++)
        if (value_truth(value_operate(c->vm, c->variant, keys.items[i], keys.items[best])))
            best = i;
    return value_item(c->vm, LIST(V_LIST, all), INT(best));
}

/* Runs on `item` the test or filter that argument `position` names, with the arguments after it. */
static struct value run_named(const struct call *c, size_t position, bool test, struct value item) {
    struct span name = value_string(c->vm, c->args[position]);
    const struct builtin *builtin = test ? builtin_find(tests, name) : filter_find(name);
    if (!builtin)
        vm_fail(c->vm, "the %s '%.*s' is not supported", test ? "test" : "filter", SPAN_ARGS(name));
    struct call inner = *c;
    inner.self = item;
    inner.args += position + 1;
    inner.n_args -= position + 1;
    return builtin_run(builtin, inner);
}

/* As in Jinja, these two take any false value, such as none, for an empty sequence. */
static struct value map(const struct call *c) {
    struct list all = value_truth(c->self) ? items_of(c) : (struct list){0};
    struct list mapped = follow_all(c->vm, all, c->n_args ? NONE : call_need(c, 0, "attribute"));
    struct value fallback = c->n_args ? NONE : call_arg(c, 1, "default", NONE);
    for (size_t i = 0; i < mapped.len; i++) {
        if (c->n_args)
            mapped.items[i] = run_named(c, 0, false, mapped.items[i]);
        else if (mapped.items[i].kind == V_UNDEFINED && fallback.kind != V_NONE)
            mapped.items[i] = fallback;
    }
    return LIST(V_GENERATOR, mapped);
}

enum { BY_ATTRIBUTE = 1, REJECT = 2 };

static struct value pick(const struct call *c) {
    struct list all = value_truth(c->self) ? items_of(c) : (struct list){0}, kept = {0};
    size_t test = c->variant & BY_ATTRIBUTE;
    struct value path = test ? call_need(c, 0, "attribute") : NONE;
    for (size_t i = 0; i < all.len; i++) {
        struct value v = follow(c->vm, all.items[i], path);
        if (value_truth(test < c->n_args ? run_named(c, test, true, v) : v) ==
            !(c->variant & REJECT))
            list_push(c->vm, &kept, all.items[i]);
    }
    return LIST(V_GENERATOR, kept);
}

const struct builtin sequence_filters[] = {
    {"list", list, 0},
    {"first", end_item, 0},
    {"last", end_item, -1},
    {"reverse", reverse, 0},
    {"join", join, 0},
    {"sum", sum, 0},
    {"items", pairs, 0},
    {"dictsort", dictsort, 0},
    {"sort", sort, 0},
    {"unique", unique, 0},
    {"min", extreme, OP_LESS},
    {"max", extreme, OP_GREATER},
    {"map", map, 0},
    {"select", pick, 0},
    {"reject", pick, REJECT},
    {"selectattr", pick, BY_ATTRIBUTE},
    {"rejectattr", pick, BY_ATTRIBUTE | REJECT},
    {0},
};
