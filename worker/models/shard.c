#include "worker/models/shard.h"

#include "lib/base/buf.h"

static bool heads_split(uint32_t own, uint32_t shared, uint32_t size) {
    return own % size == 0 && (shared % size == 0 || size % shared == 0);
}

static bool heads_fit_grain(const struct shard_limits *l, uint32_t heads, uint32_t size) {
    return CEIL_DIV(heads, size) * l->head_dim % l->grain == 0;
}

static bool splits(const struct shard_limits *l, uint32_t size) {
    return heads_split(l->q_heads, l->kv_heads, size) && heads_fit_grain(l, l->q_heads, size) &&
           heads_fit_grain(l, l->kv_heads, size) && heads_split(l->v_heads, l->k_heads, size) &&
           l->narrowest_mlp / l->grain >= size &&
           (size - 1) * shard_vocab_stride(size, l->vocab) < l->vocab;
}

enum status shard_check(const struct shard_limits *limits, uint32_t size, struct error *err) {
    if (splits(limits, size))
        return ST_OK;
    struct buf degrees = {0};
    buf_puts(&degrees, "1");
    for (uint32_t n = 2; n <= MAX_RANKS; n++)
        if (splits(limits, n))
            buf_printf(&degrees, ", %u", n);
    error_set(
        err, ST_INVALID,
        "this model's heads and widths do not split %u ways%s; --tensor-parallel-size can be %s",
        size, limits->grain == SCALE_BLOCK ? " between its FP8 blocks" : "", degrees.data);
    buf_free(&degrees);
    return ST_INVALID;
}

struct shard shard_heads(const struct group *g, uint32_t total) {
    return (struct shard){g->rank * total / g->size, CEIL_DIV(total, g->size), total};
}

struct shard shard_width(const struct group *g, uint32_t total, uint32_t grain) {
    uint32_t first = total / grain * g->rank / g->size,
             end = total / grain * (g->rank + 1) / g->size;
    return (struct shard){first * grain, (end - first) * grain, total};
}

uint32_t shard_vocab_stride(uint32_t size, uint32_t total) {
    return ROUND_UP(CEIL_DIV(total, size), 8);
}

struct shard shard_vocab(const struct group *g, uint32_t total) {
    uint32_t stride = shard_vocab_stride(g->size, total), first = g->rank * stride;
    return (struct shard){first, MIN(stride, total - first), total};
}

struct cut cut_rows(struct shard s, uint32_t cols) {
    return (struct cut){{2, {s.total, cols}}, .cols = cols, .first_row = s.first};
}

struct cut cut_cols(uint32_t rows, struct shard s) {
    return (struct cut){{2, {rows, s.total}}, .cols = s.total, .first_col = s.first};
}
