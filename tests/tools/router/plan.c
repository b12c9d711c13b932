/* plan MODEL: reads one chat as JSON from standard input, with `messages`, `images` (paths) and
 * optionally `tools`, `chat_template_kwargs`, `mm_processor_kwargs` and `continue_final_message`.
 * Writes a line of JSON with its `tokens`, `positions` and `spans` (start, rows, width, height),
 * and then the pixels of every tile. With `runs`, each picture is first cut that many times, and
 * the milliseconds of each go to standard error. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/mem.h"
#include "router/prompt/prompt.h"

static struct error err;

static void require(bool ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", err.text);
        exit(1);
    }
}

static struct image_file *read_images(const json_t *paths) {
    struct image_file *files = xcalloc(json_array_size(paths) + 1, sizeof *files);
    for (size_t i = 0; i < json_array_size(paths); i++) {
        struct buf bytes = {0};
        require(file_read(json_string_value(json_array_get(paths, i)), &bytes, &err) == ST_OK);
        files[i] = (struct image_file){.data = (const uint8_t *)bytes.data, .len = bytes.len};
    }
    return files;
}

static void write_plan(const struct prompt *prompt) {
    printf("{\"tokens\": [");
    for (uint32_t i = 0; i < prompt->n_tokens; i++)
        printf("%s%u", i ? "," : "", prompt->tokens[i]);
    printf("], \"positions\": [");
    for (uint32_t i = 0; i < 3 * prompt->n_tokens; i++)
        printf("%s%u", i ? "," : "", prompt->positions ? prompt->positions[i] : i / 3);
    printf("], \"spans\": [");
    for (uint32_t i = 0; i < prompt->n_spans; i++)
        printf("%s[%u,%u,%u,%u]", i ? "," : "", prompt->spans[i].start, prompt->spans[i].rows,
               prompt->spans[i].tile.width, prompt->spans[i].tile.height);
    printf("]}\n");
}

static void cut(const struct prompt_picture *picture, struct image_file file, FILE *out) {
    struct image *tiles = xcalloc(picture->n_spans, sizeof *tiles);
    require(tiling_cut(&picture->tiling, file, tiles, &err) == ST_OK);
    for (uint32_t i = 0; i < picture->n_spans; i++) {
        if (out)
            fwrite(tiles[i].pixels, 1, image_bytes(tiles[i].size), out);
        free(tiles[i].pixels);
    }
    free(tiles);
}

static void answer(const struct prompt_builder *builder, const json_t *input) {
    bool continues = json_is_true(json_object_get(input, "continue_final_message"));
    struct image_file *files = read_images(json_object_get(input, "images"));
    struct prompt_request request = {
        .kind = PROMPT_CHAT,
        .chat = {json_object_get(input, "messages"), json_object_get(input, "tools"),
                 json_object_get(input, "chat_template_kwargs"), !continues, continues},
        .images = files,
        .n_images = json_array_size(json_object_get(input, "images")),
        .mm_processor_kwargs = json_object_get(input, "mm_processor_kwargs"),
        .max_tokens = prompt_builder_model(builder)->max_context,
        .max_image_pixels = 120000000,
    };
    struct prompt prompt;
    require(prompt_plan(builder, &request, &prompt, &err) == ST_OK);
    write_plan(&prompt);
    for (uint32_t i = 0; i < prompt.n_pictures; i++) {
        for (json_int_t n = json_integer_value(json_object_get(input, "runs")); n > 0; n--) {
            uint64_t start = clock_ns();
            cut(&prompt.pictures[i], files[i], NULL);
            fprintf(stderr, "%.3f\n", clock_seconds(clock_ns() - start) * 1e3);
        }
        cut(&prompt.pictures[i], files[i], stdout);
        free((void *)files[i].data);
    }
    prompt_free(&prompt);
    free(files);
}

int main(int argc, char **argv) {
    json_t *input = argc == 2 ? json_loadf(stdin, JSON_ALLOW_NUL, NULL) : NULL;
    if (!input) {
        fputs("usage: plan MODEL < chat.json\n", stderr);
        return 2;
    }
    mallopt(M_MMAP_THRESHOLD, 32 << 20); /* as in the router */
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
    struct checkpoint ckpt;
    require(checkpoint_open(&ckpt, argv[1], "main", &err) == ST_OK);
    struct prompt_builder *builder = prompt_builder_open(&ckpt, &(struct prompt_options){0}, &err);
    require(builder != NULL);
    answer(builder, input);
    prompt_builder_close(builder);
    checkpoint_close(&ckpt);
    json_decref(input);
    return 0;
}
