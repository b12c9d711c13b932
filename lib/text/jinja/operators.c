#include "lib/text/jinja/operators.h"

#include <math.h>

#include "lib/text/jinja/print.h"

static double real_arithmetic(enum op op, double a, double b) {
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_POWER:
        return pow(a, b);
    default: {
        /* Python's remainder takes the divisor's sign. */
        double rest = fmod(a, b);
        rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
        return op == OP_MODULO ? rest : round((a - rest) / b);
    }
    }
}

/* False if the result does not fit. */
static bool whole_arithmetic(enum op op, int64_t a, int64_t b, int64_t *out) {
    switch (op) {
    case OP_ADD:
        return !__builtin_add_overflow(a, b, out);
    case OP_SUBTRACT:
        return !__builtin_sub_overflow(a, b, out);
    case OP_MULTIPLY:
        return !__builtin_mul_overflow(a, b, out);
    case OP_POWER:
        for (*out = 1; b > 0; b /= 2)
            if ((b % 2 && __builtin_mul_overflow(*out, a, out)) ||
                (b > 1 && __builtin_mul_overflow(a, a, &a)))
                return false;
        return true;
    default: {
        if (a == INT64_MIN && b == -1)
            return false;
        bool below = a % b != 0 && (a < 0) != (b < 0);
        *out = op == OP_MODULO ? a % b + (below ? b : 0) : a / b - below;
        return true;
    }
    }
}

static struct value arithmetic(struct vm *vm, enum op op, struct value a, struct value b) {
    double x = value_real(vm, a), y = value_real(vm, b);
    if (y == 0 && (op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO))
        vm_fail(vm, "division by zero");
    if (!is_whole(a) || !is_whole(b) || op == OP_DIVIDE || (op == OP_POWER && y < 0))
        return FLOAT(real_arithmetic(op, x, y));
    int64_t result;
    if (!whole_arithmetic(op, a.integer, b.integer, &result))
        vm_fail(vm, "an integer does not fit in 64 bits");
    return INT(result);
}

static struct value concatenate(struct vm *vm, struct value a, struct value b) {
    size_t start = vm_here(vm);
    write_str(vm, a);
    write_str(vm, b);
    return vm_take(vm, start);
}

/* Templates collect with `ns.items = ns.items + [x]`, so the latest sum has room to grow in place.
 * Whoever holds it from before sees only its own length. */
static struct list join_lists(struct vm *vm, struct list a, struct list b) {
    struct list *sum = &vm->latest_sum;
    if (!a.len || a.items != sum->items || a.len != sum->len || b.len > vm->sum_room - a.len) {
        vm->sum_room = 2 * a.len + b.len;
        *sum = list_new(vm, vm->sum_room);
        for (sum->len = 0; sum->len < a.len; sum->len++)
            sum->items[sum->len] = a.items[sum->len];
    }
    for (size_t i = 0; i < b.len; i++)
        sum->items[sum->len++] = b.items[i];
    return *sum;
}

static struct value add(struct vm *vm, struct value a, struct value b) {
    if (is_number(a) && is_number(b))
        return arithmetic(vm, OP_ADD, a, b);
    if (a.kind == V_UNDEFINED || b.kind == V_UNDEFINED)
        vm_refuse(vm, "cannot add", a.kind == V_UNDEFINED ? a : b);
    if (a.kind != b.kind || (a.kind != V_STRING && !is_list(a)))
        vm_fail(vm, "cannot add %s and %s", value_type(a), value_type(b));
    if (a.kind == V_STRING)
        return concatenate(vm, a, b);
    return LIST(a.kind, join_lists(vm, a.list, b.list));
}

static struct value repeat(struct vm *vm, struct value v, int64_t times) {
    size_t start = vm_here(vm);
    struct list list = {0};
    for (; times > 0 && value_truth(v); times--) {
        if (v.kind == V_STRING)
            vm_write(vm, v.string);
        for (size_t i = 0; is_list(v) && i < v.list.len; i++)
            list_push(vm, &list, v.list.items[i]);
    }
    return v.kind == V_STRING ? vm_take(vm, start) : LIST(v.kind, list);
}

static bool contains(struct vm *vm, struct value container, struct value v) {
    if (container.kind == V_STRING)
        return span_find(value_string(vm, container), 0, value_string(vm, v)) != SIZE_MAX;
    if (container.kind == V_DICT)
        return dict_find(vm, container.dict, v);
    struct list items = value_items(vm, container);
    for (size_t i = 0; i < items.len; i++)
        if (value_equal(vm, items.items[i], v))
            return true;
    return false;
}

struct value value_operate(struct vm *vm, enum op op, struct value a, struct value b) {
    switch (op) {
    case OP_ADD:
        return add(vm, a, b);
    case OP_CONCATENATE:
        return concatenate(vm, a, b);
    case OP_EQUAL:
    case OP_NOT_EQUAL:
        return BOOL(value_equal(vm, a, b) == (op == OP_EQUAL));
    case OP_LESS:
    case OP_GREATER_EQUAL:
        return BOOL((value_order(vm, a, b) < 0) == (op == OP_LESS));
    case OP_GREATER:
    case OP_LESS_EQUAL:
        return BOOL((value_order(vm, a, b) > 0) == (op == OP_GREATER));
    case OP_IN:
    case OP_NOT_IN:
        return BOOL(contains(vm, b, a) == (op == OP_IN));
    case OP_MULTIPLY:
        if (a.kind == V_STRING || is_list(a))
            return repeat(vm, a, value_integer(vm, b));
        if (b.kind == V_STRING || is_list(b))
            return repeat(vm, b, value_integer(vm, a));
        return arithmetic(vm, op, a, b);
    default:
        if (op == OP_MODULO && a.kind == V_STRING)
            vm_fail(vm, "formatting a string with %% is not supported");
        return arithmetic(vm, op, a, b);
    }
}
