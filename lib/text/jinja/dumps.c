/* Python's json.dumps and float repr. jansson's differ in spacing, escapes and digits. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/text/jinja/print.h"

/* Whether x has a spelling with this many decimals, which is then in `text`. */
static bool spell_exactly(double x, int decimals, char text[48]) {
    snprintf(text, 48, "%.*e", decimals, x);
    /* A power of two owns more room above than below, so the next number up may do instead. */
    char *last = strchr(text, 'e') - 1;
    if (fabs(strtod(text, NULL)) < fabs(x) && *last != '9')
        ++*last;
    return strtod(text, NULL) == x;
}

void write_float(struct vm *vm, double x) {
    if (!isfinite(x)) {
        vm_puts(vm, isnan(x) ? "nan" : x < 0 ? "-inf" : "inf");
        return;
    }
    /* A normal number with a spelling of under 15 digits has that one, with zeros, at 15. */
    char text[48];
    int decimals = isnormal(x) ? DBL_DIG - 1 : 0;
    while (!spell_exactly(x, decimals, text))
        decimals++;
    vm_spend(vm, 8 * (size_t)decimals);
    char *e = strchr(text, 'e'), *end = e;
    for (; decimals > 0 && end[-1] == '0'; end--)
        decimals--;
    int exponent = (int)strtol(e + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", MAX(decimals - exponent, 1), x);
    else
        memmove(end - (end[-1] == '.'), e, strlen(e) + 1);
    vm_puts(vm, text);
}

static bool escape_control(uint32_t c, char out[16]) {
    if (c >= 0x20)
        return false;
    snprintf(out, 16, c == '\b' ? "\\b" : c == '\f' ? "\\f" : "\\u%04x", c);
    return true;
}

static bool escape_beyond_ascii(uint32_t c, char out[16]) {
    if (c < 0x7F)
        return escape_control(c, out);
    if (c < 0x10000)
        snprintf(out, 16, "\\u%04x", c);
    else
        snprintf(out, 16, "\\u%04x\\u%04x", (0xD7C0 + (c >> 10)) & 0xFFFF, 0xDC00 + (c & 0x3FF));
    return true;
}

struct dump {
    struct vm *vm;
    const struct json_style *style;
    size_t level;
};

static void dump_value(struct dump d, struct value v);

static void new_line(struct dump d) {
    if (!d.style->multiline)
        return;
    vm_puts(d.vm, "\n");
    for (size_t i = 0; i < d.level; i++)
        vm_write(d.vm, d.style->indent);
}

static void dump_key(struct dump d, struct value key) {
    if (key.kind != V_STRING && key.kind != V_NONE && !is_number(key))
        vm_refuse(d.vm, "a key in JSON cannot be", key);
    const char *quote = key.kind == V_STRING ? "" : "\"";
    vm_puts(d.vm, quote);
    dump_value(d, key);
    vm_puts(d.vm, quote);
    vm_write(d.vm, d.style->after_key);
}

static void dump_container(struct dump d, struct value v) {
    bool object = v.kind == V_DICT;
    struct list items = object ? dict_pairs(d.vm, v.dict) : v.list;
    if (object && d.style->sort_keys)
        list_sort(d.vm, items, items, false);
    vm_puts(d.vm, object ? "{" : "[");
    struct dump inner = {d.vm, d.style, d.level + 1};
    for (size_t i = 0; i < items.len; i++) {
        if (i > 0)
            vm_write(d.vm, d.style->between_items);
        new_line(inner);
        struct value item = items.items[i];
        if (object)
            dump_key(inner, item.list.items[0]);
        dump_value(inner, object ? item.list.items[1] : item);
    }
    if (items.len)
        new_line(d);
    vm_puts(d.vm, object ? "}" : "]");
}

static void dump_value(struct dump d, struct value v) {
    if (v.kind == V_NONE || v.kind == V_BOOL) {
        vm_puts(d.vm, v.kind == V_NONE ? "null" : v.integer ? "true" : "false");
    } else if (v.kind == V_FLOAT && !isfinite(v.real)) {
        vm_puts(d.vm, isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    } else if (is_number(v) || v.kind == V_DIGITS) {
        write_str(d.vm, v);
    } else if (v.kind == V_STRING) {
        write_quoted(d.vm, v.string, "\"",
                     d.style->ensure_ascii ? escape_beyond_ascii : escape_control);
    } else if (is_list(v) || v.kind == V_DICT) {
        job_enter(&d.vm->job);
        dump_container(d, v);
        job_leave(&d.vm->job);
    } else {
        vm_refuse(d.vm, "JSON cannot hold", v);
    }
}

void write_json(struct vm *vm, struct value v, const struct json_style *style) {
    dump_value((struct dump){vm, style, 0}, v);
}
