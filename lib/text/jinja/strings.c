/* The methods of Python's strings. */
#include <utf8proc.h>

#include "lib/text/jinja/builtins.h"

static bool strips(uint32_t c, const struct span *chars) {
    if (!chars)
        return is_python_space(c);
    char bytes[4];
    return memmem(chars->text, chars->len, bytes, (size_t)utf8_encode(c, bytes));
}

struct span string_strip(struct span s, enum sides sides, const struct span *chars) {
    size_t begin = 0, end = s.len;
    for (size_t at = 0; sides & SIDE_LEFT && at < end && strips(span_next(s, &at), chars);)
        begin = at;
    for (size_t at = end; sides & SIDE_RIGHT && at > begin && strips(span_previous(s, &at), chars);)
        end = at;
    return span_cut(s, begin, end);
}

static bool is_cased(uint32_t c) {
    utf8proc_category_t category = utf8proc_category((int32_t)c);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* `before` is the character before, or a space at the start. */
static bool starts_word(enum letter_case to, uint32_t before, bool first) {
    if (to == CASE_JINJA_TITLE)
        return is_python_space(before) || (before && before < 0x80 && strchr("-({[<", (int)before));
    return to == CASE_TITLE ? !is_cased(before) : to == CASE_CAPITALIZE && first;
}

/* One character maps to one, except for the sharp s. */
struct value string_recase(struct vm *vm, struct span s, enum letter_case to) {
    size_t start = vm_here(vm);
    uint32_t before = ' ';
    for (size_t at = 0; at < s.len;) {
        char bytes[4];
        struct span mapped = {.text = bytes, .from_user = span_mark(s, at)};
        bool raise = to == CASE_UPPER || starts_word(to, before, at == 0);
        bool title = to == CASE_CAPITALIZE || to == CASE_TITLE;
        int32_t c = (int32_t)(before = span_next(s, &at));
        if (raise && c == 0xDF) {
            mapped.text = title ? "Ss" : "SS";
            mapped.len = 2;
        } else {
            c = !raise ? utf8proc_tolower(c) : title ? utf8proc_totitle(c) : utf8proc_toupper(c);
            mapped.len = (size_t)utf8_encode((uint32_t)c, bytes);
        }
        vm_write(vm, mapped);
    }
    return vm_take(vm, start);
}

struct value string_join(struct vm *vm, struct span separator, struct list items) {
    size_t start = vm_here(vm);
    for (size_t i = 0; i < items.len; i++) {
        vm_write(vm, span_cut(separator, 0, i ? separator.len : 0));
        write_str(vm, items.items[i]);
    }
    return vm_take(vm, start);
}

struct list string_lines(struct vm *vm, struct span s) {
    struct list lines = {0};
    size_t begin = 0;
    for (size_t at = 0; at < s.len;) {
        size_t end = at;
        uint32_t c = span_next(s, &at);
        if (!((c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 ||
              c == 0x2029))
            continue;
        at += c == '\r' && at < s.len && s.text[at] == '\n';
        list_push(vm, &lines, STRING(span_cut(s, begin, end)));
        begin = at;
    }
    if (begin < s.len)
        list_push(vm, &lines, STRING(span_cut(s, begin, s.len)));
    return lines;
}

static struct span self_of(const struct call *c) {
    return value_string(c->vm, c->self);
}

static struct span string_arg(const struct call *c, size_t position, const char *name) {
    return value_string(c->vm, call_need(c, position, name));
}

/* Fails past `most` arguments, for methods whose further ones are not supported. */
static void at_most(const struct call *c, size_t most) {
    if (c->n_args > most)
        vm_fail(c->vm, "this method is supported with at most %zu arguments", most);
}

static struct value strip(const struct call *c) {
    struct value chars = call_arg(c, 0, "chars", NONE);
    if (chars.kind != V_NONE)
        vm_spend(c->vm, value_string(c->vm, chars).len / 64 * c->self.string.len);
    return STRING(
        string_strip(self_of(c), c->variant, chars.kind == V_NONE ? NULL : &chars.string));
}

static struct value recase(const struct call *c) {
    return string_recase(c->vm, self_of(c), c->variant);
}

/* The part of `s` at one side that is `len` bytes long, and the part that is left. */
static struct span edge(struct span s, enum sides side, size_t len) {
    return side == SIDE_LEFT ? span_cut(s, 0, len) : span_cut(s, s.len - len, s.len);
}

static struct span without_edge(struct span s, enum sides side, size_t len) {
    return edge(s, SIDE_BOTH - side, s.len - len);
}

static bool has_edge(struct span s, enum sides side, struct span affix) {
    return affix.len <= s.len && span_equal(edge(s, side, affix.len), affix);
}

/* The bytes between one side and the first `separator`, or white space if that is empty. */
static size_t field_length(struct vm *vm, struct span s, enum sides side, struct span separator) {
    if (separator.len && side == SIDE_LEFT) {
        size_t at = span_find(s, 0, separator);
        return at == SIZE_MAX ? s.len : at;
    }
    size_t len = 0;
    while (len < s.len) {
        size_t at = side == SIDE_LEFT ? len : s.len - len;
        uint32_t c = side == SIDE_LEFT ? span_next(s, &at) : span_previous(s, &at);
        vm_spend(vm, separator.len / 64);
        if (separator.len ? has_edge(without_edge(s, side, len), side, separator)
                          : is_python_space(c))
            break;
        len = side == SIDE_LEFT ? at : s.len - at;
    }
    return len;
}

/* A negative `cuts` is no limit. */
static struct list split_string(struct vm *vm, struct span s, enum sides side,
                                struct span separator, int64_t cuts) {
    struct list parts = {0};
    for (bool last = false; !last; cuts -= cuts > 0) {
        s = separator.len ? s : string_strip(s, side, NULL);
        size_t len = cuts == 0 ? s.len : field_length(vm, s, side, separator);
        if (s.len || separator.len)
            list_push(vm, &parts, STRING(edge(s, side, len)));
        last = len == s.len;
        s = without_edge(s, side, last ? len : len + separator.len);
    }
    return parts;
}

static struct value split(const struct call *c) {
    struct value given = call_arg(c, 0, "sep", NONE);
    struct span separator = given.kind == V_NONE ? span_of("") : value_string(c->vm, given);
    if (given.kind != V_NONE && separator.len == 0)
        vm_fail(c->vm, "cannot split at an empty separator");
    int64_t cuts = value_integer(c->vm, call_arg(c, 1, "maxsplit", INT(-1)));
    struct value parts = LIST(V_LIST, split_string(c->vm, self_of(c), c->variant, separator, cuts));
    return c->variant == SIDE_LEFT ? parts : value_slice(c->vm, parts, NONE, NONE, INT(-1));
}

static struct value splitlines(const struct call *c) {
    at_most(c, 0);
    return LIST(V_LIST, string_lines(c->vm, self_of(c)));
}

static struct value has_affix(const struct call *c) {
    at_most(c, 1);
    struct value given = call_need(c, 0, "affix");
    struct list affixes = given.kind == V_TUPLE ? given.list : (struct list){&given, 1};
    for (size_t i = 0; i < affixes.len; i++)
        if (has_edge(self_of(c), c->variant, value_string(c->vm, affixes.items[i])))
            return BOOL(true);
    return BOOL(false);
}

static struct value remove_affix(const struct call *c) {
    struct span s = self_of(c), affix = string_arg(c, 0, "affix");
    return has_edge(s, c->variant, affix) ? STRING(without_edge(s, c->variant, affix.len))
                                          : c->self;
}

/* The pieces between occurrences of the first argument. An empty one occurs everywhere. */
static struct list pieces_around(const struct call *c, int64_t cuts) {
    struct span s = self_of(c), old = string_arg(c, 0, "old");
    if (old.len)
        return split_string(c->vm, s, SIDE_LEFT, old, cuts);
    struct list pieces = {0};
    size_t begin = 0;
    for (size_t end = 0; cuts != 0; cuts -= cuts > 0, span_next(s, &end)) {
        list_push(c->vm, &pieces, STRING(span_cut(s, begin, end)));
        begin = end;
        if (end == s.len)
            break;
    }
    list_push(c->vm, &pieces, STRING(span_cut(s, begin, s.len)));
    return pieces;
}

static struct value replace(const struct call *c) {
    int64_t cuts = value_integer(c->vm, call_arg(c, 2, "count", INT(-1)));
    return string_join(c->vm, string_arg(c, 1, "new"), pieces_around(c, cuts));
}

static struct value count(const struct call *c) {
    at_most(c, 1);
    return INT(pieces_around(c, -1).len - 1);
}

static struct value find(const struct call *c) {
    at_most(c, 1);
    size_t at = span_find(self_of(c), 0, string_arg(c, 0, "sub"));
    return at == SIZE_MAX ? INT(-1) : INT(value_length(c->vm, STRING(span_cut(self_of(c), 0, at))));
}

static struct value join(const struct call *c) {
    struct list items = value_items(c->vm, call_need(c, 0, "iterable"));
    for (size_t i = 0; i < items.len; i++)
        value_string(c->vm, items.items[i]);
    return string_join(c->vm, self_of(c), items);
}

const struct builtin string_methods[] = {
    {"strip", strip, SIDE_BOTH},
    {"lstrip", strip, SIDE_LEFT},
    {"rstrip", strip, SIDE_RIGHT},
    {"lower", recase, CASE_LOWER},
    {"upper", recase, CASE_UPPER},
    {"capitalize", recase, CASE_CAPITALIZE},
    {"title", recase, CASE_TITLE},
    {"split", split, SIDE_LEFT},
    {"rsplit", split, SIDE_RIGHT},
    {"splitlines", splitlines, 0},
    {"startswith", has_affix, SIDE_LEFT},
    {"endswith", has_affix, SIDE_RIGHT},
    {"removeprefix", remove_affix, SIDE_LEFT},
    {"removesuffix", remove_affix, SIDE_RIGHT},
    {"replace", replace, 0},
    {"count", count, 0},
    {"find", find, 0},
    {"join", join, 0},
    {0},
};
