/* Python's json.loads, down to the words and the place of each complaint. */
#include "lib/text/jinja/loads.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/macros.h"
#include "lib/base/rng.h"

enum {
    DEEPEST = 256, /* whatever the rules say, so that anything that is read can be printed */
    DEEPEST_STRICT = 127,
    MOST_DIGITS = 4300,
    INT64_DIGITS = 18,
    BLOCK = 32,
};

struct reader {
    struct vm *vm;
    const struct pyjson_rules *rules;
    const char *begin, *at, *end;
    int64_t depth, n_values;
    uint64_t seed; /* unknown to the client, who could otherwise pick keys that collide */
    const char *lone_surrogate; /* kept for last, so that Python's own complaints come first */
};

#define give_up(r, code, ...)                                                                      \
    (error_set((r)->vm->job.err, code, __VA_ARGS__), job_abandon(&(r)->vm->job))

static _Noreturn void fail_at(const struct reader *r, const char *where, const char *what) {
    size_t line = 1, column = 1, index = 0;
    for (const char *c = r->begin; c < where; c++) {
        bool starts_character = (*c & 0xC0) != 0x80;
        index += starts_character;
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + starts_character;
    }
    give_up(r, ST_INVALID, "%s: line %zu column %zu (char %zu)", what, line, column, index);
}

static bool take(struct reader *r, const char *word) {
    size_t len = strlen(word);
    bool found = (size_t)(r->end - r->at) >= len && memcmp(r->at, word, len) == 0;
    r->at += found ? len : 0;
    return found;
}

static void skip_space(struct reader *r) {
    while (r->at < r->end && (*r->at == ' ' || *r->at == '\n' || *r->at == '\r' || *r->at == '\t'))
        r->at++;
}

static bool take_mark(struct reader *r, const char *mark) {
    skip_space(r);
    return take(r, mark);
}

static bool is_special(char c) {
    return (c == '"') | (c == '\\') | ((uint8_t)c < ' ');
}

/* Most of a body is base64. Blocks of a fixed length let the compiler use vectors. */
static const char *skip_plain(const char *at, const char *end) {
    for (uint8_t found = 0; end - at >= BLOCK; at += BLOCK) {
        for (int i = 0; i < BLOCK; i++)
            found |= is_special(at[i]);
        if (found)
            break;
    }
    while (at < end && !is_special(*at))
        at++;
    return at;
}

/* After \u. Python also wants a character after the digits. */
static uint32_t read_hex(struct reader *r) {
    char digits[5] = {0};
    if (r->end - r->at > 4)
        memcpy(digits, r->at, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4)
        fail_at(r, r->at - 1, "Invalid \\uXXXX escape");
    r->at += 4;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* At a backslash that something follows. */
static uint32_t read_escape(struct reader *r) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *backslash = r->at, *letter = memchr(letters, r->at[1], sizeof letters - 1);
    r->at += 2;
    if (letter)
        return (uint8_t)meanings[letter - letters];
    if (backslash[1] != 'u')
        fail_at(r, backslash, "Invalid \\escape");
    uint32_t c = read_hex(r);
    if (!is_surrogate(c))
        return c;
    c = take(r, "\\u") ? join_surrogates(c, read_hex(r)) : 0;
    if (!c && !r->lone_surrogate)
        r->lone_surrogate = backslash;
    return c;
}

/* Reads to the closing quote and returns the length, writing the characters if `to` is given. */
static size_t scan_string(struct reader *r, char *to) {
    const char *quote = r->at - 1;
    for (size_t len = 0;;) {
        size_t plain = (size_t)(skip_plain(r->at, r->end) - r->at);
        if (to)
            memcpy(to + len, r->at, plain);
        len += plain;
        r->at += plain;
        if (take(r, "\""))
            return len;
        if (r->at < r->end && *r->at != '\\')
            fail_at(r, r->at, "Invalid control character at");
        if (r->end - r->at < 2)
            fail_at(r, quote, "Unterminated string starting at");
        len += (size_t)utf8_encode(read_escape(r), to ? to + len : (char[4]){0});
    }
}

/* After the opening quote. */
static struct value read_string(struct reader *r) {
    struct span s = {.text = r->at};
    s.len = scan_string(r, NULL);
    if (s.text + s.len + 1 < r->at) { /* it has escapes */
        char *copy = job_alloc(&r->vm->job, s.len + 3, 1);
        r->at = s.text;
        scan_string(r, copy);
        s.text = copy;
    }
    return STRING(s);
}

static size_t take_digits(struct reader *r) {
    const char *first = r->at;
    while (r->at < r->end && isdigit((uint8_t)*r->at))
        r->at++;
    return (size_t)(r->at - first);
}

static bool take_either(struct reader *r, const char *one, const char *other) {
    return take(r, one) || take(r, other);
}

/* Takes a fraction and an exponent, but not one that lacks its digits. */
static bool take_float_parts(struct reader *r) {
    const char *whole_end = r->at, *end = r->at;
    if (take(r, ".") && take_digits(r))
        end = r->at;
    r->at = end;
    if (take_either(r, "e", "E")) {
        take_either(r, "+", "-");
        end = take_digits(r) ? r->at : end;
    }
    r->at = end;
    return end > whole_end;
}

