/* What a worker unpacks from a router's messages: the input as a grammar, and as a vocabulary. */
#include "lib/grammar/matcher.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/walk.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct buf text = {0};
    struct error err = {0};
    if (!walk_grammar(data, size, &text, &err) && err.code != ST_OK)
        fuzz_require_refusal(&err);
    buf_free(&text);

    struct matcher_pool *pool = matcher_pool_new(data, size, WALK_TOKENS, &err);
    if (!pool)
        fuzz_require_refusal(&err);
    matcher_pool_free(pool);
    return 0;
}
