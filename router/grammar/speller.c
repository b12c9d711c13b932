#include "router/grammar/speller.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/grammar/charset.h"

enum { MOVE_WORK = 16, BLOCK_WORK = 400 };

void speller_free(struct speller *s) {
    interner_free(&s->sets);
    free(s->rules.at);
}

static uint32_t tail(struct speller *s, int bytes) {
    if (bytes == 0)
        return s->builder->end;
    if (!s->tails[bytes]) {
        s->tails[bytes] = builder_state(s->builder);
        builder_range(s->builder, s->tails[bytes], 0x80, 0xBF, tail(s, bytes - 1));
    }
    return s->tails[bytes];
}

/* The bytes from `first`, which stand for blocks of characters from `base`. */
struct fan {
    uint8_t first;
    uint32_t count, base;
    int tail;       /* bytes that follow */
    uint32_t least; /* a character below this has a shorter spelling */
};

static void spell_fan(struct speller *s, uint32_t from, const struct words *set, struct fan fan) {
    uint32_t size = UINT32_C(1) << 6 * fan.tail, run = 0;
    if (!effort_spend(s->builder->effort, BLOCK_WORK))
        return;
    for (uint32_t i = 0; i <= fan.count; i++) {
        uint32_t low = fan.base + i * size, high = low + size - 1;
        enum coverage covered = i == fan.count || high < fan.least
                                    ? COVERS_NONE
                                    : charset_covers(set, MAX(low, fan.least), high);
        if (covered == COVERS_ALL && low >= fan.least) {
            run++;
            continue;
        }
        uint8_t byte = (uint8_t)(fan.first + i);
        if (run)
            builder_range(s->builder, from, byte - run, byte - 1, tail(s, fan.tail));
        run = 0;
        if (covered != COVERS_NONE) {
            uint32_t next = builder_state(s->builder);
            builder_range(s->builder, from, byte, byte, next);
            spell_fan(s, next, set, (struct fan){0x80, 64, low, fan.tail - 1, fan.least});
        }
    }
}

static void hex_digits(struct builder *b, uint32_t from, int low, int high, uint32_t to) {
    if (low <= 9)
        builder_range(b, from, '0' + low, '0' + MIN(high, 9), to);
    for (int letter = 'A' - 10; high >= 10 && letter <= 'a' - 10; letter += 'a' - 'A')
        builder_range(b, from, letter + MAX(low, 10), letter + high, to);
}

static uint32_t hex_digits_before(struct builder *b, int low, int high, uint32_t to) {
    uint32_t from = builder_state(b);
    hex_digits(b, from, low, high, to);
    return from;
}

/* After "\u": any four digits, with surrogates only in pairs. */
static void spell_any_code(struct builder *b, uint32_t from) {
    uint32_t last_two = hex_digits_before(b, 0, 15, hex_digits_before(b, 0, 15, b->end));
    uint32_t last_three = hex_digits_before(b, 0, 15, last_two);
    hex_digits(b, from, 0, 12, last_three);
    hex_digits(b, from, 14, 15, last_three);
    uint32_t after_d = hex_digits_before(b, 0, 7, last_two), pair = builder_state(b);
    hex_digits(b, from, 13, 13, after_d);
    hex_digits(b, after_d, 8, 11, hex_digits_before(b, 0, 15, hex_digits_before(b, 0, 15, pair)));
    hex_digits(b, builder_text(b, pair, "\\u"), 13, 13, hex_digits_before(b, 12, 15, last_two));
}

