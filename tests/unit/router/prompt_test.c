#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <ftw.h>
#include <png.h>
#include <stdio.h>

#include "lib/base/file.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/text/tokenizer.h"
#include "router/prompt/prompt.h"
#include "tests/unit/router/image_files.h"

#define COMMAND_A "tests/fixtures/tiny-command-a"
#define SMOLVLM "tests/fixtures/tiny-smolvlm"
#define QWEN "tests/fixtures/tiny-qwen3.5"
#define MINICPM_4_6 "tests/fixtures/tiny-minicpm-4.6"
#define MINICPM_4_7 "tests/fixtures/tiny-minicpm-4.7"
#define LLAMA "tests/fixtures/tiny-llama"

#define PICTURE "{\"type\":\"image\"}"
#define TEXT(words) "{\"type\":\"text\",\"text\":\"" words "\"}"
#define USER(content) "[{\"role\":\"user\",\"content\":" content "}]"
#define ASKED(words)                                                                               \
    "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>" words                                                  \
    "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"

/* One request, with its JSON as text and blank pictures of the given sizes. */
struct trial {
    const char *model;
    struct prompt_options options;
    const char *messages, *template_kwargs, *processor_kwargs;
    struct prompt_request request;
    struct image_size sizes[3];

    struct prompt prompt;
    struct buf spelled; /* the prompt's tokens as text, with a run of one special token as "x*N" */
    size_t specials;
    struct error err;
};

static struct prompt_builder *open_builder(const char *model, struct prompt_options options,
                                           struct error *err) {
    struct checkpoint ckpt;
    assert_int_equal(checkpoint_open(&ckpt, model, "main", err), ST_OK);
    struct prompt_builder *b = prompt_builder_open(&ckpt, &options, err);
    checkpoint_close(&ckpt);
    return b;
}

static void spell(struct trial *t, const struct tokenizer *tokenizer) {
    for (uint32_t i = 0, run; i < t->prompt.n_tokens; i += run) {
        int32_t id = (int32_t)t->prompt.tokens[i];
        bool special = tokenizer_is_special(tokenizer, id);
        for (run = 1; special && i + run < t->prompt.n_tokens; run++)
            if (t->prompt.tokens[i + run] != t->prompt.tokens[i])
                break;
        size_t len;
        const char *bytes = tokenizer_bytes(tokenizer, id, &len);
        buf_append(&t->spelled, bytes, len);
        if (run > 1)
            buf_printf(&t->spelled, "*%u", run);
        t->specials += special;
    }
}

static json_t *parse(const char *text) {
    json_t *value = text ? json_loads(text, 0, NULL) : NULL;
    assert_true(value || !text);
    return value;
}

static enum status plan(struct trial *t) {
    struct prompt_builder *b = open_builder(t->model, t->options, &t->err);
    assert_non_null(b);
    struct image_file files[COUNT_OF(t->sizes)];
    struct prompt_request r = t->request;
    for (; r.n_images < COUNT_OF(files) && t->sizes[r.n_images].width; r.n_images++)
        files[r.n_images] = as_file(make_png(t->sizes[r.n_images], PNG_FORMAT_GRAY, NULL));
    json_t *json[] = {parse(t->messages), parse(t->template_kwargs), parse(t->processor_kwargs)};
    r.images = files;
    r.chat.messages = json[0];
    r.chat.template_kwargs = json[1];
    r.mm_processor_kwargs = json[2];
    r.chat.add_generation_prompt |= !r.chat.continue_final_message;
    r.text_len = r.text ? strlen(r.text) : 0;
    r.max_tokens = r.max_tokens ? r.max_tokens : 4096;
    r.max_image_pixels = 1000000;
    enum status status = prompt_plan(b, &r, &t->prompt, &t->err);
    spell(t, prompt_builder_model(b)->tokenizer);

