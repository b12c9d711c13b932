#include "tests/fuzz/walk.h"

#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/rng.h"
#include "lib/grammar/matcher.h"
#include "lib/grammar/vocabulary.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_STEPS = 120, BYTE_TOKENS = 256 };

/* A new one each time, so that an input needs no earlier one to fail again. */
static struct matcher_pool *new_pool(void) {
    static struct buf packed;
    if (!packed.len) {
        uint8_t bytes[BYTE_TOKENS];
        struct token_text tokens[BYTE_TOKENS];
        for (uint32_t id = 0; id < BYTE_TOKENS; id++) {
            bytes[id] = (uint8_t)id;
            tokens[id] = (struct token_text){&bytes[id], 1, id};
        }
        vocabulary_pack(tokens, BYTE_TOKENS, &packed);
    }
    return matcher_pool_new(packed.data, packed.len, WALK_TOKENS, &(struct error){0});
}

/* Leans to the tokens that close something, or few walks would end. */
static uint32_t pick(const uint32_t *mask, uint64_t chance) {
    uint32_t allowed[WALK_TOKENS], count = 0;
    for (uint32_t token = 0; token < WALK_TOKENS; token++) {
        if (!(mask[token / 32] >> token % 32 & 1))
            continue;
        if (chance >> 62 == 0 && token && (token == WALK_STOP_TOKEN || strchr("\"]}", (int)token)))
            return token;
        allowed[count++] = token;
    }
    REQUIRE(count);
    return allowed[chance % count];
}

bool walk_grammar(const void *grammar, size_t len, struct buf *text, struct error *err) {
    struct matcher_pool *pool = new_pool();
    struct matcher *m = matcher_new(pool, grammar, len, err);
    uint32_t mask[CEIL_DIV(WALK_TOKENS, 32)], token = 0;
    for (uint64_t step = 0; m && step < MAX_STEPS && matcher_mask(m, mask, err) == ST_OK; step++) {
        token = pick(mask, rng_at(len, step));
        if (token == WALK_STOP_TOKEN || matcher_advance(m, token, err) != ST_OK)
            break;
        buf_putc(text, (char)token);
    }
    matcher_free(m);
    matcher_pool_free(pool);
    return token == WALK_STOP_TOKEN;
}
