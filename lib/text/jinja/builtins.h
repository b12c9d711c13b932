/* builtins.h: the filters, tests, methods and functions that a template may call. */
#pragma once

#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/print.h"

enum { MAX_ARGS = 24 };

struct call {
    struct vm *vm;
    struct value self; /* what is filtered or tested, or whose method this is */
    int variant;       /* from the builtin's row */
    const struct value *args;
    size_t n_args;
    struct dict named;
};

struct builtin {
    const char *name; /* NULL ends a table */
    struct value (*run)(const struct call *call);
    int variant; /* lets one function serve several names */
};

extern const struct builtin string_methods[], dict_methods[], functions[], tests[];
extern const struct builtin value_filters[], sequence_filters[];

/* Both give NULL for an unknown name. */
const struct builtin *builtin_find(const struct builtin *table, struct span name);
const struct builtin *filter_find(struct span name);
struct value builtin_run(const struct builtin *builtin, struct call call);

/* The argument at that position or with that name. */
struct value call_arg(const struct call *call, size_t position, const char *name,
                      struct value fallback);
/* The same for one that must be given. */
struct value call_need(const struct call *call, size_t position, const char *name);

/* Python's str.isspace. */
static inline bool is_python_space(uint32_t c) {
    return is_white_space(c) || (c >= 0x1C && c <= 0x1F);
}

enum sides { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };
/* Strips `chars`, or white space if that is NULL. */
struct span string_strip(struct span s, enum sides sides, const struct span *chars);
enum letter_case { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE, CASE_JINJA_TITLE };
struct value string_recase(struct vm *vm, struct span s, enum letter_case to);
struct value string_join(struct vm *vm, struct span separator, struct list items);
struct list string_lines(struct vm *vm, struct span s);
