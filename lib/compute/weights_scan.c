#include "lib/compute/weights_scan.h"

#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/cpu/team.h"

enum {
    BATCH_BYTES = 32 << 20,
    PIECE_BYTES = 512 << 10,
    MAX_PIECES = 1024,
    MAX_THREADS = 16,
    LANES = 16, /* the compiler vectorises loops of a known length */
    RUN = 4 * LANES,
};

/* Some rows of a part: one thread's task. */
struct piece {
    const char *name;
    struct tensor rows;
    bool has_nan;
};

struct weights_scan {
    struct team *team;
    const char *found;
    uint32_t n_pieces;
    size_t batch_bytes;
    struct piece pieces[MAX_PIECES];
};

/* With its sign set, NaN is the largest byte. */
static bool has_nan(const uint8_t *bytes, size_t n) {
    uint8_t lanes[LANES] = {0}, top = 0;
    size_t done = 0;
    for (; done + RUN <= n; done += RUN)
#pragma GCC unroll 4
        for (size_t at = 0; at < RUN; at += LANES)
            for (size_t i = 0; i < LANES; i++)
                lanes[i] = MAX(lanes[i], (uint8_t)(bytes[done + at + i] | 0x80));
    for (size_t i = 0; i < LANES; i++)
        top = MAX(top, lanes[i]);
    for (; done < n; done++)
        top = MAX(top, (uint8_t)(bytes[done] | 0x80));
    return top == 0xFF;
}

static void scan_piece(const void *context, uint32_t index) {
    struct piece *piece = (struct piece *)context + index;
    struct tensor t = piece->rows;
    size_t run = t.cols == t.stride ? t.rows : 1;
    bool found = false;
    for (size_t r = 0; r < t.rows; r += run)
        found |= has_nan(tensor_row(t, r), run * t.cols);
    piece->has_nan = found;
}

static void flush(struct weights_scan *s) {
    team_run(s->team, scan_piece, s->pieces, s->n_pieces, s->batch_bytes);
    for (uint32_t i = 0; i < s->n_pieces && !s->found; i++)
        if (s->pieces[i].has_nan)
            s->found = s->pieces[i].name;
    s->n_pieces = 0;
    s->batch_bytes = 0;
}

struct weights_scan *weights_scan_open(uint32_t processes) {
    struct weights_scan *s = xcalloc(1, sizeof *s);
    s->team = team_new(MIN(team_cores(processes), (uint32_t)MAX_THREADS));
    return s;
}

void weights_scan_add(struct weights_scan *s, const char *name, struct tensor part) {
    uint32_t each = CEIL_DIV((uint32_t)PIECE_BYTES, MAX(part.cols, 1));
    for (uint32_t first = 0, n; first < part.rows && !s->found; first += n) {
        n = MIN(each, part.rows - first);
        s->pieces[s->n_pieces++] = (struct piece){name, .rows = tensor_rows(part, first, n)};
        s->batch_bytes += (size_t)n * part.cols;
        if (s->n_pieces == MAX_PIECES || s->batch_bytes >= BATCH_BYTES)
            flush(s);
    }
}

const char *weights_scan_close(struct weights_scan *s) {
    if (!s)
        return NULL;
    flush(s);
    const char *found = s->found;
    team_free(s->team);
    free(s);
    return found;
}
