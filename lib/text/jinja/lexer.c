#include "lib/text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "lib/text/jinja/builtins.h"

struct lexer {
    struct job *job;
    const char *start, *at, *end; /* a NUL follows the end */
    const char *counted;          /* job->line is the line of this place */
    struct token *tokens;
    size_t n_tokens;
};

#define FAIL(l, ...) job_fail((l)->job, ST_INVALID, __VA_ARGS__)

static struct span between(const char *begin, const char *end) {
    return (struct span){.text = begin, .len = (size_t)(end - begin)};
}

static void count_lines(struct lexer *l) {
    for (; l->counted < l->at; l->counted++)
        l->job->line += *l->counted == '\n';
}

static struct token *emit(struct lexer *l, enum token_kind kind, struct span text) {
    count_lines(l);
    l->tokens = job_extend(l->job, l->tokens, l->n_tokens, sizeof *l->tokens);
    l->tokens[l->n_tokens] = (struct token){.kind = kind, .line = l->job->line, .text = text};
    return &l->tokens[l->n_tokens++];
}

static bool take(struct lexer *l, const char *text) {
    bool found = strncmp(l->at, text, strlen(text)) == 0;
    l->at += found ? strlen(text) : 0;
    return found;
}

static void skip_space(struct lexer *l) {
    l->at = string_strip(between(l->at, l->end), SIDE_LEFT, NULL).text;
}

/* Takes the end of a tag or a comment, and the white space that it strips. */
static bool take_close(struct lexer *l, const char *close) {
    const char *before = l->at;
    bool block = *close != '}';
    bool strip = take(l, "-"), keep = !strip && block && take(l, "+");
    if (!take(l, close)) {
        l->at = before;
        return false;
    }
    if (strip)
        skip_space(l);
    else if (block && !keep)
        take(l, "\n");
    return true;
}

/* Emits the text before the tag that opens at `open`, and moves into that tag. */
static void lex_text(struct lexer *l, const char *open) {
    struct span text = between(l->at, open);
    if (open[2] == '-') {
        text = string_strip(text, SIDE_RIGHT, NULL);
    } else if (open[2] != '+' && open[1] != '{') {
        const char *newline = memrchr(text.text, '\n', text.len);
        const char *line = newline ? newline + 1 : l->at;
        bool starts_line = line == l->start || line[-1] == '\n';
        if (starts_line && string_strip(between(line, open), SIDE_LEFT, NULL).len == 0)
            text = between(l->at, line);
    }
    if (text.len)
        emit(l, T_TEXT, text);
    l->at = open + 2 + (open[2] == '-' || open[2] == '+');
    count_lines(l);
}

static uint32_t read_digits(struct lexer *l, int base, int least, int most) {
    char digits[9] = {0};
    int n = 0;
    while (n < most && (base == 16 ? isxdigit((uint8_t)*l->at) : *l->at >= '0' && *l->at <= '7'))
        digits[n++] = *l->at++;
    unsigned long c = strtoul(digits, NULL, base);
    if (n < least || c > 0x10FFFF || (c >= 0xD800 && c <= 0xDFFF))
        FAIL(l, "a string has a bad escape");
    return (uint32_t)c;
}

/* Reads what follows a backslash, and returns how many bytes it stands for. */
static int read_escape(struct lexer *l, char *out) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = *l->at ? strchr(letters, *l->at) : NULL;
    int hex = take(l, "x") ? 2 : take(l, "u") ? 4 : take(l, "U") ? 8 : 0;
    if (hex)
        return utf8_encode(read_digits(l, 16, hex, hex), out);
    if (*l->at >= '0' && *l->at <= '7')
        return utf8_encode(read_digits(l, 8, 1, 3), out);
    if (take(l, "\n"))
        return 0;
    *out = letter ? meanings[letter - letters] : '\\';
    l->at += letter != NULL;
    return 1;
}

static struct value read_string(struct lexer *l) {
    const char *close = l->at + 1;
    while (close < l->end && *close != *l->at)
        close += *close == '\\' ? 2 : 1;
    if (close >= l->end)
        FAIL(l, "a string is never closed");
    char *text = job_alloc(l->job, (size_t)(close - l->at), 1), *out = text;
    for (l->at++; l->at < close;) {
        if (take(l, "\\"))
            out += read_escape(l, out);
        else
            *out++ = *l->at++;
    }
    l->at++;
    return STRING(between(text, out));
}