    json_t *as_sent = parse(t->messages);
    assert_true(!as_sent || json_equal(as_sent, json[0]));
    json_decref(as_sent);
    for (size_t i = 0; i < COUNT_OF(json); i++)
        json_decref(json[i]);
    for (size_t i = 0; i < r.n_images; i++)
        free((void *)files[i].data);
    prompt_builder_close(b);
    return status;
}

static void finish(struct trial *t) {
    prompt_free(&t->prompt);
    buf_free(&t->spelled);
}

/* Returns how many runs of special tokens there were. */
static size_t expect(struct trial t, const char *spelled) {
    if (plan(&t) != ST_OK)
        fail_msg("%s", t.err.text);
    assert_string_equal(t.spelled.data, spelled);
    finish(&t);
    return t.specials;
}

static void expect_refusal(struct trial t, enum status code, const char *words) {
    assert_int_equal(plan(&t), code);
    assert_null(t.prompt.tokens);
    if (!strstr(t.err.text, words))
        fail_msg("\"%s\" lacks \"%s\"", t.err.text, words);
}

#define TILE "<|IMG_PATCH|>*16<|IMG_LINE_BREAK|>"
#define IMAGE(tiles) "<|START_OF_IMG|>" tiles "<|END_OF_IMG|>"

static void command_a_widens_each_picture_in_order(void **state) {
    (void)state;
    struct trial t = {COMMAND_A, .messages = USER("[" PICTURE "," TEXT("x") "," PICTURE "]"),
                      .sizes = {{60, 30}, {5, 9}}};
    expect(t, "<BOS_TOKEN>" ASKED(IMAGE(TILE TILE TILE) "x" IMAGE(TILE)));
    assert_int_equal(plan(&t), ST_OK);
    const struct prompt_span spans[] = {{4, 16, 0, {32, 32}, 64},
                                        {21, 16, 0, {32, 32}, 64},
                                        {38, 16, 0, {32, 32}, 64},
                                        {58, 16, 1, {32, 32}, 64}};
    assert_int_equal(t.prompt.n_spans, COUNT_OF(spans));
    assert_memory_equal(t.prompt.spans, spans, sizeof spans);
    assert_int_equal(t.prompt.pictures[0].original.width, 60);
    assert_int_equal(t.prompt.pictures[0].resized.width, 64);
    assert_int_equal(t.prompt.pictures[1].first_span, 3);
    finish(&t);
}

#define FENCED(tag) "<fake_token_around_image>" tag "<image>*9"

static void smolvlm_tags_rows_and_columns(void **state) {
    (void)state;
    expect((struct trial){SMOLVLM, .messages = USER("[" PICTURE "]"), .sizes = {{10, 30}}},
           "<|im_start|>User>\n" FENCED("<row_1_col_1>") "\n" FENCED("<row_2_col_1>") "\n\n" FENCED(
               "<global-img>") "<fake_token_around_image><end_of_utterance>\nAssistant>\n");
}

#define PAD "<|image_pad|>"
#define RAW(words) .request = {PROMPT_TEXT, .text = (words)}

/* Each token's positions, as "time,height,width" or as one number where the three are equal. */
static void expect_positions(struct trial t, const char *wanted) {
    assert_int_equal(plan(&t), ST_OK);
    struct buf got = {0};
    for (size_t i = 0; i < t.prompt.n_tokens; i++) {
        const uint32_t *at = t.prompt.positions + 3 * i;
        buf_printf(&got, "%s%u", i ? " " : "", at[0]);
        if (at[0] != at[1] || at[0] != at[2])
            buf_printf(&got, ",%u,%u", at[1], at[2]);
    }
    assert_string_equal(got.data, wanted);
    buf_free(&got);
    finish(&t);
}

