#include "router/grammar/regex_tree.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/utf8.h"

enum { MAX_DEPTH = 100, MAX_REPEATS = 1000000, NODE_WORK = 120, CATEGORY_WORK = 30000 };
#define NO_CHAR UINT32_MAX

struct parser {
    struct effort *effort;
    struct regex_tree tree;
    const char *start, *at, *end;
    int depth;
    bool negated; /* what is being read will be excluded, so a class must err towards more */
};

static void refuse(struct parser *p, const char *what) {
    effort_fail(p->effort, "has %s at byte %td", what, p->at - p->start);
    p->at = p->end;
}

static bool more(const struct parser *p) {
    return p->at < p->end && effort_ok(p->effort);
}

static bool sees(const struct parser *p, const char *text) {
    return (size_t)(p->end - p->at) >= strlen(text) && memcmp(p->at, text, strlen(text)) == 0;
}

static bool eat(struct parser *p, const char *text) {
    bool found = sees(p, text);
    p->at += found ? strlen(text) : 0;
    return found;
}

static uint32_t next_char(struct parser *p) {
    uint32_t c = 0;
    int len = utf8_decode(p->at, (size_t)(p->end - p->at), &c);
    if (len <= 0)
        refuse(p, "an unexpected end");
    p->at += MAX(len, 0);
    return c;
}

static uint32_t add(struct parser *p, struct regex_node node) {
    struct regex_tree *t = &p->tree;
    effort_spend(p->effort, NODE_WORK);
    t->nodes = xgrow(t->nodes, &t->capacity, t->n_nodes + 1, sizeof node);
    t->nodes[t->n_nodes] = node;
    return (uint32_t)t->n_nodes++;
}

/* NO_CHAR without `least` digits. */
static uint32_t read_number(struct parser *p, int base, int least, int most) {
    char digits[10] = "";
    int n = 0;
    while (n < most && more(p) &&
           (base == 16 ? isxdigit((uint8_t)*p->at) : isdigit((uint8_t)*p->at)))
        digits[n++] = *p->at++;
    return n < least ? NO_CHAR : (uint32_t)strtoul(digits, NULL, base);
}

static uint32_t read_code(struct parser *p, int digits) {
    bool braced = eat(p, "{");
    uint32_t c = read_number(p, 16, braced ? 1 : digits, braced ? 6 : digits);
    if (c >= CHAR_FIRST_SURROGATE && c < 0xDC00 && !braced && eat(p, "\\u")) {
        uint32_t low = read_number(p, 16, 4, 4) - 0xDC00;
        c = low < 0x400 ? 0x10000 + (c - CHAR_FIRST_SURROGATE) * 0x400 + low : NO_CHAR;
    }
    if (c <= CHAR_MAX_CODE && (!braced || eat(p, "}")))
        return c;
    refuse(p, "a malformed character code");
    return 0;
}

static void add_category(struct parser *p, struct words *set, const char *name) {
    if (effort_spend(p->effort, CATEGORY_WORK) && !charset_add_category(set, name))
        refuse(p, "a Unicode property other than a general category, such as L or Nd,");
}

static void read_category(struct parser *p, struct words *set) {
    char name[3] = "";
    bool braced = eat(p, "{");
    for (int n = 0; n < 1 + braced && more(p) && isalpha((uint8_t)*p->at); n++)
        name[n] = *p->at++;
    add_category(p, set, !braced || eat(p, "}") ? name : "");
}

/* `widely` adds what either dialect has beyond ASCII. */
static void add_class(struct parser *p, struct words *set, int letter, bool widely) {
    static const uint32_t word[] = {'0', '9', 'A', 'Z', '_', '_', 'a', 'z'};
    static const uint32_t space[] = {'\t',   '\r',   ' ',    ' ',    0x1C,   0x1F,
                                     0x85,   0x85,   0xA0,   0xA0,   0x1680, 0x1680,
                                     0x2000, 0x200A, 0x2028, 0x2029, 0x202F, 0x202F,
                                     0x205F, 0x205F, 0x3000, 0x3000, 0xFEFF, 0xFEFF};
    static const char *const wide_word[] = {"L", "M", "N", "Pc"};
    if (letter == 'p')
        read_category(p, set);
    else if (letter == 's')
        words_append(set, space, widely ? COUNT_OF(space) : 4);
    else
        words_append(set, word, letter == 'w' ? COUNT_OF(word) : 2);
    if (letter == 'd' && widely)
        add_category(p, set, "Nd");
    for (size_t i = 0; letter == 'w' && widely && i < COUNT_OF(wide_word); i++)
        add_category(p, set, wide_word[i]);
}

