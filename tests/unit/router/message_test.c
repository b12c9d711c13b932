/* Reasoning and tool calls, from tokens to what a client has once it has joined the pieces. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/macros.h"
#include "lib/base/rng.h"
#include "lib/base/utf8.h"
#include "router/output/answer.h"
#include "router/output/arguments.h"

#define TOOLS                                                                                      \
    "[{\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"                         \
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"}}}}}]"
#define CALL(body) "<tool_call>\n<function=f>\n" body "</function>\n</tool_call>"
#define ARGUMENT(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define ACTIONS(body) "<|START_ACTION|>[\n    " body "\n]<|END_ACTION|>"

enum { END_OF_TURN = 2, FIRST_MARKER = 520, MOST_CALLS = 64 };

static struct tokenizer *tokenizer;
static int32_t byte_tokens[256];
static json_t *tools;
static struct chat_format xml = {.markers = {{.spelling = "<think>"},
                                             {.spelling = "</think>"},
                                             {0},
                                             {0},
                                             {.spelling = "<tool_call>"},
                                             {.spelling = "</tool_call>"}},
                                 .calls = CALL_SYNTAX_XML};
static struct chat_format actions = {.markers = {{"<|START_THINKING|>", .special = true},
                                                 {"<|END_THINKING|>", .special = true},
                                                 {"<|START_TEXT|>", .special = true},
                                                 {"<|END_TEXT|>", .special = true},
                                                 {"<|START_ACTION|>", .special = true},
                                                 {"<|END_ACTION|>", .special = true}},
                                     .calls = CALL_SYNTAX_ACTIONS};

static int open_tokenizer(void **state) {
    (void)state;
    json_t *file = json_load_file("tests/fixtures/colour/tokenizer.json", 0, NULL);
    int32_t id = FIRST_MARKER;
    for (int i = 0; i < 2 * MARKER_NONE; i++) {
        struct marker_token *marker =
            &(i < MARKER_NONE ? &xml : &actions)->markers[i % MARKER_NONE];
        marker->id = marker->spelling ? id++ : -1;
        if (marker->spelling)
            json_array_append_new(json_object_get(file, "added_tokens"),
                                  json_pack("{sisssbsb}", "id", marker->id, "content",
                                            marker->spelling, "special", marker->special,
                                            "normalized", false));
    }
    char *text = json_dumps(file, 0);
    tokenizer = tokenizer_parse(text, strlen(text), &(struct error){0});
    free(text);
    json_decref(file);
    for (id = 0; tokenizer && id < FIRST_MARKER; id++) {
        size_t len;
        const char *bytes = tokenizer_bytes(tokenizer, id, &len);
        if (len == 1)
            byte_tokens[(uint8_t)*bytes] = id;
    }
    tools = json_loads(TOOLS, 0, NULL);
    return !tokenizer;
}

static int close_tokenizer(void **state) {
    (void)state;
    tokenizer_free(tokenizer);
    json_decref(tools);
    return 0;
}

struct trial {
    struct message_rules rules;
    const char *text, *stop;
    bool cut_short; /* by the token limit */
};

/* Any token that the text begins with. A marker is spelled out only where that means the same. */
static int32_t pick_token(const struct trial *t, const char *text, struct rng *rng) {
    for (int i = 0; i < MARKER_NONE; i++) {
        const char *spelling = t->rules.format->markers[i].spelling;
        if (spelling && strncmp(text, spelling, strlen(spelling)) == 0 &&
            (t->rules.exact || t->rules.format->markers[i].special || rng_below(rng, 2)))
            return t->rules.format->markers[i].id;
    }
    int32_t found = byte_tokens[(uint8_t)*text];
    for (int32_t id = END_OF_TURN; *text != '<' && id < FIRST_MARKER; id++) {
        size_t len;
        const char *bytes = tokenizer_bytes(tokenizer, id, &len);
        if (*bytes == *text && strncmp(text, bytes, len) == 0 && rng_below(rng, 2))
            found = id;
    }
    return found;
}

static void join(struct buf *sum, const struct buf *piece) {
    assert_int_equal(utf8_valid_prefix(piece->data, piece->len), piece->len);
    buf_append(sum, piece->data, piece->len);
}

/* Returns "reasoning|content|name arguments|...", then a '!' if a call is broken. Seed 0 sends
 * the answer whole, and the others in pieces. */
