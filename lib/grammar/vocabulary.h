/* vocabulary.h: the bytes of a model's tokens, as the router sends them, and as a worker lays them
 * out for masks. Packed, each token is its id in four bytes, lowest first, its length in one, and
 * its bytes, in the order of the bytes. Read-only once unpacked. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/error.h"
#include "lib/grammar/alphabet.h"

enum {
    VOCABULARY_MAX_TOKEN_BYTES = 255,
    VOCABULARY_MAX_RUN = 24, /* characters in a token that is filed under an alphabet */
};
#define VOCABULARY_NO_TOKEN UINT32_MAX

struct token_text {
    const uint8_t *bytes;
    uint32_t len, id;
};

/* Sorts the tokens. Those with no bytes, or too many, are left out: no text will hold them. */
void vocabulary_pack(struct token_text *tokens, size_t n, struct buf *out);

/* Node 0 is a trie's root. Tokens with the same bytes are siblings. */
struct trie_node {
    uint32_t token, first_child;
    uint32_t n_children : 24, byte : 8;
};

struct vocabulary {
    uint32_t n_tokens, longest;
    size_t n_words; /* in a mask, rounded up to a multiple of MASK_BLOCK */
    uint8_t *packed;
    uint32_t *offsets; /* of each token's bytes in `packed`, or 0 */
    /* A token is in the trie of the first alphabet that spells it, or else in the last trie. */
    struct trie_node *tries[ALPHABET_COUNT + 1];
    uint32_t *runs; /* see vocabulary_run */
    uint32_t *fits; /* see vocabulary_fits */
};

enum { MASK_BLOCK = 16 };

/* Trusts nothing in the bytes, and copies them. After a failure *v is {0}. */
enum status vocabulary_unpack(const void *packed, size_t len, uint32_t n_tokens,
                              struct vocabulary *v, struct error *err);
void vocabulary_free(struct vocabulary *v);

/* Any id may be asked for: one that was not packed has no bytes. */
struct token_text vocabulary_token(const struct vocabulary *v, uint32_t id);
/* The mask of the tokens that are 1 to `length` characters of the alphabet, and are filed under it
 * or one that it contains. */
uint32_t *vocabulary_run(const struct vocabulary *v, int alphabet, uint32_t length);

/* The mask of the tokens that add at most `room` characters to a JSON string; room <= longest. */
uint32_t *vocabulary_fits(const struct vocabulary *v, uint32_t room);

static inline void mask_allow(uint32_t *mask, uint32_t token) {
    mask[token / 32] |= UINT32_C(1) << token % 32;
}

/* Allows in `to` what `from` does. */
void mask_merge(uint32_t *restrict to, const uint32_t *restrict from, size_t n_words);
/* Bars in `to` what `from` does. */
void mask_narrow(uint32_t *restrict to, const uint32_t *restrict from, size_t n_words);
