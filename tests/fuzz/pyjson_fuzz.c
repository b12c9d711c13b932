/* The decision API's JSON reader, by both of its rules. What it writes must read back the same. */
#include <string.h>

#include "lib/text/pyjson.h"
#include "tests/fuzz/fuzz.h"

/* Appends nothing if the text is refused, or holds a number that JSON cannot. */
static void rewrite(const char *text, size_t len, bool strict, struct buf *out) {
    struct pyjson_rules rules = {{32, "depth"}, {1000, "values"}, strict};
    struct error err = {0};
    struct pyjson *document = pyjson_parse(text, len, &rules, &err);
    if (!document) {
        fuzz_require_refusal(&err);
        return;
    }
    const struct value *root = pyjson_root(document);
    struct buf repr = {0};
    pyjson_write(&repr, root, PYJSON_REPR);
    REQUIRE(fuzz_is_utf8(repr.data, repr.len));
    if (pyjson_find_infinity(root) == 0)
        pyjson_write(out, root, PYJSON_CANONICAL);
    buf_free(&repr);
    pyjson_free(document);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (int strict = 0; strict < 2; strict++) {
        struct buf once = {0}, twice = {0};
        rewrite((const char *)data, size, strict, &once);
        if (once.len) {
            rewrite(once.data, once.len, strict, &twice);
            REQUIRE(twice.len == once.len && memcmp(once.data, twice.data, once.len) == 0);
        }
        buf_free(&once);
        buf_free(&twice);
    }
    return 0;
}
