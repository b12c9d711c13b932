#include "lib/text/jinja/print.h"

#include <inttypes.h>
#include <stdio.h>
#include <utf8proc.h>

static bool escape_unprintable(uint32_t c, char out[16]) {
    utf8proc_category_t category = utf8proc_category((int32_t)c);
    if (c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS))
        return false;
    snprintf(out, 16, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    return true;
}

void write_quoted(struct vm *vm, struct span s, const char *quote, escaper *escape) {
    vm_puts(vm, quote);
    size_t done = 0;
    for (size_t at = 0; at < s.len;) {
        size_t start = at;
        uint32_t c = span_next(s, &at);
        char text[16] = {'\\', (char)(c == '\n' ? 'n' : c == '\r' ? 'r' : c == '\t' ? 't' : c)};
        bool simple = c == '\n' || c == '\r' || c == '\t' || c == '\\' || c == (uint8_t)*quote;
        if (!simple && !escape(c, text))
            continue;
        vm_write(vm, span_cut(s, done, start));
        vm_write(vm, (struct span){text, strlen(text), NULL, span_mark(s, start)});
        done = at;
    }
    vm_write(vm, span_cut(s, done, s.len));
    vm_puts(vm, quote);
}

void write_repr(struct vm *vm, struct value v) {
    if (v.kind == V_STRING) {
        bool doubled =
            memchr(v.string.text, '\'', v.string.len) && !memchr(v.string.text, '"', v.string.len);
        write_quoted(vm, v.string, doubled ? "\"" : "'", escape_unprintable);
    } else if (v.kind == V_UNDEFINED) {
        vm_puts(vm, "Undefined");
    } else {
        job_enter(&vm->job);
        write_str(vm, v);
        job_leave(&vm->job);
    }
}

static void write_list(struct vm *vm, struct value v) {
    vm_puts(vm, v.kind == V_LIST ? "[" : "(");
    for (size_t i = 0; i < v.list.len; i++) {
        vm_puts(vm, i ? ", " : "");
        write_repr(vm, v.list.items[i]);
    }
    vm_puts(vm, v.kind == V_LIST ? "]" : v.list.len == 1 ? ",)" : ")");
}

static void write_dict(struct vm *vm, const struct dict *dict) {
    vm_puts(vm, "{");
    for (size_t i = 0; i < dict->len; i++) {
        vm_puts(vm, i ? ", " : "");
        write_repr(vm, dict->entries[i].key);
        vm_puts(vm, ": ");
        write_repr(vm, dict->entries[i].value);
    }
    vm_puts(vm, "}");
}

void write_str(struct vm *vm, struct value v) {
    char digits[24];
    switch (v.kind) {
    case V_UNDEFINED:
        break;
    case V_NONE:
        vm_puts(vm, "None");
        break;
    case V_BOOL:
        vm_puts(vm, v.integer ? "True" : "False");
        break;
    case V_INT:
        snprintf(digits, sizeof digits, "%" PRId64, v.integer);
        vm_puts(vm, digits);
        break;
    case V_FLOAT:
        write_float(vm, v.real);
        break;
    case V_STRING:
    case V_DIGITS:
        vm_write(vm, v.string);
        break;
    case V_LIST:
    case V_TUPLE:
        write_list(vm, v);
        break;
    case V_DICT:
        write_dict(vm, v.dict);
        break;
    default:
        vm_refuse(vm, "cannot print", v);
    }
}

struct span to_str(struct vm *vm, struct value v) {
    if (v.kind == V_STRING)
        return value_string(vm, v);
    size_t start = vm_here(vm);
    write_str(vm, v);
    return vm_take(vm, start).string;
}
