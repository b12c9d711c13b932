/* Reads JSON as Python does, for tests/reference: a line of JSON in, one out. {"body"}, in base64,
 * gives {"error"}, or the value in each of the printer's forms. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/base64.h"
#include "lib/base/mem.h"
#include "lib/text/pyjson.h"

static json_t *print_forms(const struct value *v) {
    static const char *const names[] = {"spaced", "compact", "canonical", "repr"};
    json_t *reply = json_object();
    for (enum pyjson_form form = PYJSON_SPACED; form <= PYJSON_REPR; form++) {
        struct buf text = {0};
        pyjson_write(&text, v, form);
        json_object_set_new(reply, names[form], json_stringn(text.data, text.len));
        buf_free(&text);
    }
    return reply;
}

static json_t *load(const json_t *body) {
    static const struct pyjson_rules rules = {{128, "depth"}, {1000000, "values"}, false};
    size_t len = json_string_length(body);
    char *bytes = xmalloc(base64_decoded_room(len));
    base64_decode(json_string_value(body), len, bytes, &len);
    struct error err;
    struct pyjson *document = pyjson_parse(bytes, len, &rules, &err);
    json_t *reply =
        document ? print_forms(pyjson_root(document)) : json_pack("{s:s}", "error", err.text);
    pyjson_free(document);
    free(bytes);
    return reply;
}

int main(void) {
    for (json_t *request; (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        json_t *reply = load(json_object_get(request, "body"));
        json_dumpf(reply, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    return 0;
}
