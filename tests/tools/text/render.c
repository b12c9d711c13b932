/* Renders chat templates for tests/reference: a line of JSON in, one out.
 * {"template", "variables"} gives {"text"} or {"error"}. */
#include <stdio.h>

#include "lib/text/template.h"

static json_t *render(const json_t *request) {
    const json_t *source = json_object_get(request, "template");
    struct template_input in = {.user = json_object_get(request, "variables"),
                                .max_bytes = 1 << 24};
    struct error err;
    struct marked out = {0};
    struct chat_template *tpl =
        template_compile(json_string_value(source), json_string_length(source), &err);
    json_t *reply = tpl && template_render(tpl, &in, &out, &err) == ST_OK
                        ? json_pack("{s:s%}", "text", out.text.data, out.text.len)
                        : json_pack("{s:s}", "error", err.text);
    template_free(tpl);
    marked_free(&out);
    return reply;
}

int main(void) {
    for (json_t *request;
         (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *reply = render(request);
        json_dumpf(reply, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    return 0;
}
