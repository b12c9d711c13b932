#include "lib/text/jinja/value.h"

#include <stdlib.h>

#include "lib/base/macros.h"

/* Copying or comparing this many bytes counts as a step. */
enum { BYTES_PER_STEP = 64 };

void vm_spend(struct vm *vm, size_t steps) {
    vm->steps_left -= (int64_t)steps;
    if (vm->steps_left < 0)
        job_fail(&vm->job, ST_TOO_LARGE, "it takes more steps than a template may");
}

static _Noreturn void too_long(struct vm *vm) {
    job_fail(&vm->job, ST_TOO_LARGE, "the text is longer than %zu bytes", vm->max_bytes);
}

void vm_write(struct vm *vm, struct span text) {
    /* The end of the output is also where a string is built, so allow for both. */
    if (vm_here(vm) + text.len > 2 * vm->max_bytes)
        too_long(vm);
    vm_spend(vm, 1 + text.len / BYTES_PER_STEP);
    span_append(vm->out, text);
}

void vm_puts(struct vm *vm, const char *text) {
    vm_write(vm, span_of(text));
}

void vm_check_length(struct vm *vm, size_t start) {
    if (vm_here(vm) - start > vm->max_bytes)
        too_long(vm);
}

struct value vm_take(struct vm *vm, size_t start) {
    vm_check_length(vm, start);
    if (start == vm_here(vm))
        return STRING(span_of(""));
    struct span s = {.text = vm->out->text.data + start,
                     .len = vm_here(vm) - start,
                     .marks = vm->out->marks.data + start};
    s.text = memcpy(job_alloc(&vm->job, s.len, 1), s.text, s.len);
    s.from_user = s.marks[0];
    bool mixed = memchr(s.marks, !s.from_user, s.len);
    s.marks = mixed ? memcpy(job_alloc(&vm->job, s.len, 1), s.marks, s.len) : NULL;
    marked_truncate(vm->out, start);
    return STRING(s);
}

void vm_refuse(struct vm *vm, const char *what, struct value v) {
    if (v.kind == V_UNDEFINED)
        vm_fail(vm, "'%.*s' is undefined", SPAN_ARGS(v.string));
    vm_fail(vm, "%s %s", what, value_type(v));
}

static struct value container_from_json(struct vm *vm, const json_t *json, bool from_user) {
    if (json_is_array(json)) {
        struct list list = list_new(vm, json_array_size(json));
        for (size_t i = 0; i < list.len; i++)
            list.items[i] = value_from_json(vm, json_array_get(json, i), from_user);
        return LIST(V_LIST, list);
    }
    struct value v = dict_new(vm, V_DICT);
    v.dict->entries = job_alloc(&vm->job, json_object_size(json), sizeof *v.dict->entries);
    struct span key = {.from_user = from_user};
    json_t *member;
    json_object_keylen_foreach((json_t *)json, key.text, key.len, member) {
        v.dict->entries[v.dict->len++] =
            (struct entry){STRING(key), value_from_json(vm, member, from_user)};
    }
    return v;
}

struct value value_from_json(struct vm *vm, const json_t *json, bool from_user) {
    if (json_is_string(json))
        return STRING(
            ((struct span){json_string_value(json), json_string_length(json), NULL, from_user}));
    if (json_is_number(json))
        return json_is_real(json) ? FLOAT(json_real_value(json)) : INT(json_integer_value(json));
    if (!json_is_array(json) && !json_is_object(json))
        return json_is_boolean(json) ? BOOL(json_is_true(json)) : NONE;
    job_enter(&vm->job);
    struct value v = container_from_json(vm, json, from_user);
    job_leave(&vm->job);
    return v;
}

const char *value_type(struct value v) {
    static const char *const names[] = {
        "an undefined value", "none",   "a boolean", "an integer",  "a float",
        "a string",           "a list", "a tuple",   "a generator", "a dictionary",
        "a namespace",        "a loop", "a macro",   "a function",  "an integer"};
    return names[v.kind];
}

bool value_truth(struct value v) {
    if (is_number(v))
        return v.kind == V_FLOAT ? v.real != 0 : v.integer != 0;
    if (is_list(v))
        return v.list.len;
    if (v.kind == V_STRING)
        return v.string.len;
    if (v.kind == V_DICT)
        return v.dict->len;
    return v.kind != V_UNDEFINED && v.kind != V_NONE;
}

/* The index of the first items that differ, or the shorter length. */
static size_t common_items(struct vm *vm, struct list a, struct list b) {
    size_t i = 0;
    job_enter(&vm->job);
    while (i < MIN(a.len, b.len) && value_equal(vm, a.items[i], b.items[i]))
        i++;
    job_leave(&vm->job);
    return i;
}

static bool dicts_equal(struct vm *vm, const struct dict *a, const struct dict *b) {
    bool equal = a->len == b->len;
    job_enter(&vm->job);
    for (size_t i = 0; equal && i < a->len; i++) {
        const struct value *other = dict_find(vm, b, a->entries[i].key);
        equal = other && value_equal(vm, a->entries[i].value, *other);
    }
    job_leave(&vm->job);
    return equal;
}