static char *play(const struct trial *t, uint64_t seed) {
    struct rng rng = {seed, 0};
    struct answer a = {.detokenizer = {tokenizer, .skip_special_tokens = true},
                       .max_tokens = UINT32_MAX};
    if (t->stop)
        stops_add(&a.stops, t->stop, strlen(t->stop));
    answer_begin_message(&a, t->rules);
    struct buf sums[2 + MOST_CALLS] = {0}, out = {0};
    const struct message *m = &a.message;
    for (const char *at = t->text; !a.finish;) {
        size_t len = 0;
        Pb__Output output = {.token = *at ? (uint32_t)pick_token(t, at, &rng) : END_OF_TURN,
                             .finish = *at ? PB__FINISH__FINISH_NONE : PB__FINISH__FINISH_STOP};
        if (*at)
            tokenizer_bytes(tokenizer, (int32_t)output.token, &len);
        if (*at || !t->cut_short)
            answer_push(&a, &output);
        else
            answer_close(&a);
        at += len;
        if (!a.finish && (seed == 0 || rng_below(&rng, 4) == 0))
            continue;
        join(&sums[0], &m->reasoning);
        join(&sums[1], &m->content);
        assert_in_range(m->n_calls, 0, MOST_CALLS);
        for (uint32_t i = m->n_sent_calls - (m->n_sent_calls > 0); i < m->n_calls; i++)
            join(&sums[2 + i], &m->calls[i].arguments);
        answer_sent(&a);
    }
    for (uint32_t i = 0; i < 2 + m->n_calls; i++) {
        buf_printf(&out, "%s%s%s", i ? "|" : "", i < 2 ? "" : m->calls[i - 2].name, sums[i].data);
        buf_free(&sums[i]);
    }
    buf_puts(&out, m->broken ? "!" : "");
    answer_free(&a);
    return buf_take(&out);
}

static void expect(struct trial t, const char *text, const char *expected) {
    t.text = text;
    for (uint64_t seed = 0; seed < 8; seed++) {
        char *got = play(&t, seed);
        assert_string_equal(got, expected);
        free(got);
    }
}

static void test_reasoning_between_tags(void **state) {
    (void)state;
    struct trial on = {.rules = {&xml, .in_reasoning = true}}, off = {.rules = {.format = &xml}};
    expect(on, "a\n\nb\n</think>\n\n\n c\n", "a\n\nb| c\n");
    expect(on, "<think>\na</think>b</think><think>", "a|b</think><think>");
    expect(on, "never ends\n</thi", "never ends\n</thi|");
    expect(off, "<think>\n\xC3\xA9\n</think>\n\nb", "\xC3\xA9|b");
    expect(off, "\na <<think> " CALL(""), "|\na <<think> " CALL(""));
    on.stop = "</think>";
    expect(on, "a</think>b", "a|");
    on.stop = "k>\n\nc";
    expect(on, "a</think>\n\nb", "a|b");
    on = (struct trial){.rules = {&xml, .in_reasoning = true, .exact = true}};
    expect(on, "a</think>\n\n\nb", "a|\nb");
}

static void test_stop_strings_pass_over_reasoning(void **state) {
    (void)state;
    struct trial t = {.rules = {&xml, .in_reasoning = true}, .stop = "\n"};
    expect(t, "a\nb\n</think>\n\nc\nd", "a\nb|c");
    expect(t, "a</think><\nd", "a|<");
    t.rules.in_reasoning = false;
    expect(t, "<think>\na\nb\n</think>\n\nc\nd", "a\nb|c");
    t = (struct trial){.rules = {&actions, .in_reasoning = true}, .stop = "red and"};
    expect(t, "red and red<|END_THINKING|><|START_TEXT|> and red and blue", "red and red| and ");
}

static void test_a_call_within_reasoning_counts_only_if_that_never_ends(void **state) {
    (void)state;
    struct trial t = {.rules = {&xml, .tools = tools, .in_reasoning = true}};
    expect(t, "Use <tool_call> tags.\n</think>\n\nb", "Use <tool_call> tags.|b");
    expect(t, "It says " CALL("") "\nso no\n</think>\n\nb", "It says " CALL("") "\nso no|b");
    expect(t, CALL("") "</think>" CALL(ARGUMENT("n", "1")), CALL("") "||f{\"n\": 1}");
    expect(t, "a <tool_call>\n" CALL("") "\n" CALL(""), "a <tool_call>||f{}|f{}");
    expect(t, "a <tool_call>\n<func", "a <tool_call>\n<func|");
    t.cut_short = true;
    expect(t, "a " CALL("") " or", "a " CALL("") " or|");
}

