#include "lib/grammar/vocabulary.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { HEAD_BYTES = 5, MAX_PACKED_BYTES = 32 << 20 };

static int compare_text(const void *left, const void *right) {
    const struct token_text *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, MIN(a->len, b->len));
    return order ? order : (int)a->len - (int)b->len;
}

void vocabulary_pack(struct token_text *tokens, size_t n, struct buf *out) {
    size_t kept = 0;
    for (size_t i = 0; i < n; i++)
        if (tokens[i].len > 0 && tokens[i].len <= VOCABULARY_MAX_TOKEN_BYTES)
            tokens[kept++] = tokens[i];
    qsort(tokens, kept, sizeof *tokens, compare_text);
    for (size_t i = 0; i < kept; i++) {
        buf_append(out, &tokens[i].id, sizeof tokens[i].id);
        buf_putc(out, (char)tokens[i].len);
        buf_append(out, tokens[i].bytes, tokens[i].len);
    }
}

struct token_text vocabulary_token(const struct vocabulary *v, uint32_t id) {
    uint32_t offset = id < v->n_tokens ? v->offsets[id] : 0;
    return (struct token_text){v->packed + offset, offset ? v->packed[offset - 1] : 0, id};
}

uint32_t *vocabulary_run(const struct vocabulary *v, int alphabet, uint32_t length) {
    return v->runs + ((size_t)alphabet * VOCABULARY_MAX_RUN + length - 1) * v->n_words;
}

void mask_merge(uint32_t *restrict to, const uint32_t *restrict from, size_t n_words) {
    for (size_t at = 0; at < n_words; at += MASK_BLOCK) /* A fixed length lets it use vectors. */
        for (size_t i = 0; i < MASK_BLOCK; i++)
            to[at + i] |= from[at + i];
}

void mask_narrow(uint32_t *restrict to, const uint32_t *restrict from, size_t n_words) {
    for (size_t at = 0; at < n_words; at += MASK_BLOCK)
        for (size_t i = 0; i < MASK_BLOCK; i++)
            to[at + i] &= from[at + i];
}

uint32_t *vocabulary_fits(const struct vocabulary *v, uint32_t room) {
    return v->fits + room * v->n_words;
}

/* Those that the token begins, before any closing quote. */
static uint32_t string_characters(struct token_text t) {
    uint32_t count = 0;
    for (const uint8_t *at = t.bytes, *end = at + t.len; at < end && *at != '"';) {
        size_t left = (size_t)(end - at);
        bool code = left > 1 && at[0] == '\\' && at[1] == 'u';
        bool pair = code && left > 3 && tolower(at[2]) == 'd' && at[3] >= '8';
        count += (*at & 0xC0) != 0x80;
        at += MIN(left, pair ? 12 : code ? 6 : *at == '\\' ? 2U : 1U);
    }
    return count;
}

static void measure_tokens(struct vocabulary *v) {
    v->fits = xcalloc((v->longest + 1) * v->n_words, sizeof *v->fits);
    for (uint32_t id = 0; id < v->n_tokens; id++)
        mask_allow(vocabulary_fits(v, string_characters(vocabulary_token(v, id))), id);
    for (uint32_t room = 1; room <= v->longest; room++)
        mask_merge(vocabulary_fits(v, room), vocabulary_fits(v, room - 1), v->n_words);
}

/* The tokens of one trie, in order, and its nodes so far. */
struct planting {
    struct token_text *tokens;
    struct trie_node *nodes;
    size_t n_tokens, tokens_capacity, n_nodes, nodes_capacity;
};

/* One past the tokens from `first` that share a node at this depth, where only the first may end.
 */
static size_t group_end(const struct planting *p, size_t first, size_t end, uint32_t depth) {
    size_t next = first + 1;
    while (next < end && p->tokens[next].bytes[depth] == p->tokens[first].bytes[depth] &&
           p->tokens[next].len > depth + 1)
        next++;
    return next;
}

