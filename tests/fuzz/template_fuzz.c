/* A template, a NUL and its variables as JSON. */
#include <stdlib.h>

#include "lib/text/template.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_BYTES = 1 << 14 };

static void render(const struct chat_template *tpl, const json_t *variables) {
    struct template_input in = {.user = variables, .max_bytes = MAX_BYTES};
    struct marked out = {0};
    struct error err = {0};
    if (template_render(tpl, &in, &out, &err) == ST_OK) {
        REQUIRE(out.text.len <= MAX_BYTES && out.marks.len == out.text.len);
        REQUIRE(fuzz_is_utf8(out.text.data, out.text.len));
    } else if (*err.text) { /* raise_exception's message is the template's own */
        fuzz_require_refusal(&err);
    }
    marked_free(&out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct piece source = fuzz_take(&data, &size, '\0');
    json_t *variables = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    struct error err = {0};
    struct chat_template *tpl = template_compile(source.data, source.len, &err);
    if (tpl)
        render(tpl, json_is_object(variables) ? variables : NULL);
    else
        fuzz_require_refusal(&err);
    template_free(tpl);
    json_decref(variables);
    free(source.data);
    return 0;
}
