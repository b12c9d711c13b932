#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/base/utf8.h"

void fuzz_fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    abort();
}

bool fuzz_is_utf8(const char *text, size_t len) {
    return !len || utf8_valid_prefix(text, len) == len;
}

void fuzz_require_refusal(const struct error *err) {
    if (err->code != ST_INVALID && err->code != ST_TOO_LARGE && err->code != ST_NOT_FOUND)
        fuzz_fail("status", (int)err->code, err->text);
    REQUIRE(*err->text && fuzz_is_utf8(err->text, strlen(err->text)));
}

struct piece fuzz_take(const uint8_t **data, size_t *size, char separator) {
    const uint8_t *end = memchr(*data, separator, *size);
    size_t len = end ? (size_t)(end - *data) : *size;
    struct piece piece = {memcpy(xmalloc(len), *data, len), len};
    *data += len + (end != NULL);
    *size -= len + (end != NULL);
    return piece;
}
