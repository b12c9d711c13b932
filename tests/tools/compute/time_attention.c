/* time_attention CASE...: the microseconds that attention takes on a GPU, a line for each case.
 * A case is KIND:HEADS:KV_HEADS:HEAD_SIZE:SEQUENCES:QUERIES:KEYS, and its kind is `tile` (no cache,
 * not causal), `prompt` (causal, over scattered pages) or `token` (the same with its rope_store).
 * Keys are rotated through more memory than any cache holds. Run it from a bin folder. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "lib/compute/device.h"

enum { POOL_MEBI_VALUES = 2048, REPLAYS = 7, PAIRS = 32 };

struct shape {
    char kind[8];
    struct heads heads;
    uint32_t seqs, queries, keys;
};

struct timer {
    struct device *dev;
    struct tensor cache, tokens; /* pools that every case takes views of */
    struct attention_op op;
    struct rope_store_op rope; /* with no qkv, there is none */
};

static struct tensor fill(struct device *d, struct tensor t) {
    if (t.data)
        d->op->fill_random(d, &(struct random_op){t, t.rows, 0, t.cols, 0, 1});
    return t;
}

/* The index-th matrix of this shape in a pool, wrapping around. */
static struct tensor view(struct tensor pool, uint32_t rows, uint32_t cols, uint32_t index) {
    struct tensor t = tensor_reshape(pool, rows, cols);
    size_t count = tensor_bytes(pool) / MAX(tensor_bytes(t), 1);
    return tensor_rows(t, (uint32_t)(index % MAX(count, 1)) * rows, rows);
}

static bool read_shape(const char *text, struct shape *s) {
    int length = 0;
    if (sscanf(text, "%7[a-z]%n", s->kind, &length) != 1)
        return false;
    char *at = (char *)text + length;
    uint32_t *fields[] = {&s->heads.q, &s->heads.kv, &s->heads.dim,
                          &s->seqs,    &s->queries,  &s->keys};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (*at != ':' || !(*fields[i] = (uint32_t)strtoul(at + 1, &at, 10)))
            return false;
    double room = POOL_MEBI_VALUES * 1048576.0 / s->seqs / s->heads.dim;
    bool known = (!strcmp(s->kind, "tile") && s->queries == s->keys) ||
                 (!strcmp(s->kind, "prompt") && s->queries <= s->keys) ||
                 (!strcmp(s->kind, "token") && s->queries == 1);
    return known && !*at && s->heads.q % s->heads.kv == 0 &&
           2.0 * (s->keys + KV_PAGE_TOKENS) * s->heads.kv <= room &&
           32.0 * s->queries * s->heads.q <= room;
}

/* As in Qwen3.5: normalised heads, of which 64 values turn. */
static void add_rope(struct timer *t, const struct shape *s, const int32_t *cache_rows) {
    struct device *d = t->dev;
    struct norm norm = {NORM_RMS, 1e-6F,
                        .gain = fill(d, device_tensor(d, DTYPE_F32, 1, s->heads.dim))};
    t->rope = (struct rope_store_op){
        .qkv = t->op.q,
        .heads = s->heads,
        .rope = {ROPE_HALVES, PAIRS, device_alloc(d, PAIRS * sizeof(struct rotation))},
        .q_norm = norm,
        .k_norm = norm,
        .positions = device_alloc(d, s->seqs * sizeof(struct position)),
        .cache_rows = device_constant(d, cache_rows, s->seqs * sizeof *cache_rows)};
}