bool value_equal(struct vm *vm, struct value a, struct value b) {
    vm_spend(vm, 1);
    if (is_whole(a) && is_whole(b))
        return a.integer == b.integer;
    if (is_number(a) && is_number(b))
        return value_real(vm, a) == value_real(vm, b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == V_STRING)
        return a.string.len == b.string.len && value_order(vm, a, b) == 0;
    if (is_list(a))
        return a.list.len == b.list.len && common_items(vm, a.list, b.list) == a.list.len;
    if (a.kind == V_DICT)
        return dicts_equal(vm, a.dict, b.dict);
    return a.kind == V_UNDEFINED || a.kind == V_NONE || (a.kind == V_NAMESPACE && a.dict == b.dict);
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int value_order(struct vm *vm, struct value a, struct value b) {
    if (is_whole(a) && is_whole(b))
        return ORDER(a.integer, b.integer);
    if (is_number(a) && is_number(b))
        return ORDER(value_real(vm, a), value_real(vm, b));
    if (a.kind == V_STRING && b.kind == V_STRING) {
        size_t shorter = MIN(a.string.len, b.string.len);
        vm_spend(vm, shorter / BYTES_PER_STEP);
        int order = memcmp(a.string.text, b.string.text, shorter);
        return order ? order : ORDER(a.string.len, b.string.len);
    }
    if (!is_list(a) || a.kind != b.kind)
        vm_fail(vm, "cannot order %s and %s", value_type(a), value_type(b));
    size_t i = common_items(vm, a.list, b.list);
    if (i == a.list.len || i == b.list.len)
        return ORDER(a.list.len, b.list.len);
    job_enter(&vm->job);
    int order = value_order(vm, a.list.items[i], b.list.items[i]);
    job_leave(&vm->job);
    return order;
}

int64_t value_integer(struct vm *vm, struct value v) {
    if (!is_whole(v))
        vm_refuse(vm, "expected an integer, not", v);
    return v.integer;
}

double value_real(struct vm *vm, struct value v) {
    if (!is_number(v))
        vm_refuse(vm, "expected a number, not", v);
    return v.kind == V_FLOAT ? v.real : (double)v.integer;
}

/* Whoever asks for the bytes may read them all, so they are paid for here. */
struct span value_string(struct vm *vm, struct value v) {
    if (v.kind != V_STRING)
        vm_refuse(vm, "expected a string, not", v);
    vm_spend(vm, v.string.len / BYTES_PER_STEP);
    return v.string;
}

struct list list_new(struct vm *vm, size_t len) {
    return (struct list){job_alloc(&vm->job, len, sizeof(struct value)), len};
}

void list_push(struct vm *vm, struct list *list, struct value v) {
    list->items = job_extend(&vm->job, list->items, list->len, sizeof v);
    list->items[list->len++] = v;
}

struct value dict_new(struct vm *vm, enum kind kind) {
    struct value v = {.kind = kind, .dict = job_alloc(&vm->job, 1, sizeof *v.dict)};
    *v.dict = (struct dict){0};
    return v;
}

struct value *dict_find(struct vm *vm, const struct dict *dict, struct value key) {
    for (size_t i = 0; i < dict->len; i++)
        if (value_equal(vm, dict->entries[i].key, key))
            return &dict->entries[i].value;
    return NULL;
}

void dict_set(struct vm *vm, struct dict *dict, struct value key, struct value v) {
    struct value *held = dict_find(vm, dict, key);
    if (held) {
        *held = v;
        return;
    }
    dict->entries = job_extend(&vm->job, dict->entries, dict->len, sizeof *dict->entries);
    dict->entries[dict->len++] = (struct entry){key, v};
}

struct list dict_pairs(struct vm *vm, const struct dict *dict) {
    struct list pairs = list_new(vm, dict->len);
    for (size_t i = 0; i < dict->len; i++) {
        struct list pair = list_new(vm, 2);
        pair.items[0] = dict->entries[i].key;
        pair.items[1] = dict->entries[i].value;
        pairs.items[i] = LIST(V_TUPLE, pair);
    }
    return pairs;
}

/* A merge sort of our own, because a comparison may jump out, which qsort does not allow. */
static void sort_entries(struct vm *vm, struct entry *e, struct entry *spare, size_t len,
                         int sign) {
    if (len < 2)
        return;
    size_t half = len / 2;
    sort_entries(vm, e, spare, half, sign);
    sort_entries(vm, e + half, spare, len - half, sign);
    vm_spend(vm, len);
    memcpy(spare, e, half * sizeof *e);
    for (size_t left = 0, right = half, to = 0; left < half; to++) {
        bool ahead = right < len && sign * value_order(vm, e[right].key, spare[left].key) < 0;
        e[to] = ahead ? e[right++] : spare[left++];
    }
}

void list_sort(struct vm *vm, struct list items, struct list keys, bool reverse) {
    struct entry *entries = job_alloc(&vm->job, items.len + items.len / 2, sizeof *entries);
    for (size_t i = 0; i < items.len; i++)
        entries[i] = (struct entry){keys.items[i], items.items[i]};
    sort_entries(vm, entries, entries + items.len, items.len, reverse ? -1 : 1);
    for (size_t i = 0; i < items.len; i++)
        items.items[i] = entries[i].value;
}
