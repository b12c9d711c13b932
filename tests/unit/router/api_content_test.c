/* The names that the caches go by: equal for equal things, and for nothing else. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/mem.h"
#include "router/api/request.h"

struct names {
    struct digest spans[2], tile;
    uint64_t conversation;
};

/* A byte of `tokens` is a token: '.' ends a turn, and "##" is a picture of two tiles. */
struct sample {
    const char *json, *tokens, *file;
    uint32_t tile_width;
};

static struct names name(struct sample s) {
    static uint8_t pixels[12 * 3];
    struct prompt_model model = {.stop_tokens = (uint32_t[]){'.'}, .n_stop_tokens = 1};
    struct service service = {.model = &model, .fingerprint = "abc"};
    struct request r;
    struct error err = {0};
    request_init(&r, &service, "id", 100);
    r.json = json_loads(s.json, JSON_ALLOW_NUL, NULL);
    assert_non_null(r.json);
    request_read_cache_fields(&r, &(struct fields){.object = r.json, .err = &err});
    assert_string_equal(err.text, "");
    r.input.chat.messages = json_object_get(r.json, "messages");
    r.images =
        xmemdup(&(struct image_file){.data = (uint8_t *)xstrdup(s.file), .len = strlen(s.file)},
                sizeof *r.images);
    r.n_images = 1;
    struct image tile = {{s.tile_width, 12 / s.tile_width}, pixels};
    uint32_t start = (uint32_t)strcspn(s.tokens, "#");
    struct prompt_span spans[] = {{.start = start, .rows = 1}, {.start = start + 1, .rows = 1}};
    struct prompt_picture picture = {.tiling.tile = tile.size, .n_spans = 2};
    r.prompt = (struct prompt){.tokens = xcalloc(strlen(s.tokens), sizeof(uint32_t)),
                               .spans = xmemdup(spans, sizeof spans),
                               .pictures = xmemdup(&picture, sizeof picture),
                               .n_spans = 2,
                               .n_pictures = 1};
    for (const char *at = s.tokens; *at; at++)
        r.prompt.tokens[r.prompt.n_tokens++] = (uint32_t)*at;
    request_name_content(&r);
    assert_int_equal(r.settings.marks[0], strcspn(s.tokens, ".") + 1);
    struct names names = {{r.contents[0], r.contents[1]},
                          request_name_tile(&r, tile.size, &(struct digest){{1}}),
                          r.settings.conversation};
    request_free(&r);
    return names;
}

static void test_files_tilings_shapes_and_salts_are_told_apart(void **state) {
    (void)state;
    struct names plain = name((struct sample){"{}", "##.", "A", 3});
    struct names again = name((struct sample){"{}", "##.", "A", 3});
    assert_memory_equal(&plain, &again, sizeof plain);
    assert_memory_not_equal(&plain.spans[0], &plain.spans[1], sizeof plain.tile);
    const struct sample others[] = {
        {"{}", "##.", "B", 3}, {"{}", "##.", "A", 4}, {"{\"cache_salt\": \"s\"}", "##.", "A", 3}};
    for (int i = 0; i < 3; i++) {
        struct names other = name(others[i]);
        assert_memory_not_equal(&plain.spans[0], &other.spans[0], sizeof plain.tile);
        assert_int_not_equal(plain.conversation, other.conversation);
        assert_int_equal(memcmp(&plain.tile, &other.tile, sizeof plain.tile) == 0, i == 0);
    }
}

static uint64_t conversation(const char *json, const char *tokens) {
    return name((struct sample){json, tokens, "A", 3}).conversation;
}

static void test_a_conversation_is_its_first_user_turn_or_its_key(void **state) {
    (void)state;
    const char *one = "{\"messages\": [{\"role\": \"user\"}]}";
    const char *three = "{\"messages\": [{\"role\": \"user\"}, {}, {\"role\": \"user\"}]}";
    /* The template has added a system turn. */
    assert_int_equal(conversation(one, "sys.##hi.a"), conversation(three, "sys.##hi.yes.why.a"));
    assert_int_not_equal(conversation(one, "sys.##hi.a"), conversation(one, "sys.##ho.a"));
    const char *key = "{\"prompt_cache_key\": \"k\"}";
    assert_int_equal(conversation(key, "##hi."), conversation(key, "##ho."));
    assert_int_not_equal(
        conversation(key, "##."),
        conversation("{\"prompt_cache_key\": \"k\", \"cache_salt\": \"s\"}", "##."));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_files_tilings_shapes_and_salts_are_told_apart),
        cmocka_unit_test(test_a_conversation_is_its_first_user_turn_or_its_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