static void set_up(struct timer *t, const struct shape *s) {
    uint32_t each = CEIL_DIV(s->keys, KV_PAGE_TOKENS), pages = s->seqs * each;
    uint32_t width = s->heads.q * s->heads.dim, kv_width = s->heads.kv * s->heads.dim;
    struct attention_seq *seqs = xcalloc(s->seqs, sizeof *seqs);
    int32_t *last_rows = xcalloc(s->seqs, sizeof *last_rows);
    uint32_t *table = xcalloc(pages, sizeof *table);
    for (uint32_t p = 0; p < pages; p++)
        table[p] = (uint32_t)(p * UINT64_C(7919) % pages);
    for (uint32_t i = 0; i < s->seqs; i++) {
        seqs[i] = (struct attention_seq){i * s->queries, s->queries, s->keys, (int32_t)(i * each)};
        last_rows[i] =
            (int32_t)(table[(i + 1) * each - 1] * KV_PAGE_TOKENS + (s->keys - 1) % KV_PAGE_TOKENS);
    }
    struct tensor all = view(t->tokens, s->seqs * s->queries, 2 * (width + kv_width), 0);
    fill(t->dev, all);
    t->rope.qkv.data = NULL;
    t->op = (struct attention_op){.y = tensor_cols(all, all.cols - width, width),
                                  .q = all,
                                  .k = tensor_cols(all, width, kv_width),
                                  .v = tensor_cols(all, width + kv_width, kv_width),
                                  .heads = s->heads,
                                  .seqs = device_constant(t->dev, seqs, s->seqs * sizeof *seqs),
                                  .n_seqs = s->seqs,
                                  .max_q_len = s->queries,
                                  .causal = strcmp(s->kind, "tile") != 0};
    if (t->op.causal) {
        t->op.page_table = device_constant(t->dev, table, pages * sizeof *table);
        t->op.k.rows = pages * KV_PAGE_TOKENS;
    }
    if (!strcmp(s->kind, "token"))
        add_rope(t, s, last_rows);
    free(seqs);
    free(last_rows);
    free(table);
}

static void queue(struct timer *t, uint32_t round) {
    if (t->op.page_table) {
        t->rope.k_cache = t->op.k = view(t->cache, t->op.k.rows, t->op.k.cols, 2 * round);
        t->rope.v_cache = t->op.v = view(t->cache, t->op.k.rows, t->op.k.cols, 2 * round + 1);
    }
    if (t->rope.qkv.data)
        t->dev->op->rope_attention(t->dev, &t->rope, &t->op);
    else
        t->dev->op->attention(t->dev, &t->op);
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median of several replays of a graph that is long enough to hide its launch. */
static enum status measure(struct timer *t, const struct shape *s, struct error *err) {
    struct device *d = t->dev;
    double work = (double)s->seqs * s->keys * s->heads.q * s->heads.dim * MAX(s->queries, 32);
    uint32_t rounds = (uint32_t)MIN(MAX(3e11 / work, 10), 200);
    set_up(t, s);
    TRY(device_status(d, err));
    queue(t, 0);
    d->op->record_begin(d);
    for (uint32_t round = 0; round < rounds; round++)
        queue(t, round);
    struct graph *graph = d->op->record_end(d);
    TRY(device_finish(d, err));
    double times[REPLAYS];
    for (int i = 0; i < REPLAYS; i++) {
        uint64_t start = clock_ns();
        d->op->replay(d, graph);
        TRY(device_finish(d, err));
        times[i] = clock_seconds(clock_ns() - start) / rounds;
    }
    qsort(times, REPLAYS, sizeof *times, by_size);
    printf("%.2f\n", times[REPLAYS / 2] * 1e6);
    return ST_OK;
}

static enum status time_cases(struct device *d, char **cases, struct error *err) {
    struct timer t = {.dev = d,
                      .cache = fill(d, device_tensor(d, d->act, POOL_MEBI_VALUES, 1 << 20)),
                      .tokens = device_tensor(d, d->act, POOL_MEBI_VALUES / 8, 1 << 20)};
    for (struct shape s; *cases; cases++) {
        if (!read_shape(*cases, &s))
            return error_set(err, ST_INVALID, "'%s' is no case, or is too large", *cases);
        TRY(device_check_head_dim(d, s.heads.dim, err));
        TRY(measure(&t, &s, err));
    }
    return ST_OK;
}

int main(int argc, char **argv) {
    struct error err;
    struct device *d = device_open(&(struct device_options){.device = DEVICE_CUDA}, NULL, &err);
    bool failed = !d || time_cases(d, argv + MIN(argc, 1), &err) != ST_OK;
    if (failed)
        fprintf(stderr, "%s\n", err.text);
    device_close(d);
    return failed;
}