/* Gives a node its children, side by side, for tokens that are all longer than `depth`. */
static void plant(struct planting *p, size_t node, size_t first, size_t end, uint32_t depth) {
    size_t child = p->n_nodes;
    for (size_t i = first; i < end; i = group_end(p, i, end, depth))
        p->n_nodes++;
    p->nodes = xgrow(p->nodes, &p->nodes_capacity, p->n_nodes, sizeof *p->nodes);
    p->nodes[node].first_child = (uint32_t)child;
    p->nodes[node].n_children = (uint32_t)(p->n_nodes - child);
    for (size_t i = first, next; i < end; i = next, child++) {
        const struct token_text *t = &p->tokens[i];
        bool ends = t->len == depth + 1;
        next = group_end(p, i, end, depth);
        p->nodes[child] = (struct trie_node){.token = ends ? t->id : VOCABULARY_NO_TOKEN,
                                             .byte = t->bytes[depth]};
        if (i + ends < next)
            plant(p, child, i + ends, next, depth + 1);
    }
}

static void file_token(struct vocabulary *v, struct planting *tries, struct token_text t) {
    int home = ALPHABET_COUNT;
    size_t length = 0;
    for (int a = 0; a < ALPHABET_COUNT; a++) {
        if (home == ALPHABET_COUNT) {
            length = alphabet_length(&ALPHABETS[a], t.bytes, t.len);
            home = length > 0 && length <= VOCABULARY_MAX_RUN ? a : home;
        }
        if (ALPHABETS[a].contains >> home & 1)
            mask_allow(vocabulary_run(v, a, (uint32_t)length), t.id);
    }
    struct planting *p = &tries[home];
    p->tokens = xgrow(p->tokens, &p->tokens_capacity, p->n_tokens + 1, sizeof *p->tokens);
    p->tokens[p->n_tokens++] = t;
    v->offsets[t.id] = (uint32_t)(t.bytes - v->packed);
    v->longest = MAX(v->longest, t.len);
}

static enum status read_tokens(struct vocabulary *v, size_t len, struct planting *tries,
                               struct error *err) {
    struct token_text last = {.bytes = v->packed};
    for (size_t at = 0; at < len; at += HEAD_BYTES + last.len) {
        if (len - at < HEAD_BYTES || len - at - HEAD_BYTES < v->packed[at + HEAD_BYTES - 1])
            return error_set(err, ST_INVALID, "the vocabulary is cut short");
        struct token_text t = {v->packed + at + HEAD_BYTES, v->packed[at + HEAD_BYTES - 1], 0};
        memcpy(&t.id, v->packed + at, sizeof t.id);
        if (t.id >= v->n_tokens)
            return error_set(err, ST_INVALID, "the vocabulary has token %u, and the model only %u",
                             t.id, v->n_tokens);
        if (t.len == 0 || v->offsets[t.id] || compare_text(&last, &t) > 0)
            return error_set(err, ST_INVALID,
                             "the vocabulary's token %u is empty, repeated or out of order", t.id);
        file_token(v, tries, t);
        last = t;
    }
    return ST_OK;
}

enum status vocabulary_unpack(const void *packed, size_t len, uint32_t n_tokens,
                              struct vocabulary *v, struct error *err) {
    *v = (struct vocabulary){0};
    if (len > MAX_PACKED_BYTES)
        return error_set(err, ST_INVALID, "the vocabulary has over %d bytes", MAX_PACKED_BYTES);
    v->n_tokens = n_tokens;
    v->n_words = ROUND_UP(CEIL_DIV((size_t)n_tokens, 32), MASK_BLOCK);
    v->packed = xmemdup(packed, len);
    v->offsets = xcalloc(n_tokens, sizeof *v->offsets);
    v->runs = xcalloc(v->n_words * ALPHABET_COUNT * VOCABULARY_MAX_RUN, sizeof *v->runs);

    struct planting tries[ALPHABET_COUNT + 1] = {0};
    enum status status = read_tokens(v, len, tries, err);
    for (size_t i = 0; i < COUNT_OF(tries); i++) {
        tries[i].n_nodes = 1;
        plant(&tries[i], 0, 0, tries[i].n_tokens, 0);
        v->tries[i] = tries[i].nodes;
        free(tries[i].tokens);
    }
    for (int a = 0; a < ALPHABET_COUNT; a++)
        for (uint32_t length = 2; length <= VOCABULARY_MAX_RUN; length++)
            mask_merge(vocabulary_run(v, a, length), vocabulary_run(v, a, length - 1), v->n_words);
    measure_tokens(v);
    if (status != ST_OK)
        vocabulary_free(v);
    return status;
}

void vocabulary_free(struct vocabulary *v) {
    for (size_t i = 0; i < COUNT_OF(v->tries); i++)
        free(v->tries[i]);
    free(v->packed);
    free(v->offsets);
    free(v->runs);
    free(v->fits);
    *v = (struct vocabulary){0};
}