/* Other characters have a \u form only where any character may stand. */
static void spell_escapes(struct builder *b, uint32_t from, const struct words *set, bool any) {
    static const char plain[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
    uint32_t slash = builder_text(b, from, "\\"), code = builder_text(b, slash, "u");
    for (size_t i = 0; plain[i]; i++)
        if (any || charset_covers(set, plain[i], plain[i]) == COVERS_ALL)
            builder_range(b, slash, letters[i], letters[i], b->end);
    if (any) {
        spell_any_code(b, code);
        return;
    }
    code = builder_text(b, code, "00");
    uint32_t rows[] = {builder_text(b, code, "0"), builder_text(b, code, "1")};
    for (size_t i = 0; i < set->len; i += 2)
        for (uint32_t row = 0; row < 2; row++)
            if (set->at[i] < 16 * row + 16 && set->at[i + 1] >= 16 * row)
                hex_digits(b, rows[row], (int)(MAX(set->at[i], 16 * row) % 16),
                           (int)(MIN(set->at[i + 1], 16 * row + 15) % 16), b->end);
}

/* The set holds ASCII only where that is to be escaped. */
static uint32_t long_forms(struct speller *s, struct words *set, bool any_escape) {
    words_push(set, any_escape);
    uint32_t number = interner_add(&s->sets, set->at, set->len);
    set->len--;
    if (number < s->rules.len)
        return s->rules.at[number];
    uint32_t rule = builder_state(s->builder);
    words_push(&s->rules, rule);
    spell_fan(s, rule, set, (struct fan){0xC0, 32, 0, 1, 0x80});
    spell_fan(s, rule, set, (struct fan){0xE0, 16, 0, 2, 0x800});
    spell_fan(s, rule, set, (struct fan){0xF0, 5, 0, 3, 0x10000});
    if (set->at[0] < 0x80)
        spell_escapes(s->builder, rule, set, any_escape);
    return rule;
}

/* Moves that all have one target, in ascending order. */
static void spell_moves(struct speller *s, uint32_t from, const struct dfa_move *moves, size_t n,
                        uint32_t to, bool escaped) {
    /* Where each stretch of characters ends. Those at odd places are one byte in a JSON string. */
    static const uint32_t stretches[] = {0x1F, '!', '"', '[', '\\', 0x7F, CHAR_MAX_CODE};
    struct grammar_edge edge = {.kind = EDGE_BYTES, .counts = true, .target = to};
    struct words others = {0};
    for (size_t m = 0; m < n; m++) {
        for (size_t i = escaped ? 0 : 5; i < COUNT_OF(stretches); i++) {
            uint32_t start = i == (escaped ? 0 : 5) ? 0 : stretches[i - 1] + 1;
            uint32_t low = MAX(moves[m].low, start), high = MIN(moves[m].high, stretches[i]);
            edge.low = (uint8_t)low;
            edge.high = (uint8_t)high;
            if (low <= high && i % 2)
                builder_edge(s->builder, from, edge);
            else if (low <= high)
                charset_add(&others, low, high);
        }
    }
    bool all = n == 2 && moves[0].low == 0 && moves[0].high == CHAR_FIRST_SURROGATE - 1 &&
               moves[1].low == CHAR_LAST_SURROGATE + 1 && moves[1].high == CHAR_MAX_CODE;
    if (others.len)
        builder_edge(s->builder, from,
                     (struct grammar_edge){.kind = EDGE_CALL,
                                           .counts = true,
                                           .target = to,
                                           .value = long_forms(s, &others, escaped && all),
                                           .most = GRAMMAR_UNBOUNDED});
    free(others.at);
}

static int compare_moves(const void *left, const void *right) {
    const struct dfa_move *a = left, *b = right;
    return a->target != b->target ? words_compare(&a->target, &b->target)
                                  : words_compare(&a->low, &b->low);
}

uint32_t speller_rule(struct speller *s, const struct dfa *texts, bool escaped) {
    struct builder *b = s->builder;
    uint32_t rule = builder_state(b);
    for (uint32_t i = 1; i < texts->n_states; i++)
        builder_state(b);
    if (!effort_spend(b->effort, (uint64_t)MOVE_WORK * texts->n_moves))
        return rule;
    struct grammar_edge ending = {.kind = EDGE_RETURN, .value = escaped ? RETURN_FROM_STRING : 0};
    for (uint32_t i = 0; i < texts->n_states; i++)
        if (texts->states[i].distance > 0)
            ending.value = 0;
    struct dfa_move *all = xmemdup(texts->moves, texts->n_moves * sizeof *all);
    for (uint32_t i = 0; i < texts->n_states && effort_ok(b->effort); i++) {
        const struct dfa_state *state = &texts->states[i];
        struct dfa_move *moves = all + state->first_move;
        qsort(moves, state->n_moves, sizeof *moves, compare_moves);
        for (size_t first = 0, end = 0; first < state->n_moves; first = end) {
            while (end < state->n_moves && moves[end].target == moves[first].target)
                end++;
            spell_moves(s, rule + i, moves + first, end - first, rule + moves[first].target,
                        escaped);
        }
        builder_reserve(b, rule + i, state->distance);
        if (state->distance == 0)
            builder_edge(b, rule + i, ending);
    }
    free(all);
    return rule;
}
