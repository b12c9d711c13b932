/* print.h: values as text, exactly as Python writes them. The write functions add to the
 * rendering's output, and what they take from a string keeps its marks. */
#pragma once

#include "lib/text/jinja/value.h"

void write_str(struct vm *vm, struct value v);     /* str() */
struct span to_str(struct vm *vm, struct value v); /* the same, as a string */
void write_repr(struct vm *vm, struct value v);    /* repr() */

/* The arguments of json.dumps. */
struct json_style {
    bool ensure_ascii, sort_keys, multiline;
    struct span indent, between_items, after_key;
};

void write_json(struct vm *vm, struct value v, const struct json_style *style);
/* The shortest digits that read back as x. */
void write_float(struct vm *vm, double x);

/* Gives the escape for a character within quotes, or returns false if it stands for itself. */
typedef bool escaper(uint32_t c, char out[16]);
void write_quoted(struct vm *vm, struct span s, const char *quote, escaper *escape);
