/* A body's quick reader must agree with jansson alone. */
#include <string.h>

#include "router/api/json_body.h"
#include "tests/fuzz/fuzz.h"

FUZZ_AS_JSON

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    size_t mark = size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_t *ours, *plain = json_loadb(text + mark, size - mark, JSON_ALLOW_NUL, NULL);
    struct error err = {0};
    if (json_body_parse("it", text, size, (struct json_limits){16, 200}, &ours, &err) == ST_OK) {
        REQUIRE(json_equal(ours, plain));
    } else {
        fuzz_require_refusal(&err);
        REQUIRE(err.code == ST_TOO_LARGE || !json_is_object(plain));
    }
    json_decref(ours);
    json_decref(plain);
    return 0;
}
