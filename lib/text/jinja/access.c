/* Attributes, subscripts, slices and iteration. A string is indexed by character. */
#include "lib/base/macros.h"
#include "lib/text/jinja/builtins.h"

struct list value_items(struct vm *vm, struct value v) {
    if (is_list(v) || v.kind == V_GENERATOR)
        return v.list;
    if (v.kind != V_UNDEFINED && v.kind != V_STRING && v.kind != V_DICT)
        vm_refuse(vm, "cannot loop over", v);
    struct list items = list_new(vm, value_length(vm, v));
    for (size_t i = 0, at = 0; i < items.len; i++) {
        size_t start = at;
        if (v.kind == V_STRING)
            span_next(v.string, &at);
        items.items[i] =
            v.kind == V_DICT ? v.dict->entries[i].key : STRING(span_cut(v.string, start, at));
    }
    return items;
}

size_t value_length(struct vm *vm, struct value v) {
    if (is_list(v))
        return v.list.len;
    if (v.kind == V_DICT)
        return v.dict->len;
    if (v.kind == V_UNDEFINED)
        return 0;
    if (v.kind != V_STRING)
        vm_refuse(vm, "there is no length of", v);
    struct span s = value_string(vm, v);
    size_t chars = 0;
    for (size_t i = 0; i < s.len; i++)
        chars += ((uint8_t)s.text[i] & 0xC0) != 0x80;
    return chars;
}

/* The offset that lies `chars` characters after `at`. */
static size_t skip_chars(struct span s, size_t at, int64_t chars) {
    for (; chars > 0; chars--)
        span_next(s, &at);
    return at;
}

static struct value substring(struct span s, int64_t first, int64_t chars) {
    size_t begin = skip_chars(s, 0, first);
    return STRING(span_cut(s, begin, skip_chars(s, begin, chars)));
}

static struct value loop_attribute(const struct loop *loop, struct span name) {
    size_t i = loop->index, len = loop->items.len;
    if (span_is(name, "index0") || span_is(name, "index"))
        return INT(i + span_is(name, "index"));
    if (span_is(name, "revindex0") || span_is(name, "revindex"))
        return INT(len - i - span_is(name, "revindex0"));
    if (span_is(name, "first"))
        return BOOL(i == 0);
    if (span_is(name, "last"))
        return BOOL(i + 1 == len);
    if (span_is(name, "length"))
        return INT(len);
    if (span_is(name, "previtem") && i > 0)
        return loop->items.items[i - 1];
    if (span_is(name, "nextitem") && i + 1 < len)
        return loop->items.items[i + 1];
    return UNDEFINED(name);
}

struct value value_attribute(struct vm *vm, struct value v, struct span name) {
    if (v.kind == V_UNDEFINED)
        vm_refuse(vm, "cannot look into", v);
    if (v.kind == V_LOOP)
        return loop_attribute(v.loop, name);
    const struct builtin *method = v.kind == V_STRING ? builtin_find(string_methods, name)
                                   : v.kind == V_DICT ? builtin_find(dict_methods, name)
                                                      : NULL;
    if (method) {
        struct list self = list_new(vm, 1);
        self.items[0] = v;
        return (struct value){.kind = V_FUNCTION, .function = {method, self.items}};
    }
    bool keyed = v.kind == V_DICT || v.kind == V_NAMESPACE;
    const struct value *found = keyed ? dict_find(vm, v.dict, STRING(name)) : NULL;
    return found ? *found : UNDEFINED(name);
}

struct value value_item(struct vm *vm, struct value v, struct value key) {
    const struct value *found = v.kind == V_DICT ? dict_find(vm, v.dict, key) : NULL;
    if (found)
        return *found;
    if (key.kind == V_STRING || v.kind == V_UNDEFINED)
        return value_attribute(vm, v, to_str(vm, key));
    if (is_whole(key) && (is_list(v) || v.kind == V_STRING)) {
        int64_t len = (int64_t)value_length(vm, v);
        int64_t index = key.integer < 0 ? key.integer + len : key.integer;
        if (index >= 0 && index < len)
            return is_list(v) ? v.list.items[index] : substring(v.string, index, 1);
    }
    return UNDEFINED(span_of("the item"));
}

/* A backward slice runs from len - 1 down to -1, and a forward one from 0 up to len. */
static int64_t slice_bound(struct vm *vm, struct value bound, int64_t len, bool backward,
                           bool high) {
    int64_t index = bound.kind != V_NONE ? value_integer(vm, bound) : high ? len : -len - 1;
    return MIN(MAX(index < 0 ? index + len : index, -(int64_t)backward), len - backward);
}

struct value value_slice(struct vm *vm, struct value v, struct value start, struct value stop,
                         struct value step) {
    if (!is_list(v) && v.kind != V_STRING)
        vm_refuse(vm, "cannot slice", v);
    int64_t len = (int64_t)value_length(vm, v);
    int64_t by = step.kind == V_NONE ? 1 : value_integer(vm, step);
    if (by == 0)
        vm_fail(vm, "a slice's step cannot be zero");
    by = MIN(MAX(by, -len - 1), len + 1);
    int64_t from = slice_bound(vm, start, len, by < 0, by < 0);
    int64_t to = slice_bound(vm, stop, len, by<0, by> 0);
    if (by == 1 && v.kind == V_STRING)
        return substring(v.string, from, to - from);
    if (by == 1 && to > from)
        return LIST(v.kind, ((struct list){v.list.items + from, (size_t)(to - from)}));
    struct list all = value_items(vm, v), picked = {0};
    for (; by > 0 ? from < to : from > to; from += by)
        list_push(vm, &picked, all.items[from]);
    return is_list(v) ? LIST(v.kind, picked) : string_join(vm, span_of(""), picked);
}
