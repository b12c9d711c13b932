/* operators.h: what Jinja's operators, subscripts and loops do with values. */
#pragma once

#include "lib/text/jinja/value.h"

enum op {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCATENATE,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
    OP_AND, /* these two are the evaluator's, since they may skip their right side */
    OP_OR,
};

struct value value_operate(struct vm *vm, enum op op, struct value a, struct value b);

/* What a loop over the value visits. The list may be the value's own, so it is not to be changed.
 */
struct list value_items(struct vm *vm, struct value v);
size_t value_length(struct vm *vm, struct value v);
/* v.name prefers a method, and v[key] an item. Both give an undefined value if there is neither. */
struct value value_attribute(struct vm *vm, struct value v, struct span name);
struct value value_item(struct vm *vm, struct value v, struct value key);
/* Each bound is an integer or none. */
struct value value_slice(struct vm *vm, struct value v, struct value start, struct value stop,
                         struct value step);
