/* The filters that work on one value. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "lib/text/jinja/builtins.h"

static struct value fallback(const struct call *c) {
    bool missing = value_truth(call_arg(c, 1, "boolean", NONE)) ? !value_truth(c->self)
                                                                : c->self.kind == V_UNDEFINED;
    return missing ? call_arg(c, 0, "default_value", STRING(span_of(""))) : c->self;
}

static struct value length(const struct call *c) {
    return INT(value_length(c->vm, c->self));
}

static struct value string(const struct call *c) {
    return STRING(to_str(c->vm, c->self));
}

static struct value recase(const struct call *c) {
    return string_recase(c->vm, to_str(c->vm, c->self), c->variant);
}

static struct value run_method(const char *name, struct call call) {
    call.self = string(&call);
    return builtin_run(builtin_find(string_methods, span_of(name)), call);
}

static struct value trim(const struct call *c) {
    return run_method("strip", *c);
}

static struct value replace(const struct call *c) {
    struct value count = call_arg(c, 2, "count", NONE);
    struct value args[] = {STRING(to_str(c->vm, call_need(c, 0, "old"))),
                           STRING(to_str(c->vm, call_need(c, 1, "new"))),
                           count.kind == V_NONE ? INT(-1) : count};
    return run_method("replace",
                      (struct call){.vm = c->vm, .self = c->self, .args = args, .n_args = 3});
}

/* An indent is a string, or a number of spaces. */
static struct span indent_of(struct vm *vm, struct value width) {
    if (width.kind == V_STRING)
        return width.string;
    return value_operate(vm, OP_MULTIPLY, STRING(span_of(" ")), width).string;
}

static struct value indent(const struct call *c) {
    struct span margin = indent_of(c->vm, call_arg(c, 0, "width", INT(4)));
    bool first = value_truth(call_arg(c, 1, "first", NONE));
    bool blank = value_truth(call_arg(c, 2, "blank", NONE));
    struct value text = value_operate(c->vm, OP_ADD, c->self, STRING(span_of("\n")));
    struct list lines = string_lines(c->vm, text.string);
    size_t start = vm_here(c->vm);
    for (size_t i = 0; i < lines.len; i++) {
        vm_puts(c->vm, i ? "\n" : "");
        if (i ? blank || lines.items[i].string.len : first)
            vm_write(c->vm, margin);
        vm_write(c->vm, lines.items[i].string);
    }
    return vm_take(c->vm, start);
}

/* transformers' own filter, whose arguments are not Jinja's. */
static struct value tojson(const struct call *c) {
    struct value width = call_arg(c, 1, "indent", NONE);
    struct value separators = call_arg(c, 2, "separators", NONE);
    struct json_style style = {.ensure_ascii = value_truth(call_arg(c, 0, "ensure_ascii", NONE)),
                               .sort_keys = value_truth(call_arg(c, 3, "sort_keys", NONE)),
                               .multiline = width.kind != V_NONE,
                               .between_items = span_of(width.kind == V_NONE ? ", " : ","),
                               .after_key = span_of(": ")};
    if (style.multiline)
        style.indent = indent_of(c->vm, width);
    if (separators.kind != V_NONE) {
        style.between_items = value_string(c->vm, value_item(c->vm, separators, INT(0)));
        style.after_key = value_string(c->vm, value_item(c->vm, separators, INT(1)));
    }
    size_t start = vm_here(c->vm);
    write_json(c->vm, c->self, &style);
    return vm_take(c->vm, start);
}

/* The number that a string spells; any other value as it is. */
static struct value as_number(struct vm *vm, struct value v) {
    if (v.kind == V_UNDEFINED)
        vm_refuse(vm, "expected a number, not", v);
    if (v.kind != V_STRING)
        return v;
    struct span s = string_strip(value_string(vm, v), SIDE_BOTH, NULL);
    char text[128] = {0}, *end;
    if (s.len == 0 || s.len >= sizeof text)
        return v;
    memcpy(text, s.text, s.len);
    errno = 0;
    long long whole = strtoll(text, &end, 10);
    if (end == text + s.len && errno == 0)
        return INT(whole);
    double real = strtod(text, &end);
    return end == text + s.len && !strpbrk(text, "xX(") ? FLOAT(real) : v;
}

static struct value to_float(const struct call *c) {
    struct value v = as_number(c->vm, c->self);
    return is_number(v) ? FLOAT(value_real(c->vm, v)) : call_arg(c, 0, "default", FLOAT(0));
}

static struct value to_int(const struct call *c) {
    if (value_integer(c->vm, call_arg(c, 1, "base", INT(10))) != 10)
        vm_fail(c->vm, "the filter 'int' is supported only in base 10");
    struct value v = as_number(c->vm, c->self);
    if (is_whole(v))
        return INT(v.integer);
    if (v.kind != V_FLOAT || !isfinite(v.real))
        return call_arg(c, 0, "default", INT(0));
    if (fabs(v.real) >= 0x1p63)
        vm_fail(c->vm, "an integer does not fit in 64 bits");
    return INT(v.real);
}

static struct value absolute(const struct call *c) {
    return value_operate(c->vm, OP_MULTIPLY, c->self,
                         INT(signbit(value_real(c->vm, c->self)) ? -1 : 1));
}

const struct builtin value_filters[] = {
    {"default", fallback, 0},
    {"d", fallback, 0},
    {"length", length, 0},
    {"count", length, 0},
    {"string", string, 0},
    {"safe", string, 0},
    {"lower", recase, CASE_LOWER},
    {"upper", recase, CASE_UPPER},
    {"capitalize", recase, CASE_CAPITALIZE},
    {"title", recase, CASE_JINJA_TITLE},
    {"trim", trim, 0},
    {"replace", replace, 0},
    {"indent", indent, 0},
    {"tojson", tojson, 0},
    {"float", to_float, 0},
    {"int", to_int, 0},
    {"abs", absolute, 0},
    {0},
};