static void test_calls_in_tags(void **state) {
    (void)state;
    struct trial t = {.rules = {&xml, .tools = tools}};
    expect(t, CALL(""), "||f{}");
    expect(
        t,
        "So:\n\n" CALL(ARGUMENT("s", "12") ARGUMENT("n", "12")) "\n" CALL(ARGUMENT("s", "")) "\n",
        "|So:|f{\"s\": \"12\", \"n\": 12}|f{\"s\": \"\"}");
    expect(t, CALL(ARGUMENT("s", "\n \"a\"\\ </tool_call><think>\n</function>\n</para\n")),
           "||f{\"s\": \"\\n \\\"a\\\"\\\\ </tool_call><think>\\n</function>\\n</para\\n\"}");
    expect(t, "a " CALL("") "\nb ", "|a\nb |f{}");
    /* Slips. */
    expect(t, "<tool_call><function=g><parameter=x>1</parameter></tool_call>", "||g{\"x\": 1}");
    expect(t, CALL("<parameter=s>\nv\n") "!", "|!|f{\"s\": \"v\"}");
    expect(t, "Use <tool_call> tags</tool_call>.", "|Use <tool_call> tags</tool_call>.");
    expect(t, "a <tool_call>\n</tool_call>", "|a <tool_call>\n</tool_call>");
    expect(t, "<tool_call>\n<function=f>\n" ARGUMENT("n", "1"), "||f{\"n\": 1}");
    t.rules.in_reasoning = true;
    expect(t, "hm\n" CALL(""), "hm||f{}");
    t.rules.exact = true;
    expect(t, "<tool_call></think>" CALL(ARGUMENT("s", "</parameter>")),
           "<tool_call>||f{\"s\": \"</parameter>\"}");
    t = (struct trial){.rules = {&xml, .tools = tools, .one_call = true}};
    expect(t, CALL("") "\n" CALL("") "more", "||f{}");
    t = (struct trial){.rules = {&xml, .tools = tools}, .cut_short = true};
    expect(t, "<tool_call>\n<function=f>\n" ARGUMENT("n", "1"), "||f{\"n\": 1!");
    expect(t, "<tool_call>\n<function=f>\n<parameter=s>\nrm\n</", "||f{\"s\": \"rm\\n</!");
    expect(t, "a\n<tool_call>\n<func", "|a\n<tool_call>\n<func");
}

static void test_actions(void **state) {
    (void)state;
    struct trial t = {.rules = {&actions, .tools = tools, .in_reasoning = true}};
    expect(t, "a\n<|END_THINKING|><|START_TEXT|>\nb <|END_TEXT|>", "a\n|\nb ");
    expect(t, "a<|START_TEXT|>b<|START_THINKING|>c", "a|bc");
    expect(t,
           "a<|END_THINKING|>" ACTIONS(
               "{\"tool_call_id\": \"0\", \"tool_name\": \"f\", \"parameters\": {\"s\": "
               "\"}\\\"\\\\\"}},\n"
               "{\"parameters\": {\"tool_name\": [1, {}]} , \"tool_name\": \"\\u00e9\"},"
               "{\"tool_name\": \"g\", \"parameters\": null}"),
           "a||f{\"s\": \"}\\\"\\\\\"}|\xC3\xA9{\"tool_name\": [1, {}]}|g{}");
    expect(t, ACTIONS("{\"name\": \"f\"}"), "|{\"name\": \"f\"}\n]");
    expect(t, "<|START_ACTION|>[{\"tool_name\": \"f\", \"parameters\": {\"n\": 1", "||f{\"n\": 1!");
    t.rules.one_call = true;
    expect(t, ACTIONS("{\"tool_name\": \"f\"}, {\"tool_name\": \"g\"}"), "||f{}");
}

static const char *const xml_pieces[] = {"<think>",
                                         "</think>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "<tool_call>\n<function=f>\n",
                                         "<function=g>",
                                         "</function>",
                                         "<parameter=s>\n",
                                         "<parameter=n>\n",
                                         "\n</parameter>\n",
                                         "</parameter>",
                                         "<",
                                         "</",
                                         ">",
                                         "\n",
                                         "\n",
                                         " ",
                                         " red",
                                         " and blue",
                                         "12",
                                         "\"",
                                         "\\",
                                         "\xE2\x82\xAC"};
static const char *const action_pieces[] = {"<|START_THINKING|>",
                                            "<|END_THINKING|>",
                                            "<|START_TEXT|>",
                                            "<|END_TEXT|>",
                                            "<|START_ACTION|>[",
                                            "<|START_ACTION|>[{\"tool_name\": \"f\", ",
                                            "]<|END_ACTION|>",
                                            "{",
                                            "}",
                                            "}",
                                            "\"tool_name\": \"g\"",
                                            "\"parameters\": {",
                                            ",",
                                            ":",
                                            "\n",
                                            " ",
                                            " red",
                                            " and blue",
                                            "12",
                                            "\"",
                                            "\\",
                                            "\xE2\x82\xAC",
                                            "<"};

