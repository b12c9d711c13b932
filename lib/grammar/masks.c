#include "lib/grammar/masks.h"

#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* The characters in question do not all lead to one place. */
enum { PLACE_MIXED = PLACE_UNKNOWN - 1 };

struct kept_mask {
    bool sparse;
    uint32_t n_words;
    uint32_t words[]; /* the mask; if sparse, the index and the value of each word that is not 0 */
};

static uint32_t after_range(struct automaton *a, uint32_t place, uint8_t low, uint8_t high) {
    uint32_t next = automaton_step(a, place, low);
    a->work_left -= (high - low) / 4;
    for (int byte = low + 1; byte <= high; byte++)
        if (automaton_step(a, place, (uint8_t)byte) != next)
            return PLACE_MIXED;
    return next;
}

static uint32_t after_form(struct automaton *a, uint32_t place, const struct char_form *form) {
    for (int i = 0; i < form->len && place != PLACE_DEAD && place != PLACE_MIXED; i++)
        place = after_range(a, place, form->bytes[i].low, form->bytes[i].high);
    return place;
}

static uint32_t after_char(struct automaton *a, uint32_t place, int alphabet) {
    uint32_t next = a->places[place].after_char[alphabet];
    if (next != PLACE_UNKNOWN)
        return next;
    const struct char_form *form = ALPHABETS[alphabet].forms;
    next = after_form(a, place, form);
    while (next != PLACE_MIXED && (++form)->len)
        if (after_form(a, place, form) != next)
            next = PLACE_MIXED;
    if (a->work_left >= 0)
        a->places[place].after_char[alphabet] = (uint16_t)next;
    return next;
}

/* False unless the place takes every run of the alphabet up to some length, and no longer one. */
static bool allow_runs(struct automaton *a, const struct vocabulary *v, uint32_t place,
                       int alphabet, uint32_t *mask) {
    uint32_t length = 0;
    for (; length < VOCABULARY_MAX_RUN; length++) {
        bool at_space = length == 0 && ALPHABETS[alphabet].spaced;
        place = at_space ? automaton_step(a, place, ' ') : after_char(a, place, alphabet);
        if (place == PLACE_MIXED)
            return false;
        if (place == PLACE_DEAD)
            break;
    }
    if (length)
        mask_merge(mask, vocabulary_run(v, alphabet, length), v->n_words);
    return true;
}

static void allow_children(struct automaton *a, const struct trie_node *trie,
                           const struct trie_node *parent, uint32_t place, uint32_t *mask) {
    const struct trie_node *node = trie + parent->first_child, *end = node + parent->n_children;
    a->work_left -= parent->n_children;
    for (; node < end; node++) {
        uint32_t next = automaton_step(a, place, node->byte);
        if (next == PLACE_DEAD)
            continue;
        if (node->token != VOCABULARY_NO_TOKEN)
            mask_allow(mask, node->token);
        if (node->n_children)
            allow_children(a, trie, node, next, mask);
    }
}

static void compute(struct automaton *a, const struct vocabulary *v, uint32_t place,
                    uint32_t *mask) {
    memset(mask, 0, v->n_words * sizeof *mask);
    unsigned done = 0;
    for (int i = ALPHABET_COUNT; i >= 0; i--) {
        if (done >> i & 1)
            continue;
        if (i < ALPHABET_COUNT && allow_runs(a, v, place, i, mask))
            done |= ALPHABETS[i].contains;
        else
            allow_children(a, v->tries[i], v->tries[i], place, mask);
    }
    if (a->places[place].reads_tokens)
        automaton_allow_tokens(a, place, v->n_tokens, mask);
}

static bool is_clear(const uint32_t *block) {
    uint32_t any = 0;
    for (int i = 0; i < MASK_BLOCK; i++)
        any |= block[i];
    return !any;
}

/* False if the mask has too many words set for that to pay. */
static bool list_words(const uint32_t *mask, size_t n_words, uint32_t *pairs, size_t room,
                       size_t *n) {
    *n = 0;
    for (uint32_t at = 0; at < n_words; at += MASK_BLOCK) {
        if (is_clear(mask + at))
            continue;
        if (*n + (size_t)2 * MASK_BLOCK > room)
            return false;
        for (uint32_t i = at; i < at + MASK_BLOCK; i++) {
            pairs[*n] = i;
            pairs[*n + 1] = mask[i];
            *n += mask[i] ? 2 : 0;
        }
    }
    return true;
}

static struct kept_mask *keep(struct automaton *a, const uint32_t *mask, size_t n_words) {
    uint32_t pairs[2048];
    size_t n;
    bool sparse = list_words(mask, n_words, pairs, COUNT_OF(pairs), &n);
    n = sparse ? n : n_words;
    size_t bytes = sizeof(struct kept_mask) + n * sizeof *mask;
    struct kept_mask *kept = xmalloc(bytes);
    kept->sparse = sparse;
    kept->n_words = (uint32_t)n;
    memcpy(kept->words, sparse ? pairs : mask, n * sizeof *mask);
    a->mask_bytes += bytes;
    return kept;
}

static const struct kept_mask *find(struct automaton *a, const struct vocabulary *v, uint32_t place,
                                    uint32_t *scratch) {
    uint32_t like = a->places[place].likeness, room = a->places[place].room;
    if (like == PLACE_UNKNOWN)
        like = automaton_likeness(a, automaton_unbound(a, place, &room), v->longest);
    if (!a->places[like].mask) {
        compute(a, v, like, scratch);
        if (a->work_left >= 0)
            a->places[like].mask = keep(a, scratch, v->n_words);
    }
    if (a->work_left < 0)
        return NULL;
    a->places[place].likeness = (uint16_t)like;
    a->places[place].room = room;
    return a->places[like].mask;
}

static void spread(const struct kept_mask *kept, uint32_t *mask, size_t n_words) {
    if (!kept->sparse) {
        memcpy(mask, kept->words, n_words * sizeof *mask);
        return;
    }
    memset(mask, 0, n_words * sizeof *mask);
    for (uint32_t i = 0; i < kept->n_words; i += 2)
        mask[kept->words[i]] = kept->words[i + 1];
}

/* A string that nears its greatest length has a new place at each character. All of them share the
 * mask of the string with no bound, less the tokens that are too long. */
bool masks_write(struct automaton *a, const struct vocabulary *v, uint32_t place, uint32_t *scratch,
                 uint32_t *mask) {
    const struct kept_mask *kept = find(a, v, place, scratch);
    if (!kept || kept->n_words == 0)
        return false;
    size_t n_words = CEIL_DIV((size_t)v->n_tokens, 32);
    if (a->places[place].room >= v->longest) {
        spread(kept, mask, n_words);
        return true;
    }
    spread(kept, scratch, v->n_words);
    mask_narrow(scratch, vocabulary_fits(v, a->places[place].room), v->n_words);
    memcpy(mask, scratch, n_words * sizeof *mask);
    for (size_t at = 0; at < v->n_words; at += MASK_BLOCK)
        if (!is_clear(scratch + at))
            return true;
    return false;
}
