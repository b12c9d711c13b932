/* shard.h: which part of a model's heads, widths and vocabulary one rank holds. Pure arithmetic. */
#pragma once

#include "lib/compute/weights.h"

/* Entries [first, first + n) of `total`. */
struct shard {
    uint32_t first, n, total;
};

/* What decides the degrees that a model can be split into. A count of 0 asks nothing. */
struct shard_limits {
    uint32_t q_heads, kv_heads; /* of attention */
    uint32_t v_heads, k_heads;  /* of DeltaNet */
    uint32_t narrowest_mlp, vocab;
    uint32_t head_dim, grain; /* every cut of a matrix is at a multiple of the grain */
};

/* Fails, naming the degrees that work, unless the model splits `size` ways. */
enum status shard_check(const struct shard_limits *limits, uint32_t size, struct error *err);

/* Heads divide evenly; if there are fewer than ranks, neighbouring ranks hold the same one. */
struct shard shard_heads(const struct group *g, uint32_t total);
/* In whole grains, as evenly as they go. */
struct shard shard_width(const struct group *g, uint32_t total, uint32_t grain);
/* Every rank but the last holds shard_vocab_stride tokens. */
struct shard shard_vocab(const struct group *g, uint32_t total);
uint32_t shard_vocab_stride(uint32_t size, uint32_t total);

/* The same entries, counted in values. */
static inline struct shard shard_scale(struct shard s, uint32_t values_each) {
    return (struct shard){s.first * values_each, s.n * values_each, s.total * values_each};
}

/* The shard's rows of a stored matrix that is `cols` wide, and its columns of one `rows` high. */
struct cut cut_rows(struct shard s, uint32_t cols);
struct cut cut_cols(uint32_t rows, struct shard s);
