#include "lib/text/tokenizer/pattern.h"

/* Oniguruma's word characters, which are not PCRE2's. */
#define WORD                                                                                       \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\xB2\\xB3\\xB9\\xBC-\\xBE\\x{24B6}-\\x{24E9}"               \
    "\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}"

/* Cohere's rule looks to the end of a number from each of its digits, which is quadratic. */
static const char digits_in_threes[] = "\\d{1,3}(?=(?:\\d{3})*\\b)";
static const char whole_number[] = "(?<!\\d)\\d++(?!\\w)";

/* PCRE2's spelling of an escape: "" if it is the same, NULL if it has none. */
static const char *translate_escape(char letter, bool in_class) {
    switch (letter) {
    case 's':
        return "\\p{White_Space}";
    case 'S':
        return "\\P{White_Space}";
    case 'w':
        return in_class ? WORD : "[" WORD "]";
    case 'W':
        return in_class ? NULL : "[^" WORD "]";
    case 'b':
        return in_class ? "" : "(?:(?<=[" WORD "])(?![" WORD "])|(?<![" WORD "])(?=[" WORD "]))";
    case 'v':
        return "\\x0B";
    case 'B':
    case 'h':
    case 'H':
        return NULL;
    default:
        return "";
    }
}

static enum status translate(const char *source, struct buf *out, struct error *err) {
    bool in_class = false;
    for (const char *c = source; *c; c++) {
        if (*c == '\\' && c[1]) {
            const char *escape = translate_escape(*++c, in_class);
            if (!escape)
                return error_set(err, ST_INVALID, "\\%c is not supported", *c);
            buf_append(out, *escape ? escape : c - 1, *escape ? strlen(escape) : 2);
            continue;
        }
        if (in_class && (*c == '[' || (*c == '&' && c[1] == '&')))
            return error_set(err, ST_INVALID, "nested character classes are not supported");
        in_class = *c == '[' || (in_class && *c != ']');
        buf_putc(out, *c);
    }
    return ST_OK;
}

static enum status compile(struct pattern *p, const char *source, uint32_t options,
                           struct error *err) {
    int code;
    PCRE2_SIZE offset;
    p->code = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF, &code,
                            &offset, NULL);
    if (!p->code) {
        PCRE2_UCHAR why[128];
        pcre2_get_error_message(code, why, sizeof why);
        return error_set(err, ST_INVALID, "%s", (const char *)why);
    }
    /* Where this fails, PCRE2 interprets the pattern. */
    pcre2_jit_compile(p->code, PCRE2_JIT_COMPLETE);
    p->context = pcre2_match_context_create(NULL);
    if (!p->context)
        return error_set(err, ST_NO_MEMORY, "out of memory");
    /* Backing out of a long run of spaces is linear, but would pass the default limit. */
    pcre2_set_match_limit(p->context, UINT32_MAX);
    return ST_OK;
}

enum status pattern_compile(struct pattern *p, const char *source, bool literal,
                            struct error *err) {
    if (!*source)
        return error_set(err, ST_INVALID, "it is empty");
    if (literal)
        return compile(p, source, PCRE2_LITERAL, err);
    p->in_threes = strcmp(source, digits_in_threes) == 0;
    struct buf translated = {0};
    enum status status = translate(p->in_threes ? whole_number : source, &translated, err);
    if (status == ST_OK)
        status = compile(p, translated.data, PCRE2_UCP | PCRE2_MULTILINE, err);
    buf_free(&translated);
    return status;
}

void pattern_free(struct pattern *p) {
    pcre2_code_free(p->code);
    pcre2_match_context_free(p->context);
}

static void take_digits(struct search *s, size_t count) {
    for (s->end = s->begin; count > 0; count--)
        span_next(s->text, &s->end);
}

enum status pattern_next(const struct pattern *p, struct search *s) {
    if (s->end < s->number_end) {
        s->begin = s->end;
        take_digits(s, 3);
        return ST_OK;
    }
    if (s->from >= s->text.len)
        return ST_NOT_FOUND;
    /* Checking the UTF-8 again at every match would be quadratic. */
    int found = pcre2_match(p->code, (PCRE2_SPTR)s->text.text, s->text.len, s->from,
                            PCRE2_NO_UTF_CHECK, s->data, p->context);
    if (found < 0)
        return found == PCRE2_ERROR_NOMATCH ? ST_NOT_FOUND : ST_NO_MEMORY;
    const PCRE2_SIZE *match = pcre2_get_ovector_pointer(s->data);
    s->begin = match[0];
    s->end = s->from = match[1];
    if (s->begin == s->end && s->from < s->text.len)
        span_next(s->text, &s->from);
    if (p->in_threes) {
        size_t digits = 0;
        for (size_t at = s->begin; at < s->end; digits++)
            span_next(s->text, &at);
        s->number_end = s->end;
        take_digits(s, (digits + 2) % 3 + 1);
    }
    return ST_OK;
}
