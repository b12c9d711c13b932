#include "loadtest/colour.h"

#include <stdlib.h>

#include "lib/base/base64.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "loadtest/picture.h"

enum { COUNT_STARTS = 32, COUNT_END = 131, MAX_TOKENS = 300, MAX_NOISE = 30, FAVOURITES = 24 };

static const struct colour {
    const char *name;
    uint8_t rgb[3];
} colours[] = {{"red", {220, 30, 30}},     {"green", {30, 180, 50}},   {"blue", {30, 60, 220}},
               {"yellow", {235, 225, 40}}, {"purple", {170, 40, 200}}, {"cyan", {40, 215, 225}},
               {"white", {240, 240, 240}}, {"black", {20, 20, 20}}};

/* One for each way that the model's pictures are tiled. */
static const int sizes[][2] = {{32, 32}, {21, 17}, {64, 30},   {27, 61},  {95, 31},
                               {30, 90}, {64, 64}, {160, 120}, {128, 24}, {25, 120}};

struct halves {
    const struct colour *side[2];
};

static void append_picture(struct rng *rng, struct halves halves, struct buf *body) {
    const int *size = sizes[rng_below(rng, COUNT_OF(sizes))];
    size_t width = (size_t)size[0], count = 3 * width * (size_t)size[1];
    uint64_t grain = rng_next(rng);
    float noise = MAX_NOISE * rng_unit(rng_next(rng));
    uint8_t *pixels = xmalloc(count);
    for (size_t i = 0; i < count; i++) {
        const struct colour *colour = halves.side[i / 3 % width >= width / 2];
        float level = rng_uniform(grain, i, colour->rgb[i % 3], noise);
        pixels[i] = (uint8_t)MIN(MAX(level, 0), 255);
    }
    enum picture_format format = rng_below(rng, 2) ? PICTURE_PNG : PICTURE_JPEG;
    struct buf file = {0};
    picture_write(pixels, size[0], size[1], format, &file);
    buf_printf(body, PICTURE_PART_START, picture_format_name(format));
    base64_encode(body, file.data, file.len);
    buf_puts(body, PICTURE_PART_END);
    buf_free(&file);
    free(pixels);
}

/* Each word, number and punctuation mark is a token, and one more ends the answer. */
static void ask_for_names(const struct halves *pictures, size_t count, struct request *r) {
    buf_puts(&r->body, "What colours do you see?");
    buf_puts(&r->answer, count ? "I see" : "I see no picture");
    for (size_t i = 0; i < count; i++)
        buf_printf(&r->answer, "%s %s and %s", i ? ", then" : "", pictures[i].side[0]->name,
                   pictures[i].side[1]->name);
    buf_putc(&r->answer, '.');
    r->answer_tokens = count ? 2 + 5 * (int64_t)count : 6;
}

static void ask_for_count(const struct halves *picture, int start, struct request *r) {
    buf_printf(&r->body, "Count from %d.", start);
    buf_puts(&r->answer, "Counting");
    for (int n = start; n <= COUNT_END; n++)
        buf_printf(&r->answer, " %d %s", n, picture ? picture->side[n % 2]->name : "none");
    buf_putc(&r->answer, '.');
    r->answer_tokens = 3 + 2 * (COUNT_END + 1 - start);
}

void colour_request(uint64_t seed, const char *model, struct request *out) {
    struct rng rng = {.seed = seed};
    bool counts = rng_below(&rng, 5) == 0;
    size_t n_pictures = rng_below(&rng, 5) == 0 ? 0 : 1 + (!counts && rng_below(&rng, 3) == 0);
    out->has_images = n_pictures > 0;
    out->unstreamed = rng_below(&rng, 3) == 0;
    buf_printf(&out->body,
               "{\"model\":%s,%s\"max_tokens\":%d,\"temperature\":0,"
               "\"messages\":[{\"role\":\"user\",\"content\":[",
               model,
               out->unstreamed ? ""
                               : "\"stream\":true,\"stream_options\":{\"include_usage\":true},",
               MAX_TOKENS);
    struct halves pictures[2];
    for (size_t i = 0; i < n_pictures; i++) {
        /* Half are among a few that every client sends, so that the server's caches are hit. */
        struct rng own = {.seed =
                              rng_below(&rng, 2) ? rng_below(&rng, FAVOURITES) : rng_next(&rng)};
        for (size_t side = 0; side < 2; side++)
            pictures[i].side[side] = &colours[rng_below(&own, COUNT_OF(colours))];
        append_picture(&own, pictures[i], &out->body);
    }
    buf_puts(&out->body, "{\"type\":\"text\",\"text\":\"");
    if (counts)
        ask_for_count(n_pictures ? pictures : NULL, (int)rng_below(&rng, COUNT_STARTS), out);
    else
        ask_for_names(pictures, n_pictures, out);
    buf_puts(&out->body, "\"}]}]}");
}