static void qwen_resizes_by_area_and_places_by_row_and_column(void **state) {
    (void)state;
    struct trial t = {QWEN, RAW("a" PAD "b"), .sizes = {{48, 32}}};
    expect_positions(t, "0 1 1,1,2 1,1,3 1,2,1 1,2,2 1,2,3 4");
    t.sizes[0] = (struct image_size){900, 400};
    expect(t, "a" PAD "*112b");
    t.processor_kwargs = "{\"max_pixels\":2560}";
    expect(t, "a" PAD "*8b");
    t.processor_kwargs = "{\"size\":{\"width\":9}}";
    expect_refusal(t, ST_INVALID, "mm_processor_kwargs.size may hold");
    expect_refusal(
        (struct trial){QWEN, RAW(PAD), .sizes = {{2, 401}}}, ST_INVALID,
        "image 1: the picture is 2x401; this model takes an aspect ratio of at most 200");
}

#define SLICE "<slice>" PAD "*8</slice>"

static void minicpm_numbers_pictures_and_puts_the_thumbnail_first(void **state) {
    (void)state;
    struct trial t = {MINICPM_4_6, RAW(PAD PAD), .sizes = {{9, 9}, {200, 200}}};
    expect(t, "<image_id>0</image_id><image>" PAD "*9</image>"
              "<image_id>1</image_id><image>" PAD "*9</image>" SLICE "\n" SLICE);
    assert_int_equal(plan(&t), ST_OK);
    assert_null(t.prompt.positions);
    finish(&t);
    t = (struct trial){MINICPM_4_6, RAW(PAD), .sizes = {{200, 200}},
                       .processor_kwargs = "{\"max_slice_nums\":1,\"use_image_id\":false}"};
    expect(t, "<image>" PAD "*9</image>");
    t.processor_kwargs = "{\"downsample_mode\":\"4x\"}";
    expect_refusal(t, ST_INVALID, "mm_processor_kwargs.downsample_mode must be \"16x\"");
}

static void minicpm_4_7_lays_crops_on_a_canvas(void **state) {
    (void)state;
    /* A thumbnail of 2x2 tokens over two rows of one slice, each 1x2. */
    struct trial t = {MINICPM_4_7, RAW("ab" PAD "\nc"), .sizes = {{100, 100}},
                      .processor_kwargs = "{\"scale_resolution\":90,\"use_image_id\":false}"};
    expect_positions(t, "0 1 2,1,1 2 2,2,3 2,3,2 2,3,3 2,4,4 "
                        "2 2 2,2,3 2,2,3 2,2,4 2,3,2 2,3,2 2,3,3 2,3,3 2 5");
    /* Ids from a client, with none of the tokens that frame a crop. */
    t.request = (struct prompt_request){
        PROMPT_TOKENS, .tokens = (uint32_t[]){3, 3, 3, 3, 3, 3, 3, 3}, .n_tokens = 8};
    expect_positions(t, "0 0,0,1 0,1,0 0,1,1 0 0,0,1 0,1,0 0,1,1");
}

static void content_takes_the_form_that_the_template_reads(void **state) {
    (void)state;
    expect((struct trial){SMOLVLM, .messages = USER("\"hi\"")},
           "<|im_start|>User>\nhi<end_of_utterance>\nAssistant>\n");
    expect((struct trial){LLAMA, .messages = USER("[" TEXT("a") "," TEXT("b") "]")},
           "<s><|turn|>user: a\nb</s><|turn|>assistant:");
    expect((struct trial){LLAMA, .messages = USER("null")},
           "<s><|turn|>user: </s><|turn|>assistant:");
}

static void only_a_raw_prompt_can_spell_special_tokens(void **state) {
    (void)state;
    struct trial chat = {COMMAND_A,
                         .messages = USER("[" TEXT("<|IMG_") "," TEXT("PATCH|><PAD>") "]")};
    assert_int_equal(expect(chat, "<BOS_TOKEN>" ASKED("<|IMG_PATCH|><PAD>")), 6);
    struct trial raw = {
        COMMAND_A, .sizes = {{8, 8}},
        .request = {PROMPT_TEXT, .text = "<|IMG_PATCH|><PAD>", .add_special_tokens = true}};
    assert_int_equal(expect(raw, "<BOS_TOKEN>" IMAGE(TILE) "<PAD>"), 6);
}

