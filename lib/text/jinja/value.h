/* value.h: the values of a rendering, which behave as Python's do. They are passed by value and
 * point into the job's arena, the compiled template or the caller's JSON. Only a namespace ever
 * changes. Functions that take a `vm` end the rendering on failure. */
#pragma once

#include <jansson.h>

#include "lib/text/jinja/job.h"
#include "lib/text/span.h"

enum kind {
    V_UNDEFINED, /* `string` says what was missing */
    V_NONE,
    V_BOOL,
    V_INT,
    V_FLOAT,
    V_STRING,
    V_LIST,
    V_TUPLE,
    V_GENERATOR, /* what select and map give: always true, and without a length */
    V_DICT,
    V_NAMESPACE,
    V_LOOP,
    V_MACRO,
    V_FUNCTION,
    V_DIGITS, /* an integer past 64 bits, in `string`: read_json makes it, and it is only printed */
};

struct list {
    struct value *items;
    size_t len;
};

struct value {
    enum kind kind;
    union {
        int64_t integer; /* V_BOOL too */
        double real;
        struct span string;
        struct list list;
        struct dict *dict; /* V_NAMESPACE too */
        const struct loop *loop;
        const struct node *macro;
        struct {
            const struct builtin *builtin;
            const struct value *self;
        } function;
    };
};

/* In the order of insertion. */
struct dict {
    struct entry {
        struct value key, value;
    } * entries;
    size_t len;
};

struct loop {
    struct list items;
    size_t index;
};

/* One rendering. Strings are built on the end of `out`, and then taken off it. */
struct vm {
    struct job job;
    struct marked *out;
    size_t max_bytes;
    int64_t steps_left;
    struct list latest_sum; /* of two lists */
    size_t sum_room;
};

#define vm_fail(vm, ...) job_fail(&(vm)->job, ST_INVALID, __VA_ARGS__)
/* For "%.*s" in messages. */
#define SPAN_ARGS(s) (int)((s).len < 200 ? (s).len : 200), (s).text

#define NONE ((struct value){.kind = V_NONE})
#define UNDEFINED(what) ((struct value){.kind = V_UNDEFINED, .string = (what)})
#define BOOL(x) ((struct value){.kind = V_BOOL, .integer = (x) != 0})
#define INT(x) ((struct value){.kind = V_INT, .integer = (int64_t)(x)})
#define FLOAT(x) ((struct value){.kind = V_FLOAT, .real = (x)})
#define STRING(s) ((struct value){.kind = V_STRING, .string = (s)})
#define LIST(flavour, l) ((struct value){.kind = (flavour), .list = (l)})

static inline bool is_whole(struct value v) {
    return v.kind == V_BOOL || v.kind == V_INT;
}

static inline bool is_number(struct value v) {
    return is_whole(v) || v.kind == V_FLOAT;
}

static inline bool is_list(struct value v) {
    return v.kind == V_LIST || v.kind == V_TUPLE;
}

/* Counts work against the rendering's bound. */
void vm_spend(struct vm *vm, size_t steps);
void vm_write(struct vm *vm, struct span text);
void vm_puts(struct vm *vm, const char *text);
/* Where the next string will start. */
static inline size_t vm_here(const struct vm *vm) {
    return vm->out->text.len;
}
/* Fails if more than max_bytes were written since `start`. */
void vm_check_length(struct vm *vm, size_t start);
/* Takes all that was written since `start` as a string. */
struct value vm_take(struct vm *vm, size_t start);
/* Fails with "<what> <type>", or with what is missing if the value is undefined. */
_Noreturn void vm_refuse(struct vm *vm, const char *what, struct value v);

struct value value_from_json(struct vm *vm, const json_t *json, bool from_user);
const char *value_type(struct value v);
bool value_truth(struct value v);
bool value_equal(struct vm *vm, struct value a, struct value b);
/* Negative, zero or positive. */
int value_order(struct vm *vm, struct value a, struct value b);
/* These three fail on any other type. */
int64_t value_integer(struct vm *vm, struct value v);
double value_real(struct vm *vm, struct value v);
struct span value_string(struct vm *vm, struct value v);

struct list list_new(struct vm *vm, size_t len); /* to be filled in */
/* Only for a list that started as {0}. */
void list_push(struct vm *vm, struct list *list, struct value v);
struct value dict_new(struct vm *vm, enum kind kind);
/* NULL if absent. */
struct value *dict_find(struct vm *vm, const struct dict *dict, struct value key);
/* Only for a dictionary from dict_new. */
void dict_set(struct vm *vm, struct dict *dict, struct value key, struct value v);
/* The (key, value) tuples. */
struct list dict_pairs(struct vm *vm, const struct dict *dict);
/* Sorts `items` in place, stably, by `keys`, which are as many. */
void list_sort(struct vm *vm, struct list items, struct list keys, bool reverse);
