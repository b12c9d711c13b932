/* Where each patch of a batch comes from. */
#include "encoder/pass.h"

static uint32_t most_tiles(const struct pass *p) {
    const struct tower *t = p->tower;
    return p->max_patches / (t->tile_size ? t->tile_patches : tower_fold(t) * tower_fold(t));
}

struct pass_inputs pass_inputs_new(const struct pass *p, bool host) {
    const struct tower *t = p->tower;
    void *(*alloc)(struct device *, size_t) = host ? device_alloc_host : device_alloc;
    size_t pixels = t->tile_size ? (size_t)most_tiles(p) * t->tile_size * t->tile_size
                                 : (size_t)p->max_patches * t->patchify.size * t->patchify.size;
    struct pass_inputs in;
    in.pixels = alloc(t->dev, 3 * pixels);
    in.patches = alloc(t->dev, p->max_patches * sizeof *in.patches);
    in.positions = alloc(t->dev, p->max_patches * sizeof *in.positions);
    in.seqs = alloc(t->dev, most_tiles(p) * sizeof *in.seqs);
    in.joined_seqs = alloc(t->dev, most_tiles(p) * sizeof *in.joined_seqs);
    return in;
}

static float table_place(const struct tower *t, uint32_t i, uint32_t n) {
    uint32_t side = t->patchify.side;
    if (t->lookup == LOOKUP_STRETCHED)
        return (float)(i * (side - 1)) / (float)MAX(n - 1, 1);
    uint32_t entry = i * side / n;
    return (float)entry;
}

/* Squares of tower_fold patches a side go row by row; so do the smaller squares of an early merge
 * inside each, and the patches inside those. */
static void lay_out(const struct tower *t, const struct tile *tile, uint32_t offset,
                    struct patch *patch, struct position *position) {
    uint32_t size = t->patchify.size, rows = tile->height / size, cols = tile->width / size;
    uint32_t outer = tower_fold(t), inner = t->early_fold, pitch = 3 * tile->width;
    for (uint32_t square = 0; square < rows / outer * (cols / outer); square++) {
        uint32_t top = square / (cols / outer) * outer, left = square % (cols / outer) * outer;
        for (uint32_t cell = 0; cell < t->fold * t->fold; cell++)
            for (uint32_t i = 0; i < inner * inner; i++) {
                uint32_t y = top + cell / t->fold * inner + i / inner;
                uint32_t x = left + cell % t->fold * inner + i % inner;
                *patch++ = (struct patch){offset + (y * pitch + 3 * x) * size, pitch,
                                          table_place(t, y, rows), table_place(t, x, cols)};
                *position++ = (struct position){{0, y, x}};
            }
    }
}

void pass_load(struct pass *p, const struct pass_inputs *staging, const struct tile *tiles,
               uint32_t n) {
    const struct tower *t = p->tower;
    struct device *d = t->dev;
    uint32_t offset = 0, at = 0, joined = t->early_fold * t->early_fold;
    p->longest = 0;
    for (uint32_t i = 0; i < n; i++) {
        const struct tile *tile = &tiles[i];
        uint32_t bytes = 3 * tile->width * tile->height;
        uint32_t patches = tile->width / t->patchify.size * (tile->height / t->patchify.size);
        memcpy(staging->pixels + offset, tile->pixels, bytes);
        d->op->upload(d, p->inputs.pixels + offset, staging->pixels + offset, bytes);
        lay_out(t, tile, offset, staging->patches + at, staging->positions + at);
        staging->seqs[i] = (struct attention_seq){at, patches, patches, 0};
        staging->joined_seqs[i] =
            (struct attention_seq){at / joined, patches / joined, patches / joined, 0};
        p->longest = MAX(p->longest, patches);
        offset += bytes;
        at += patches;
    }
    p->n_patches = at;
    p->n_tiles = n;
    d->op->upload(d, p->inputs.patches, staging->patches, at * sizeof *staging->patches);
    d->op->upload(d, p->inputs.seqs, staging->seqs, n * sizeof *staging->seqs);
    if (t->rope.pairs)
        d->op->upload(d, p->inputs.positions, staging->positions, at * sizeof *staging->positions);
    if (joined > 1)
        d->op->upload(d, p->inputs.joined_seqs, staging->joined_seqs, n * sizeof *staging->seqs);
}