static void token_ids_may_be_short_or_widened(void **state) {
    (void)state;
    struct trial t = {COMMAND_A, .sizes = {{8, 8}},
                      .request = {PROMPT_TOKENS, .tokens = (uint32_t[]){1, 9}, .n_tokens = 2}};
    struct trial wide = t;
    assert_int_equal(plan(&t), ST_OK);
    assert_string_equal(t.spelled.data, "<BOS_TOKEN>" IMAGE(TILE));
    wide.request.tokens = t.prompt.tokens;
    wide.request.n_tokens = t.prompt.n_tokens;
    expect(wide, t.spelled.data);
    t.prompt.tokens[0] = 9;
    expect_refusal(wide, ST_INVALID, "17 image placeholders");
    t.prompt.tokens[2] = 1;
    expect_refusal(wide, ST_INVALID, "prompt[0] must start a run of 16");
    finish(&t);
    expect_refusal(
        (struct trial){
            LLAMA, .request = {PROMPT_TOKENS, .tokens = (uint32_t[]){UINT32_MAX}, .n_tokens = 1}},
        ST_INVALID, "outside the vocabulary");
}

static void planned_pictures_are_not_read_again(void **state) {
    (void)state;
    struct trial first = {QWEN, .messages = USER("[" PICTURE "," PICTURE "]"),
                          .sizes = {{64, 32}, {32, 96}}};
    struct trial fresh = first, again;
    fresh.messages = USER("[" PICTURE "," TEXT("or") "," PICTURE "]");
    again = fresh;
    again.sizes[0] = again.sizes[1] = (struct image_size){1, 1000}; /* which would be refused */
    again.request.same_pictures = &first.prompt;
    assert_int_equal(plan(&first), ST_OK);
    assert_int_equal(plan(&fresh), ST_OK);
    assert_int_equal(plan(&again), ST_OK);
    finish(&first);
    assert_string_equal(again.spelled.data, fresh.spelled.data);
    assert_memory_equal(again.prompt.spans, fresh.prompt.spans, 2 * sizeof *fresh.prompt.spans);
    assert_memory_equal(again.prompt.positions, fresh.prompt.positions,
                        sizeof(uint32_t[3]) * fresh.prompt.n_tokens);
    finish(&fresh);
    finish(&again);
}

static void a_final_message_can_be_continued(void **state) {
    (void)state;
    struct trial t = {LLAMA, .messages = USER("\"It is \""),
                      .request.chat.continue_final_message = true};
    expect(t, "<s><|turn|>user: It is");
    t.model = SMOLVLM;
    expect(t, "<|im_start|>User>\nIt is ");
    t.messages = USER("[" PICTURE "]");
    expect_refusal(t, ST_INVALID, "the final message has no text");
    t.request.chat.add_generation_prompt = true;
    expect_refusal(t, ST_INVALID, "add_generation_prompt");
}

static void a_request_overrides_the_flags(void **state) {
    (void)state;
#define SYSTEM(words)                                                                              \
    "<BOS_TOKEN><|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>" words "<|END_OF_TURN_TOKEN|>"
    struct trial t = {COMMAND_A,
                      {NULL, "{\"preamble\":\"a\"}", "{\"max_patches\":2}"},
                      USER("[" PICTURE "]"),
                      .sizes = {{300, 100}}};
    expect(t, SYSTEM("a") ASKED(IMAGE(TILE TILE TILE)));
    t.template_kwargs = "{\"preamble\":\"b\"}";
    t.processor_kwargs = "{\"crop_to_patches\":false}";
    expect(t, SYSTEM("b") ASKED(IMAGE(TILE)));
    t.template_kwargs = "{\"messages\":[]}";
    expect_refusal(t, ST_INVALID, "chat_template_kwargs.messages");
    t.processor_kwargs = "{\"max_patches\":0}";
    expect_refusal(t, ST_INVALID, "mm_processor_kwargs.max_patches must be");
    t.processor_kwargs = "{\"do_resize\":false}";
    expect_refusal(t, ST_INVALID, "mm_processor_kwargs.do_resize is not supported");
}

