/* A Content-Type on the first line, and then a multipart or URL-encoded form. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "router/api/form.h"
#include "tests/fuzz/fuzz.h"

static enum status take_field(void *context, const char *name, const char *value, size_t len,
                              struct error *err) {
    (void)err;
    size_t *left = context;
    REQUIRE(strlen(name) < 64 && len <= *left);
    *left -= len;
    free(xmemdup(value, len));
    return ST_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct piece line = fuzz_take(&data, &size, '\n');
    char *type = xmemdup(line.data, line.len);
    const char *body = (const char *)data;
    struct error err = {0};
    if (form_is_form(type, body, size) &&
        form_read(type, body, size, take_field, &(size_t){size}, &err) != ST_OK)
        fuzz_require_refusal(&err);
    free(type);
    free(line.data);
    return 0;
}
