/* positions.h: giving a prompt's tokens their three positions, from first to last. One thread. */
#pragma once

#include "router/prompt/family.h"

/* Starts with the prompt, whose `positions` are allocated, and the rest 0. */
struct placer {
    struct prompt *prompt;
    uint32_t token; /* the first with no position yet */
    uint32_t next;  /* the position of whatever comes next: text, or a picture's corner */
};

/* Steps down and across from a picture's corner. */
struct cell {
    uint32_t row, column;
};

/* A tile's size in tokens. */
static inline struct cell placer_grid(const struct picture_settings *s, struct image_size tile) {
    return (struct cell){tile.height / s->patch / s->fold, tile.width / s->patch / s->fold};
}

/* Puts the tokens before `end`, if any are left, in one cell of the current picture. */
static inline void placer_put(struct placer *p, uint32_t end, struct cell cell) {
    for (; p->token < end; p->token++) {
        uint32_t *planes = p->prompt->positions + (size_t)3 * p->token;
        planes[0] = p->next;
        planes[1] = p->next + cell.row;
        planes[2] = p->next + cell.column;
    }
}

/* Numbers the tokens before `end` as text. */
static inline void placer_text(struct placer *p, uint32_t end) {
    for (; p->token < end; p->next++)
        placer_put(p, p->token + 1, (struct cell){0});
}

/* Lays the next tokens row by row over a grid that starts at `corner`. */
static inline void placer_tile(struct placer *p, struct cell corner, struct cell grid) {
    for (uint32_t y = 0; y < grid.row; y++)
        for (uint32_t x = 0; x < grid.column; x++)
            placer_put(p, p->token + 1, (struct cell){corner.row + y, corner.column + x});
}