static void length_is_refused_where_it_runs_out(void **state) {
    (void)state;
    /* The third picture is past the pixel limit, which only shows if its header is read. */
    struct trial t = {COMMAND_A, .messages = USER("[" PICTURE "," PICTURE "," PICTURE "]"),
                      .sizes = {{8, 8}, {60, 30}, {2000, 501}}, .request.max_tokens = 63};
    expect_refusal(t, ST_INVALID, "image 2 (60x30, 48 tokens in 3 tiles) does not fit");
    t.request.max_tokens = 64;
    expect_refusal(t, ST_TOO_LARGE, "image 3: 2000x501");

    t = (struct trial){COMMAND_A, .messages = USER("[" PICTURE "]"), .sizes = {{8, 8}},
                       .request.max_tokens = 25};
    expect(t, "<BOS_TOKEN>" ASKED(IMAGE(TILE)));
    while (--t.request.max_tokens > 0)
        expect_refusal(t, ST_INVALID, "maximum context length");
}

static void mistakes_are_named(void **state) {
    (void)state;
    expect_refusal((struct trial){SMOLVLM, .request = {PROMPT_TEXT, .text = "<image><image>"},
                                  .sizes = {{8, 8}}},
                   ST_INVALID, "has 2 image placeholders (<image>), but the request has 1 image");
    expect_refusal((struct trial){SMOLVLM, .messages = USER("\"<image>\""), .sizes = {{8, 8}}},
                   ST_INVALID, "has 0 image placeholders");
    expect_refusal((struct trial){LLAMA, .messages = USER("[" PICTURE "]"), .sizes = {{8, 8}}},
                   ST_INVALID, "text only");
    expect_refusal((struct trial){COMMAND_A, .messages = "[{\"role\":\"cat\"}]"}, ST_INVALID,
                   "unknown role cat");
    expect_refusal((struct trial){SMOLVLM, .processor_kwargs = "{\"size\":{\"width\":9}}"},
                   ST_INVALID, "mm_processor_kwargs.size must hold longest_edge");
    struct error err = {0};
    assert_null(open_builder(SMOLVLM, (struct prompt_options){.mm_processor_kwargs = "3"}, &err));
    assert_string_equal(err.text, "--mm-processor-kwargs must be a JSON object");
    assert_null(
        open_builder(LLAMA, (struct prompt_options){.chat_template = "absent.jinja"}, &err));
    assert_non_null(strstr(err.text, "absent.jinja"));
}

static void the_model_is_described(void **state) {
    (void)state;
    struct prompt_builder *b =
        open_builder(COMMAND_A, (struct prompt_options){0}, &(struct error){0});
    const struct prompt_model *model = prompt_builder_model(b);
    assert_true(model->takes_pictures);
    assert_int_equal(model->vocab_size, 520);
    assert_int_equal(model->max_context, 4096);
    assert_int_equal(model->n_stop_tokens, 1);
    assert_int_equal(model->stop_tokens[0],
                     tokenizer_find(model->tokenizer, "<|END_OF_TURN_TOKEN|>"));
    assert_true(model->sampling.temperature == 1 && model->sampling.top_k == 0);
    assert_true(!model->three_planes && model->placeholder_id == 9 && model->hidden_size == 64);
    prompt_builder_close(b);

    b = open_builder(QWEN, (struct prompt_options){0}, &(struct error){0});
    model = prompt_builder_model(b);
    assert_true(model->three_planes);
    assert_int_equal(model->n_stop_tokens, 2);
    assert_int_equal(model->stop_tokens[0], tokenizer_find(model->tokenizer, "<|endoftext|>"));
    assert_int_equal(model->stop_tokens[1], tokenizer_find(model->tokenizer, "<|im_end|>"));
    prompt_builder_close(b);
}