static struct value read_number(struct reader *r) {
    struct span s = {.text = r->at};
    take(r, "-");
    size_t digits = take(r, "0") ? 1 : take_digits(r);
    if (!digits)
        fail_at(r, s.text, "Expecting value");
    bool is_float = take_float_parts(r);
    s.len = (size_t)(r->at - s.text);
    if (!is_float && digits > MOST_DIGITS)
        give_up(
            r, ST_INVALID,
            "Exceeds the limit (%d digits) for integer string conversion: value has %zu digits; "
            "use sys.set_int_max_str_digits() to increase the limit",
            MOST_DIGITS, digits);
    if (!is_float && digits > INT64_DIGITS)
        return (struct value){.kind = V_DIGITS, .string = s};
    char *text = memcpy(job_alloc(&r->vm->job, s.len + 1, 1), s.text, s.len);
    text[s.len] = '\0';
    if (!is_float)
        return INT(strtoll(text, NULL, 10));
    double x = strtod(text, NULL);
    if (isinf(x) && r->rules->strict)
        fail_at(r, s.text, "Number out of range");
    return FLOAT(x);
}

static struct value read_value(struct reader *r);

static bool has_more(struct reader *r, const char *closer) {
    if (take_mark(r, closer))
        return false;
    if (!take(r, ","))
        fail_at(r, r->at, "Expecting ',' delimiter");
    return true;
}

static struct value read_list(struct reader *r) {
    struct list list = {0};
    for (bool more = !take_mark(r, "]"); more; more = has_more(r, "]"))
        list_push(r->vm, &list, read_value(r));
    return LIST(V_LIST, list);
}

static uint64_t hash_key(uint64_t seed, struct span key) {
    uint64_t hash = rng_at(seed, key.len);
    for (size_t at = 0; at < key.len; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, key.text + at, MIN(sizeof word, key.len - at));
        hash = rng_at(hash, word);
    }
    return hash;
}

/* dict_set would look through all the earlier keys for each one. */
static void merge_repeats(const struct reader *r, struct dict *dict) {
    size_t n_slots = 2 * dict->len, kept = 0;
    size_t *places = job_alloc(&r->vm->job, n_slots, sizeof *places);
    memset(places, 0xFF, n_slots * sizeof *places);
    for (size_t i = 0; i < dict->len; i++) {
        struct span key = dict->entries[i].key.string;
        size_t slot = hash_key(r->seed, key) % n_slots;
        while (places[slot] != SIZE_MAX && !span_equal(dict->entries[places[slot]].key.string, key))
            slot = (slot + 1) % n_slots;
        if (places[slot] == SIZE_MAX)
            places[slot] = kept++;
        dict->entries[places[slot]] = dict->entries[i];
    }
    dict->len = kept;
}

static struct value read_object(struct reader *r) {
    const char *brace = r->at - 1;
    struct value object = dict_new(r->vm, V_DICT);
    struct dict *dict = object.dict;
    for (bool more = !take_mark(r, "}"); more; more = has_more(r, "}")) {
        if (!take_mark(r, "\""))
            fail_at(r, r->at, "Expecting property name enclosed in double quotes");
        struct value key = read_string(r);
        if (!take_mark(r, ":"))
            fail_at(r, r->at, "Expecting ':' delimiter");
        dict->entries = job_extend(&r->vm->job, dict->entries, dict->len, sizeof *dict->entries);
        dict->entries[dict->len] = (struct entry){key, read_value(r)};
        dict->len++;
    }
    size_t given = dict->len;
    merge_repeats(r, dict);
    if (dict->len < given && r->rules->strict)
        fail_at(r, brace, "Repeated key in the object starting at");
    return object;
}

static struct value read_nested(struct reader *r, struct value (*read)(struct reader *)) {
    int64_t deepest = MIN(r->rules->depth.most, DEEPEST);
    if (++r->depth > DEEPEST_STRICT && r->rules->strict)
        fail_at(r, r->at - 1, "Nested too deeply at");
    if (r->depth > deepest)
        give_up(r, ST_TOO_LARGE, "it is nested deeper than %s (%" PRId64 ")", r->rules->depth.name,
                deepest);
    struct value v = read(r);
    r->depth--;
    return v;
}

static struct value read_value(struct reader *r) {
    static const char *const not_numbers[] = {"NaN", "Infinity", "-Infinity"};
    const struct pyjson_limit *limit = &r->rules->values;
    if (++r->n_values > limit->most)
        give_up(r, ST_TOO_LARGE, "it holds more values than %s (%" PRId64 ")", limit->name,
                limit->most);
    if (take_mark(r, "\""))
        return read_string(r);
    if (take(r, "{"))
        return read_nested(r, read_object);
    if (take(r, "["))
        return read_nested(r, read_list);
    if (take(r, "null"))
        return NONE;
    bool truth = take(r, "true");
    if (truth || take(r, "false"))
        return BOOL(truth);
    for (size_t i = 0; i < COUNT_OF(not_numbers); i++)
        if (take(r, not_numbers[i]))
            give_up(r, ST_INVALID, "%s is not valid JSON", not_numbers[i]);
    return read_number(r);
}

struct value read_json(struct vm *vm, struct span text, const struct pyjson_rules *rules) {
    struct reader r = {
        .vm = vm, .rules = rules, .begin = text.text, .at = text.text, .end = text.text + text.len};
    if (getentropy(&r.seed, sizeof r.seed) != 0)
        r.seed = (uintptr_t)text.text;
    struct value v = read_value(&r);
    skip_space(&r);
    if (r.at < r.end)
        fail_at(&r, r.at, "Extra data");
    if (r.lone_surrogate)
        fail_at(&r, r.lone_surrogate, "Lone surrogate at");
    return v;
}