static struct value read_number(struct lexer *l) {
    char *end;
    errno = 0;
    struct value v = INT(strtoll(l->at, &end, 10));
    bool fraction = (*end == '.' && isdigit((uint8_t)end[1])) || *end == 'e' || *end == 'E';
    if (fraction && l->at[-1] != '.') /* a.0.1 is two subscripts */
        v = FLOAT(strtod(l->at, &end));
    else if (errno)
        FAIL(l, "an integer does not fit in 64 bits");
    l->at = end;
    return v;
}

static void lex_token(struct lexer *l) {
    const char *begin = l->at;
    enum token_kind kind = T_LITERAL;
    struct value value = NONE;
    if (*begin == '"' || *begin == '\'') {
        value = read_string(l);
    } else if (isdigit((uint8_t)*begin)) {
        value = read_number(l);
    } else if (isalpha((uint8_t)*begin) || *begin == '_') {
        kind = T_NAME;
        while (isalnum((uint8_t)*l->at) || *l->at == '_')
            l->at++;
    } else if (*begin && strchr("+-*/%~[](){}=!<>.:|,", *begin)) {
        kind = T_SYMBOL;
        bool pair =
            strchr("*/", *begin) ? begin[1] == *begin : strchr("=!<>", *begin) && begin[1] == '=';
        l->at += 1 + pair;
    } else {
        FAIL(l, "unexpected character U+%04X", span_next(between(begin, l->end), &(size_t){0}));
    }
    emit(l, kind, between(begin, l->at))->value = value;
}

static void lex_tag(struct lexer *l, enum token_kind kind, const char *close) {
    emit(l, kind, span_of(kind == T_OPEN_TAG ? "{%" : "{{"));
    for (int braces = 0;;) {
        skip_space(l);
        if (l->at == l->end)
            FAIL(l, "'%s' is missing", close);
        count_lines(l);
        if (braces == 0 && take_close(l, close))
            break;
        braces += (*l->at == '{') - (*l->at == '}');
        lex_token(l);
    }
    emit(l, T_CLOSE, span_of(close));
}

/* Takes the rest of a tag that holds only `word`. */
static bool take_lone_word(struct lexer *l, const char *word) {
    const char *before = l->at;
    skip_space(l);
    bool found = take(l, word);
    skip_space(l);
    found = found && take_close(l, "%}");
    l->at = found ? l->at : before;
    return found;
}

static void lex_raw(struct lexer *l) {
    if (l->at[-1] == '\n' && l->at[-2] == '}' && l->at[-4] != '-')
        l->at--; /* trim_blocks does not apply to this one tag */
    for (const char *open = l->at; (open = strstr(open, "{%")); open += 2) {
        struct lexer ahead = *l;
        ahead.at = open + 2 + (open[2] == '-' || open[2] == '+');
        if (take_lone_word(&ahead, "endraw")) {
            lex_text(l, open);
            l->at = ahead.at;
            return;
        }
    }
    FAIL(l, "'endraw' is missing");
}

static void skip_comment(struct lexer *l) {
    while (!take_close(l, "#}"))
        if (l->at++ == l->end)
            FAIL(l, "a comment is never closed");
}

/* Jinja reads every kind of line ending as \n, and drops the last one. */
static void copy_source(struct lexer *l, struct span source) {
    char *copy = job_alloc(l->job, source.len + 1, 1);
    size_t len = 0;
    for (size_t i = 0; i < source.len; i++) {
        copy[len++] = source.text[i] == '\r' ? '\n' : source.text[i];
        i += source.text[i] == '\r' && i + 1 < source.len && source.text[i + 1] == '\n';
    }
    len -= len && copy[len - 1] == '\n';
    copy[len] = '\0';
    l->start = l->at = l->counted = copy;
    l->end = copy + len;
}

const struct token *lex(struct job *job, struct span source) {
    struct lexer l = {.job = job};
    job->line = 1;
    copy_source(&l, source);
    for (const char *open = l.at; open < l.end;) {
        if (*open != '{' || (open[1] != '{' && open[1] != '%' && open[1] != '#')) {
            open++;
            continue;
        }
        lex_text(&l, open);
        if (open[1] == '#')
            skip_comment(&l);
        else if (open[1] == '{')
            lex_tag(&l, T_OPEN_PRINT, "}}");
        else if (take_lone_word(&l, "raw"))
            lex_raw(&l);
        else
            lex_tag(&l, T_OPEN_TAG, "%}");
        open = l.at;
    }
    if (l.at < l.end)
        emit(&l, T_TEXT, between(l.at, l.end));
    emit(&l, T_END, span_of("the end"));
    return l.tokens;
}
