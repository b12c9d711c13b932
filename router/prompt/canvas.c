/* Everything is placed from the spans, so token ids that a client framed in some other way still
 * get a position each. */
#include "router/prompt/canvas.h"

#include <math.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/prompt/positions.h"

void canvas_read_markers(const struct fields *config, struct picture_settings *s) {
    static const char *const keys[FAMILY_MARKERS] = {
        "image_start_id", "image_end_id", "slice_start_id", "slice_end_id", "newline_id"};
    for (size_t i = 0; i < FAMILY_MARKERS; i++) {
        fields_require(config, keys[i]);
        s->markers[i] = (uint32_t)fields_int(config, keys[i], 0, INT32_MAX, 0);
    }
    if (strcmp(fields_string(config, "mrope_mode", "canvas"), "canvas") != 0)
        fields_fail(config, "mrope_mode", "must be \"canvas\"");
}

static bool is_marker(const struct picture_settings *s, uint32_t token) {
    for (size_t i = 0; i < FAMILY_MARKERS; i++)
        if (s->markers[i] == token)
            return true;
    return false;
}

/* Step i of n spread over `length` cells. Ties fall as in torch.linspace, which works in float32
 * from the nearer end. */
static uint32_t stretch(uint32_t i, uint32_t n, uint32_t length) {
    if (n == 1)
        return 0;
    float last = (float)(length - 1), step = last / (float)(n - 1);
    return (uint32_t)rintf(i < n / 2 ? step * (float)i : last - step * (float)(n - 1 - i));
}

/* The index of the token that opens a span. */
static uint32_t opener(const struct prompt_span *span) {
    return span->start > 0 ? span->start - 1 : 0;
}

/* Places the token that closes `span`, unless the next span follows at once. */
static void close_span(struct placer *p, const struct prompt_span *span, struct cell cell) {
    bool last = span + 1 == p->prompt->spans + p->prompt->n_spans;
    placer_put(p, MIN(p->token + 1, last ? p->prompt->n_tokens : span[1].start), cell);
}

static void place_thumbnail(struct placer *p, const struct prompt_span *span, struct cell grid,
                            struct cell canvas) {
    /* <image> lies one step outside the corner, where there is room. */
    uint32_t back = p->next > 0 ? UINT32_MAX : 0;
    placer_put(p, span->start, (struct cell){back, back});
    for (uint32_t y = 0; y < grid.row; y++)
        for (uint32_t x = 0; x < grid.column; x++)
            placer_put(p, p->token + 1,
                       (struct cell){stretch(y, grid.row, canvas.row),
                                     stretch(x, grid.column, canvas.column)});
    close_span(p, span, canvas);
}

static void place_slices(struct placer *p, const struct prompt_span *span, struct cell grid,
                         struct cell canvas) {
    for (uint32_t y = 0; y < canvas.row; y += grid.row) {
        if (y > 0) /* the newline that ends the row above */
            placer_put(p, opener(span), (struct cell){y - 1, canvas.column});
        for (uint32_t x = 0; x < canvas.column; x += grid.column, span++) {
            placer_put(p, span->start, (struct cell){y, x});
            placer_tile(p, (struct cell){y, x}, grid);
            close_span(p, span, (struct cell){y + grid.row - 1, x + grid.column - 1});
        }
    }
}

static void place_picture(struct placer *p, const struct picture_settings *s,
                          const struct prompt_picture *picture, uint32_t limit) {
    const struct prompt_span *first = p->prompt->spans + picture->first_span;
    struct cell canvas = placer_grid(s, tiling_canvas(&picture->tiling));
    placer_text(p, opener(first));
    place_thumbnail(p, first, placer_grid(s, first->tile), canvas);
    if (picture->n_spans > 1)
        place_slices(p, first + 1, placer_grid(s, picture->tiling.tile), canvas);
    /* Such as the newline that a template puts between two parts. */
    while (p->token < limit && is_marker(s, p->prompt->tokens[p->token]))
        placer_put(p, p->token + 1, (struct cell){0});
    p->next += MAX(canvas.row, canvas.column) + 1;
}

void canvas_place(const struct picture_settings *s, struct prompt *prompt) {
    struct placer p = {.prompt = prompt};
    for (uint32_t i = 0; i < prompt->n_pictures; i++) {
        uint32_t limit = i + 1 < prompt->n_pictures
                             ? opener(&prompt->spans[prompt->pictures[i + 1].first_span])
                             : prompt->n_tokens;
        place_picture(&p, s, &prompt->pictures[i], limit);
    }
    placer_text(&p, prompt->n_tokens);
}
