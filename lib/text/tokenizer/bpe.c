#include "lib/text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* A word is a linked list, and a heap holds its possible merges as rank << 32 | position. */
struct symbol {
    int32_t id; /* -1 once merged into the one before */
    int32_t previous, next;
};

void token_list_push(struct token_list *list, int32_t id) {
    list->ids = xgrow(list->ids, &list->capacity, list->len + 1, sizeof *list->ids);
    list->ids[list->len++] = id;
}

void bpe_configure(struct bpe *bpe, const struct fields *model, bool byte_level) {
    if (fields_number(model, "dropout", 0, 1, 0) > 0)
        fields_fail(model, "dropout", "is not supported");
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (*fields_string(model, affixes[i], ""))
            fields_fail(model, affixes[i], "is not supported");
    bool byte_fallback = fields_bool(model, "byte_fallback", false);
    const char *unknown = fields_string(model, "unk_token", "");
    bpe->byte_level = byte_level;
    bpe->ignore_merges = fields_bool(model, "ignore_merges", false);
    bpe->fuse_unknown = fields_bool(model, "fuse_unk", false);
    bpe->unknown = vocab_find(&bpe->vocab, span_of(unknown));
    for (int byte = 0; byte < 256; byte++) {
        char spelling[8] = {0};
        if (byte_level)
            utf8_encode(byte_level_char((uint8_t)byte), spelling);
        else if (byte_fallback)
            snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        bpe->byte_ids[byte] = vocab_find(&bpe->vocab, span_of(spelling));
    }
}

