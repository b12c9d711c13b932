#include "lib/text/tokenizer/vocab.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

/* The bytes that are not printable take the characters from 256 up, in order. */
uint32_t byte_level_char(uint8_t byte) {
    if (byte <= 0x20)
        return 0x100U + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121U + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

int byte_level_byte(uint32_t c) {
    uint32_t byte = c < 0x100 ? c : c < 0x121 ? c - 0x100 : c < 0x143 ? c - 0x121 + 0x7F : 0xAD;
    return byte_level_char((uint8_t)byte) == c ? (int)byte : -1;
}

/* The mask of a table that `count` entries leave at least half empty. */
static size_t table_mask(size_t count) {
    size_t size = 2;
    while (size < 2 * count)
        size *= 2;
    return size - 1;
}

struct span vocab_spelling(const struct vocab *v, int32_t id) {
    struct extent e = v->spellings[id];
    return (struct span){.text = v->pool.data + e.offset, .len = e.len};
}

static int32_t *slot_of(const struct vocab *v, struct span spelling) {
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < spelling.len; i++)
        hash = (hash ^ (uint8_t)spelling.text[i]) * 0x100000001B3;
    for (size_t at = hash ^ hash >> 32;; at++) {
        int32_t *slot = &v->slots[at & v->slot_mask];
        if (*slot == 0 || span_equal(vocab_spelling(v, *slot - 1), spelling))
            return slot;
    }
}

int32_t vocab_find(const struct vocab *v, struct span spelling) {
    return *slot_of(v, spelling) - 1;
}

static struct merge *merge_slot(const struct vocab *v, int32_t left, int32_t right) {
    for (size_t at = rng_at((uint64_t)left, (uint64_t)right);; at++) {
        struct merge *m = &v->merges[at & v->merge_mask];
        if (m->rank == 0 || (m->left == left && m->right == right))
            return m;
    }
}

const struct merge *vocab_merge(const struct vocab *v, int32_t left, int32_t right) {
    return merge_slot(v, left, right);
}

static bool read_token(struct vocab *v, struct scan *s) {
    size_t offset = v->pool.len;
    int32_t id;
    if (!scan_string(s, &v->pool) || !scan_take(s, ':') || !scan_index(s, MAX_TOKEN_ID, &id))
        return false;
    v->spellings = xgrow(v->spellings, &v->capacity, (size_t)id + 1, sizeof *v->spellings);
    while (v->n_ids <= (size_t)id)
        v->spellings[v->n_ids++] = (struct extent){0};
    v->spellings[id] = (struct extent){(uint32_t)offset, (uint32_t)(v->pool.len - offset)};
    size_t chars = 0;
    for (size_t i = offset; i < v->pool.len; i++)
        chars += ((uint8_t)v->pool.data[i] & 0xC0) != 0x80;
    v->longest = MAX(v->longest, chars);
    return true;
}

static enum status load_tokens(struct vocab *v, struct scan s, struct error *err) {
    bool ok = scan_take(&s, '{') && read_token(v, &s);
    while (ok && scan_take(&s, ','))
        ok = read_token(v, &s);
    if (!ok || !scan_take(&s, '}'))
        return error_set(err, ST_INVALID, "model.vocab must map tokens to ids from 0 to %d",
                         MAX_TOKEN_ID);
    v->slot_mask = table_mask(v->n_ids);
    v->slots = xcalloc(v->slot_mask + 1, sizeof *v->slots);
    for (int32_t id = 0; (size_t)id < v->n_ids; id++)
        if (v->spellings[id].len)
            *slot_of(v, vocab_spelling(v, id)) = id + 1;
    return ST_OK;
}

/* Reads ["a", "b"] or the older "a b" as "ab", with the length of "a" in *cut. */
static bool read_pair(struct scan *s, struct buf *pair, size_t *cut) {
    pair->len = 0;
    if (scan_take(s, '[')) {
        bool ok = scan_string(s, pair);
        *cut = pair->len;
        return ok && scan_take(s, ',') && scan_string(s, pair) && scan_take(s, ']');
    }
    char *space = scan_string(s, pair) ? memchr(pair->data, ' ', pair->len) : NULL;
    if (!space)
        return false;
    *cut = (size_t)(space - pair->data);
    memmove(space, space + 1, pair->len-- - *cut);
    return true;
}

static bool read_merge(const struct vocab *v, struct scan *s, struct buf *pair, struct merge *m) {
    size_t cut;
    if (!read_pair(s, pair, &cut))
        return false;
    struct span both = {.text = pair->data, .len = pair->len};
    m->left = vocab_find(v, span_cut(both, 0, cut));
    m->right = vocab_find(v, span_cut(both, cut, both.len));
    m->merged = vocab_find(v, both);
    return m->left >= 0 && m->right >= 0 && m->merged >= 0;
}

static enum status load_merges(struct vocab *v, struct scan s, struct error *err) {
    struct merge *list = NULL;
    size_t count = 0, capacity = 0;
    struct buf pair = {0};
    bool ok = scan_take(&s, '[');
    while (ok && !scan_take(&s, ']')) {
        list = xgrow(list, &capacity, count + 1, sizeof *list);
        ok = (count == 0 || scan_take(&s, ',')) && read_merge(v, &s, &pair, &list[count]);
        count += ok;
    }
    v->merge_mask = table_mask(count);
    v->merges = xcalloc(v->merge_mask + 1, sizeof *v->merges);
    for (size_t i = 0; i < count; i++) {
        list[i].rank = (uint32_t)i + 1;
        *merge_slot(v, list[i].left, list[i].right) = list[i];
    }
    free(list);
    buf_free(&pair);
    if (!ok)
        return error_set(err, ST_INVALID,
                         "model.merges[%zu] must be two tokens that join into a third", count);
    return ST_OK;
}

enum status vocab_load(struct vocab *v, struct scan tokens, struct scan merges, struct error *err) {
    TRY(load_tokens(v, tokens, err));
    return load_merges(v, merges, err);
}

void vocab_free(struct vocab *v) {
    buf_free(&v->pool);
    free(v->spellings);
    free(v->slots);
    free(v->merges);
}
