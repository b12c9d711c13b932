/* A request's schema, pattern or choices, or a tool's `parameters`. What compiles must be a grammar
 * that a worker accepts, with no dead end, and under a schema its texts must be JSON. */
#include <string.h>

#include "router/grammar/constraint.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/walk.h"

FUZZ_AS_JSON

static void require_json(const struct buf *text) {
    json_error_t why;
    json_t *json = json_loadb(text->data, text->len,
                              JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
    if (!json && json_error_code(&why) != json_error_numeric_overflow &&
        json_error_code(&why) != json_error_null_byte_in_key)
        fuzz_fail(why.text, why.position, text->data);
    json_decref(json);
}

static void follow(const struct constraint *c, const struct buf *grammar) {
    struct buf text = {0};
    struct error err = {0};
    bool ended = walk_grammar(grammar->data, grammar->len, &text, &err);
    if (err.code != ST_OK && !strstr(err.text, "too costly"))
        fuzz_fail(err.text, 0, text.len ? text.data : "");
    REQUIRE(!ended || c->tools || fuzz_is_utf8(text.data, text.len));
    if (ended && (c->content == CONTENT_SCHEMA || c->content == CONTENT_OBJECT))
        require_json(&text);
    buf_free(&text);
}

static const uint32_t stop = WALK_STOP_TOKEN;

static void try(const struct constraint *c, enum call_syntax calls) {
    /* No UTF-8 holds these two bytes, so their tokens can be the markers. */
    struct answer_frame frame = {-1, -1, -1, -1, 0xFE, 0xFF, calls, &stop, 1};
    struct error err = {0};
    struct buf grammar = {0};
    if (constraint_compile(c, &frame, &grammar, &err) != ST_OK)
        fuzz_require_refusal(&err);
    else if (grammar.len)
        follow(c, &grammar);
    buf_free(&grammar);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *body = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    struct error err = {0};
    struct constraint c = {0};
    constraint_read(&(struct fields){.object = body, .err = &err}, &c);
    if (err.code != ST_OK)
        fuzz_require_refusal(&err);
    else
        try(&c, CALL_SYNTAX_NONE);
    json_t *tools = json_pack("[{s{sssO}}]", "function", "name", "f", "parameters",
                              json_object_get(body, "parameters"));
    if (tools)
        try(&(struct constraint){.tools = tools, .must_call = true},
            size % 2 ? CALL_SYNTAX_XML : CALL_SYNTAX_ACTIONS);
    json_decref(tools);
    json_decref(body);
    return 0;
}