static void heap_push(struct bpe_scratch *s, uint64_t key) {
    size_t at = s->n_heap++;
    for (; at > 0 && s->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        s->heap[at] = s->heap[(at - 1) / 2];
    s->heap[at] = key;
}

static uint64_t heap_pop(struct bpe_scratch *s) {
    uint64_t top = s->heap[0], key = s->heap[--s->n_heap];
    size_t at = 0;
    for (size_t child = 1; child < s->n_heap; at = child, child = 2 * at + 1) {
        child += child + 1 < s->n_heap && s->heap[child + 1] < s->heap[child];
        if (s->heap[child] >= key)
            break;
        s->heap[at] = s->heap[child];
    }
    s->heap[at] = key;
    return top;
}

/* The merge of the symbol at `at` with the next; NULL if there is none. */
static const struct merge *merge_at(const struct bpe *bpe, const struct bpe_scratch *s,
                                    int32_t at) {
    if (at < 0 || s->symbols[at].id < 0 || (size_t)s->symbols[at].next == s->n_symbols)
        return NULL;
    const struct symbol *left = &s->symbols[at];
    const struct merge *m = vocab_merge(&bpe->vocab, left->id, s->symbols[left->next].id);
    return m->rank ? m : NULL;
}

static void offer(const struct bpe *bpe, struct bpe_scratch *s, int32_t at) {
    const struct merge *m = merge_at(bpe, s, at);
    if (m)
        heap_push(s, (uint64_t)m->rank << 32 | (uint32_t)at);
}

static void merge_all(const struct bpe *bpe, struct bpe_scratch *s) {
    s->n_heap = 0;
    for (int32_t at = 0; (size_t)at < s->n_symbols; at++)
        offer(bpe, s, at);
    while (s->n_heap) {
        uint64_t key = heap_pop(s);
        int32_t at = (int32_t)(uint32_t)key;
        const struct merge *m = merge_at(bpe, s, at);
        if (!m || m->rank != key >> 32)
            continue; /* an earlier merge took one of the two */
        struct symbol *left = &s->symbols[at], *right = &s->symbols[left->next];
        left->id = m->merged;
        left->next = right->next;
        right->id = -1;
        if ((size_t)left->next < s->n_symbols)
            s->symbols[left->next].previous = at;
        offer(bpe, s, left->previous);
        offer(bpe, s, at);
    }
}

static void add_symbol(struct bpe_scratch *s, int32_t id) {
    int32_t at = (int32_t)s->n_symbols++;
    s->symbols[at] = (struct symbol){id, at - 1, at + 1};
}

/* Adds a token for each byte, if every one has a token. */
static bool add_bytes(const struct bpe *bpe, struct bpe_scratch *s, struct span unit) {
    for (size_t i = 0; i < unit.len; i++)
        if (bpe->byte_ids[(uint8_t)unit.text[i]] < 0)
            return false;
    for (size_t i = 0; i < unit.len; i++)
        add_symbol(s, bpe->byte_ids[(uint8_t)unit.text[i]]);
    return true;
}

/* Stops once there are more than `most` symbols. */
static void add_symbols(const struct bpe *bpe, struct bpe_scratch *s, struct span word,
                        size_t most) {
    bool after_unknown = false;
    for (size_t at = 0; at < word.len && s->n_symbols <= most;) {
        size_t start = at;
        int32_t id;
        if (bpe->byte_level) {
            id = bpe->byte_ids[(uint8_t)word.text[at++]];
        } else {
            span_next(word, &at);
            id = vocab_find(&bpe->vocab, span_cut(word, start, at));
        }
        if (id >= 0)
            add_symbol(s, id);
        bool unknown = id < 0 && !add_bytes(bpe, s, span_cut(word, start, at));
        if (unknown && bpe->unknown >= 0 && !(after_unknown && bpe->fuse_unknown))
            add_symbol(s, bpe->unknown);
        after_unknown = unknown;
    }
}

static int32_t find_whole(const struct bpe *bpe, struct bpe_scratch *s, struct span word) {
    if (!bpe->byte_level)
        return vocab_find(&bpe->vocab, word);
    if (word.len > bpe->vocab.longest)
        return -1;
    char *text = buf_reserve(&s->spelling, 2 * word.len + 2);
    size_t len = 0;
    for (size_t i = 0; i < word.len; i++)
        len += (size_t)utf8_encode(byte_level_char((uint8_t)word.text[i]), text + len);
    return vocab_find(&bpe->vocab, (struct span){.text = text, .len = len});
}

/* A client picks this size, so running out fails only the request. */
static bool reserve(struct bpe_scratch *s, size_t symbols) {
    s->n_symbols = 0;
    if (symbols <= s->capacity)
        return true;
    free(s->symbols);
    free(s->heap);
    s->symbols = malloc(symbols * sizeof *s->symbols);
    s->heap = malloc(2 * symbols * sizeof *s->heap); /* a merge pops one and pushes two */
    s->capacity = s->symbols && s->heap ? symbols : 0;
    return s->capacity != 0;
}

enum status bpe_encode(const struct bpe *bpe, struct span word, size_t room, struct bpe_scratch *s,
                       struct token_list *out) {
    int32_t whole = bpe->ignore_merges ? find_whole(bpe, s, word) : -1;
    if (whole >= 0) {
        token_list_push(out, whole);
        return ST_OK;
    }
    /* No token is made of more symbols than its spelling has characters. */
    enum { CHAR_BYTES = 4, MAX_SYMBOLS = INT32_MAX - CHAR_BYTES };
    size_t most = MIN(MIN(room, (size_t)MAX_SYMBOLS) * bpe->vocab.longest, (size_t)MAX_SYMBOLS);
    if (!reserve(s, MIN(word.len, most) + CHAR_BYTES))
        return ST_NO_MEMORY;
    add_symbols(bpe, s, word, most);
    if (s->n_symbols > most)
        return ST_TOO_LARGE;
    merge_all(bpe, s);
    for (int32_t at = 0; (size_t)at < s->n_symbols; at = s->symbols[at].next)
        token_list_push(out, s->symbols[at].id);
    return ST_OK;
}

void bpe_scratch_free(struct bpe_scratch *s) {
    free(s->symbols);
    free(s->heap);
    buf_free(&s->spelling);
}