static void put_file(const char *dir, const char *name, const char *text) {
    char *path = xasprintf("%s/%s", dir, name);
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void settings_are_found_in_each_of_their_files(void **state) {
    (void)state;
    char dir[] = "/tmp/tessera-prompt-XXXXXX";
    struct error err = {0};
    struct buf tokenizer = {0};
    assert_non_null(mkdtemp(dir));
    assert_int_equal(file_read(LLAMA "/tokenizer.json", &tokenizer, &err), ST_OK);
    put_file(dir, "tokenizer.json", tokenizer.data);
    buf_free(&tokenizer);
    put_file(dir, "config.json",
             "{\"model_type\":\"llama\",\"hidden_size\":8,\"vocab_size\":600,\"max_position_"
             "embeddings\":9}");

    struct trial t = {dir, .messages = USER("\"\"")};
    expect_refusal(t, ST_INVALID, "no chat template");
    put_file(dir, "tokenizer_config.json",
             "{\"eos_token\":{\"content\":\"</s>\"},"
             "\"chat_template\":[{\"name\":\"default\",\"template\":\"a{{eos_token}}\"}]}");
    expect(t, "a</s>");
    put_file(dir, "processor_config.json", "{\"chat_template\":\"b\"}");
    expect(t, "b");
    put_file(dir, "chat_template.json", "{\"chat_template\":\"c\"}");
    expect(t, "c");
    put_file(dir, "chat_template.jinja", "d");
    expect(t, "d");
    t.options.chat_template = LLAMA "/chat_template.jinja";
    expect(t, "<|turn|>user: </s><|turn|>assistant:");

    put_file(dir, "generation_config.json", "{\"eos_token_id\":[7,3],\"top_p\":0.5,\"top_k\":20}");
    struct prompt_builder *b = open_builder(dir, t.options, &err);
    const struct prompt_model *model = prompt_builder_model(b);
    assert_int_equal(model->n_stop_tokens, 3);
    assert_memory_equal(model->stop_tokens, ((uint32_t[]){7, 3, 2}), 3 * sizeof(uint32_t));
    assert_true(model->sampling.top_p == 0.5 && model->sampling.top_k == 20);
    prompt_builder_close(b);
    put_file(dir, "generation_config.json", "{\"eos_token_id\":600}");
    assert_null(open_builder(dir, t.options, &err));
    assert_non_null(strstr(err.text, "generation_config.json: eos_token_id"));
    assert_int_equal(nftw(dir, remove_entry, 2, FTW_DEPTH), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(command_a_widens_each_picture_in_order),
        cmocka_unit_test(smolvlm_tags_rows_and_columns),
        cmocka_unit_test(qwen_resizes_by_area_and_places_by_row_and_column),
        cmocka_unit_test(minicpm_numbers_pictures_and_puts_the_thumbnail_first),
        cmocka_unit_test(minicpm_4_7_lays_crops_on_a_canvas),
        cmocka_unit_test(content_takes_the_form_that_the_template_reads),
        cmocka_unit_test(only_a_raw_prompt_can_spell_special_tokens),
        cmocka_unit_test(token_ids_may_be_short_or_widened),
        cmocka_unit_test(planned_pictures_are_not_read_again),
        cmocka_unit_test(a_final_message_can_be_continued),
        cmocka_unit_test(a_request_overrides_the_flags),
        cmocka_unit_test(length_is_refused_where_it_runs_out),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(the_model_is_described),
        cmocka_unit_test(settings_are_found_in_each_of_their_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