/* After a backslash. Returns a character, or else NO_CHAR after adding a class to the set. */
static uint32_t read_escape(struct parser *p, struct words *set) {
    static const char letters[] = "nrtfv", controls[] = "\n\r\t\f\v";
    uint32_t c = next_char(p);
    if (c >= 0x80 || !isalnum((int)c))
        return c;
    if (strchr(letters, (int)c))
        return (uint32_t)controls[strchr(letters, (int)c) - letters];
    if (c == '0' && !(more(p) && isdigit((uint8_t)*p->at)))
        return 0;
    if (strchr("xuU", (int)c))
        return read_code(p, c == 'x' ? 2 : c == 'u' ? 4 : 8);
    if (!strchr("dDwWsSpP", (int)c)) {
        char what[48];
        snprintf(what, sizeof what, "\\%c, which is not supported,", (int)c);
        refuse(p, what);
        return 0;
    }
    struct words class = {0};
    bool inverted = isupper((int)c);
    add_class(p, &class, tolower((int)c), p->negated != inverted);
    if (inverted)
        charset_invert(&class);
    words_append(set, class.at, class.len);
    effort_spend(p->effort, 16 * class.len);
    free(class.at);
    return NO_CHAR;
}

static uint32_t read_member(struct parser *p, struct words *set) {
    if (sees(p, "[:"))
        refuse(p, "a POSIX class, which is not supported,");
    if (eat(p, "\\b"))
        return '\b';
    return eat(p, "\\") ? read_escape(p, set) : next_char(p);
}

static void read_brackets(struct parser *p, struct words *set) {
    bool inverted = eat(p, "^");
    if (sees(p, "]"))
        refuse(p, "an empty class, or a ] that needs a backslash,");
    p->negated ^= inverted;
    while (effort_spend(p->effort, NODE_WORK) && !eat(p, "]")) {
        uint32_t low = read_member(p, set), high = low;
        if (low != NO_CHAR && !sees(p, "-]") && eat(p, "-"))
            high = read_member(p, set);
        if (low != NO_CHAR && (high == NO_CHAR || high < low))
            refuse(p, "a malformed range");
        else if (low != NO_CHAR)
            charset_add(set, low, high);
    }
    p->negated ^= inverted;
    if (inverted)
        charset_invert(set);
}

static uint32_t read_set(struct parser *p) {
    static const uint32_t line_ends[] = {'\n', '\n', '\r', '\r', 0x2028, 0x2029};
    struct words set = {0};
    if (eat(p, "[")) {
        read_brackets(p, &set);
    } else if (eat(p, ".")) {
        words_append(&set, line_ends, p->negated ? 2 : COUNT_OF(line_ends));
        charset_invert(&set);
    } else {
        uint32_t c = eat(p, "\\") ? read_escape(p, &set) : next_char(p);
        if (c != NO_CHAR)
            charset_add(&set, c, c);
    }
    charset_tidy(&set);
    return add(p, (struct regex_node){.kind = REGEX_SET, .set = set});
}

static uint32_t read_alternatives(struct parser *p);