static void test_pieces_add_up_however_the_tokens_fall(void **state) {
    (void)state;
    static const char *const stops[] = {NULL, NULL, "d and b", "\n\n", ">\n<f", "\xE2\x82\xAC\""};
    int with_calls = 0, with_both = 0;
    for (uint64_t seed = 0; seed < 3000; seed++) {
        struct rng rng = {seed, 0};
        const char *const *pieces = seed % 2 ? xml_pieces : action_pieces;
        uint32_t n_pieces = (seed % 2 ? COUNT_OF(xml_pieces) : COUNT_OF(action_pieces));
        struct buf text = {0};
        for (uint32_t i = 1 + rng_below(&rng, 24); i > 0; i--)
            buf_puts(&text, pieces[rng_below(&rng, n_pieces)]);
        uint32_t bits = rng_below(&rng, 256);
        struct trial t = {.rules = {seed % 2 ? &xml : &actions, bits & 7 ? tools : NULL, bits & 8,
                                    (bits & 48) == 0, (bits & 192) == 0},
                          .text = text.data,
                          .stop = stops[rng_below(&rng, COUNT_OF(stops))],
                          .cut_short = rng_below(&rng, 2)};
        char *whole = play(&t, 0);
        with_calls += strstr(whole, "|f{") != NULL;
        with_both += whole[0] != '|' && !strstr(whole, "||") && whole[strlen(whole) - 1] != '|';
        for (uint64_t fall = 1; fall <= 3; fall++) {
            char *joined = play(&t, 4 * seed + fall);
            if (strcmp(joined, whole) != 0)
                fail_msg("seed %ju: %s\ngave %s\nand %s", (uintmax_t)seed, t.text, whole, joined);
            free(joined);
        }
        free(whole);
        buf_free(&text);
    }
    assert_true(with_calls >= 200 && with_both >= 200);
}

static void expect_typed(const char *schema, bool exact, const char *text, const char *expected) {
    json_t *list = json_pack("[{s{ssso}}]", "function", "name", "f", "parameters",
                             json_loads(schema, 0, NULL));
    assert_non_null(list);
    struct buf out = {0};
    arguments_write(&out, text, strlen(text), arguments_types(list, "f", "x", 1), exact);
    assert_string_equal(out.data, expected);
    buf_free(&out);
    json_decref(list);
}

#define X(schema)                                                                                  \
    "{\"properties\": {\"x\": " schema "}, \"$defs\": {\"a/b\": {\"type\": \"string\"}}}"
#define TYPE(name) X("{\"type\": " name "}")

static void test_arguments_take_their_schemas_types(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {TYPE("\"string\""), "007", "\"007\""},
        {TYPE("\"string\""), "{\"a\": 1}", "\"{\\\"a\\\": 1}\""},
        {TYPE("\"integer\""), " 123456789012345678901234567890\n",
         "123456789012345678901234567890"},
        {TYPE("\"integer\""), "many", "\"many\""},
        {TYPE("\"number\""), "1.10", "1.10"},
        {TYPE("\"boolean\""), "True", "true"},
        {TYPE("\"array\""), "[1, \"a\"]", "[1, \"a\"]"},
        {TYPE("[\"string\", \"null\"]"), "None", "null"},
        {TYPE("[\"string\", \"null\"]"), "12", "\"12\""},
        {TYPE("[\"string\", \"integer\"]"), "1.5", "\"1.5\""},
        {TYPE("[\"string\", \"null\"]"), "\"a\"", "\"\\\"a\\\"\""},
        {X("{\"enum\": [\"1\", \"2\"]}"), "1", "\"1\""},
        {X("{\"const\": 1}"), "1", "1"},
        {X("{\"$ref\": \"#/$defs/a~1b\"}"), "true", "\"true\""},
        {X("{\"allOf\": [{\"$ref\": \"#/$defs/a~1b\"}]}"), "1", "\"1\""},
        {X("{\"anyOf\": [{\"$ref\": \"#/$defs/a~1b\"}, {\"type\": \"object\"}]}"), "[]", "\"[]\""},
        {"{\"additionalProperties\": {\"type\": \"string\"}}", "1", "\"1\""},
        {"{\"oneOf\": [{}, " TYPE("\"string\"") "]}", "1", "\"1\""},
        {"{\"anyOf\": [{\"$ref\": \"#\"}, {\"$ref\": \"#\"}, {\"$ref\": \"#\"}]}", "1", "1"},
        {"{\"properties\": 7}", "words", "\"words\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_typed(cases[i][0], false, cases[i][1], cases[i][2]);
    expect_typed(TYPE("[\"string\", \"null\"]"), true, "None", "\"None\"");
    expect_typed(TYPE("[\"string\", \"integer\"]"), true, " 1", "\" 1\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_reasoning_between_tags),
        cmocka_unit_test(test_stop_strings_pass_over_reasoning),
        cmocka_unit_test(test_a_call_within_reasoning_counts_only_if_that_never_ends),
        cmocka_unit_test(test_calls_in_tags),
        cmocka_unit_test(test_actions),
        cmocka_unit_test(test_pieces_add_up_however_the_tokens_fall),
        cmocka_unit_test(test_arguments_take_their_schemas_types),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
