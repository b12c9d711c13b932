/* Runs the tokenizer of the folder in argv[1] for tests/reference: a line of JSON in, one out.
 *   {"text", "add_special_tokens", "from_user"} gives the ids;
 *   {"ids", "skip_special_tokens"} gives the text. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/text/detokenizer.h"
#include "lib/text/marked.h"

static bool option(const json_t *request, const char *key) {
    return json_is_true(json_object_get(request, key));
}

static json_t *encode(const struct tokenizer *tok, const json_t *request, const json_t *text) {
    struct marked in = {0};
    marked_append(&in, json_string_value(text), json_string_length(text),
                  option(request, "from_user"));
    struct encode_options options = {.marks = in.marks.data,
                                     .add_special_tokens = option(request, "add_special_tokens")};
    struct token_list list = {0};
    struct error err;
    bool ok = tokenizer_encode(tok, in.text.data, in.text.len, options, &list, &err) == ST_OK;
    json_t *reply = ok ? json_array() : json_string(err.text);
    for (size_t i = 0; ok && i < list.len; i++)
        json_array_append_new(reply, json_integer(list.ids[i]));
    free(list.ids);
    marked_free(&in);
    return reply;
}

static json_t *decode(const struct tokenizer *tok, const json_t *request) {
    struct detokenizer d = {.tokenizer = tok,
                            .skip_special_tokens = option(request, "skip_special_tokens")};
    const json_t *ids = json_object_get(request, "ids");
    struct buf text = {0};
    for (size_t i = 0; i < json_array_size(ids); i++)
        detokenizer_push(&d, (int32_t)json_integer_value(json_array_get(ids, i)), &text);
    detokenizer_finish(&d, &text);
    json_t *reply = json_stringn(text.len ? text.data : "", text.len);
    buf_free(&text);
    return reply;
}

int main(int argc, char **argv) {
    struct error err;
    struct tokenizer *tok = tokenizer_load(argc > 1 ? argv[1] : ".", &err);
    if (!tok) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    for (json_t *request;
         (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        const json_t *text = json_object_get(request, "text");
        json_t *reply = text ? encode(tok, request, text) : decode(tok, request);
        json_dumpf(reply, stdout, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    tokenizer_free(tok);
    return 0;
}