static uint32_t read_group(struct parser *p) {
    bool ahead = eat(p, "?="), not_ahead = !ahead && eat(p, "?!");
    if (sees(p, "?<=") || sees(p, "?<!")) {
        refuse(p, "a lookbehind, which is not supported,");
    } else if (eat(p, "?<") || eat(p, "?P<")) {
        while (effort_spend(p->effort, 4) && next_char(p) != '>')
            continue;
    } else if (!eat(p, "?:") && sees(p, "?")) {
        refuse(p, "flags or a kind of group that is not supported");
    }
    if (++p->depth > MAX_DEPTH)
        refuse(p, "groups nested too deeply");
    p->negated ^= not_ahead;
    uint32_t inner = read_alternatives(p);
    p->negated ^= not_ahead;
    p->depth--;
    if (!eat(p, ")"))
        refuse(p, "a group that is not closed");
    if (!ahead && !not_ahead)
        return inner;
    return add(p,
               (struct regex_node){.kind = ahead ? REGEX_AHEAD : REGEX_NOT_AHEAD, .inner = inner});
}

/* A brace that begins no count is an ordinary character. */
static bool read_count(struct parser *p, struct regex_node *repeat) {
    *repeat = (struct regex_node){.kind = REGEX_REPEAT, .most = REGEX_ANY_NUMBER};
    if (eat(p, "*") || (repeat->least = eat(p, "+")))
        return true;
    repeat->most = 1;
    if (eat(p, "?"))
        return true;
    const char *brace = p->at;
    if (!eat(p, "{"))
        return false;
    uint32_t least = read_number(p, 10, 1, 9);
    bool comma = eat(p, ",");
    repeat->least = least;
    repeat->most = comma ? read_number(p, 10, 1, 9) : least;
    bool too_long = more(p) && isdigit((uint8_t)*p->at);
    if (!too_long && ((least == NO_CHAR && !comma) || !eat(p, "}"))) {
        p->at = brace;
        return false;
    }
    if (too_long || least > MAX_REPEATS || least > repeat->most)
        refuse(p, "a count that is malformed or too large");
    return true;
}

static uint32_t read_term(struct parser *p) {
    struct regex_node repeat;
    if (read_count(p, &repeat))
        refuse(p, "nothing to repeat");
    if (eat(p, "^") || eat(p, "\\A"))
        return add(p, (struct regex_node){.kind = REGEX_START});
    if (eat(p, "$") || eat(p, "\\Z") || eat(p, "\\z"))
        return add(p, (struct regex_node){.kind = REGEX_END});
    uint32_t atom = eat(p, "(") ? read_group(p) : read_set(p);
    if (!read_count(p, &repeat))
        return atom;
    eat(p, "?"); /* Laziness does not change what matches. */
    repeat.inner = atom;
    return add(p, repeat);
}

static uint32_t read_sequence(struct parser *p) {
    uint32_t first = 0, last = 0;
    while (more(p) && !sees(p, "|") && !sees(p, ")")) {
        uint32_t term = read_term(p);
        *(last ? &p->tree.nodes[last].next : &first) = term;
        last = term;
    }
    return first;
}

static uint32_t read_alternatives(struct parser *p) {
    uint32_t node = 0;
    do {
        uint32_t inner = read_sequence(p);
        node = add(p, (struct regex_node){.kind = REGEX_EITHER, .inner = inner, .other = node});
    } while (more(p) && eat(p, "|"));
    return node;
}

struct regex_tree regex_tree_parse(struct effort *e, struct dfa_text text, bool whole) {
    struct parser p = {
        .effort = e, .start = text.bytes, .at = text.bytes, .end = text.bytes + text.len};
    add(&p, (struct regex_node){0});
    uint32_t body = p.tree.root = read_alternatives(&p);
    if (more(&p))
        refuse(&p, "a ) that closes no group");
    if (whole) {
        uint32_t end = add(&p, (struct regex_node){.kind = REGEX_END});
        p.tree.nodes[body].next = end;
    } else {
        struct regex_node any = {.kind = REGEX_SET};
        charset_add(&any.set, 0, CHAR_MAX_CODE);
        struct regex_node lead = {.kind = REGEX_REPEAT, .most = REGEX_ANY_NUMBER};
        lead.inner = add(&p, any);
        lead.next = body;
        p.tree.root = add(&p, lead);
    }
    return p.tree;
}

void regex_tree_free(struct regex_tree *p) {
    for (size_t i = 0; i < p->n_nodes; i++)
        free(p->nodes[i].set.at);
    free(p->nodes);
}
