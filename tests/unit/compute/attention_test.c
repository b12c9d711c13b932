/* Attention on awkward shapes. Outputs start as noise and are reported with their margins, so a
 * value that is not written, or one written where it should not be, is a difference too. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "tests/unit/compute/rig.h"

enum { MAX_SEQS = 160 };

static const uint32_t head_sizes[] = {64, 72, 128, 256};

struct attention_case {
    struct heads heads;
    bool paged, causal;
    uint32_t window, n_seqs;
    uint32_t q_len[MAX_SEQS], kv_len[MAX_SEQS];
    bool sharp; /* scores far apart, so that a running maximum often jumps */
};

/* A case's op, and the host's copy of its tables. */
struct setup {
    struct attention_op op;
    struct attention_seq seqs[MAX_SEQS];
    uint32_t rows, pages;
};

static uint32_t cache_row(const struct setup *s, uint32_t seq, uint32_t token) {
    uint64_t page = (uint32_t)s->seqs[seq].pages + token / KV_PAGE_TOKENS;
    return (uint32_t)((page * 7919 + 3) % s->pages) * KV_PAGE_TOKENS + token % KV_PAGE_TOKENS;
}

/* Scatters pages over the pool, and gives those behind the window a number far outside it. */
static uint32_t *page_table(const struct attention_case *c, const struct setup *s,
                            struct device *d) {
    uint32_t *table = xcalloc(s->pages, sizeof *table);
    for (uint32_t i = 0; i < c->n_seqs; i++)
        for (uint32_t token = 0; token < c->kv_len[i]; token += KV_PAGE_TOKENS) {
            bool behind =
                c->window && token + KV_PAGE_TOKENS + c->window <= c->kv_len[i] - c->q_len[i] + 1;
            table[(uint32_t)s->seqs[i].pages + token / KV_PAGE_TOKENS] =
                behind ? 1U << 26 : cache_row(s, i, token) / KV_PAGE_TOKENS;
        }
    uint32_t *copy = device_constant(d, table, s->pages * sizeof *table);
    free(table);
    return copy;
}

/* The rest of a sequence's last page holds whatever its last owner left. */
static void poison_page_ends(const struct attention_case *c, const struct setup *s,
                             struct device *d) {
    float *nans = xcalloc(s->op.v.stride, sizeof *nans);
    void *row = xcalloc(s->op.v.stride, sizeof(float));
    for (size_t i = 0; i < s->op.v.stride; i++)
        nans[i] = NAN;
    dtype_convert(row, d->act, nans, DTYPE_F32, s->op.v.stride);
    size_t bytes = s->op.k.cols * dtype_size(d->act);
    for (uint32_t i = 0; i < c->n_seqs; i++)
        if (c->kv_len[i] % KV_PAGE_TOKENS) {
            d->op->upload(d, tensor_row(s->op.k, cache_row(s, i, c->kv_len[i])), row, bytes);
            d->op->upload(d, tensor_row(s->op.v, cache_row(s, i, c->kv_len[i])), row, bytes);
        }
    free(row);
    free(nans);
}

static struct setup set_up(struct rig *rig, struct device *d, const struct attention_case *c) {
    struct setup s = {
        .op = {.heads = c->heads, .n_seqs = c->n_seqs, .causal = c->causal, .window = c->window}};
    for (uint32_t i = 0; i < c->n_seqs; i++) {
        s.seqs[i] = (struct attention_seq){s.rows, c->q_len[i], c->kv_len[i], (int32_t)s.pages};
        s.rows += c->q_len[i];
        s.pages += CEIL_DIV(c->kv_len[i], KV_PAGE_TOKENS);
        s.op.max_q_len = MAX(s.op.max_q_len, c->q_len[i]);
    }
    uint32_t q_width = c->heads.q * c->heads.dim, kv_width = c->heads.kv * c->heads.dim;
    uint32_t kv_rows = c->paged ? s.pages * KV_PAGE_TOKENS : s.rows;
    s.op.y = rig_tensor(rig, d->act, s.rows + 1, q_width + 8, 0.1F);
    s.op.q = rig_tensor(rig, d->act, s.rows, q_width + 2 * kv_width + 16, c->sharp ? 8 : 2);
    s.op.k = rig_tensor(rig, d->act, kv_rows, kv_width, 1);
    s.op.v = rig_tensor(rig, d->act, kv_rows, kv_width + 8, 1);
    if (c->heads.dim == 256 || c->heads.dim == 72)
        s.op.gate = rig_tensor(rig, d->act, s.rows, q_width + 24, 1);
    s.op.seqs = device_constant(d, s.seqs, c->n_seqs * sizeof *s.seqs);
    if (c->paged) {
        s.op.page_table = page_table(c, &s, d);
        poison_page_ends(c, &s, d);
    }
    return s;
}

static void run_attention(struct rig *rig, struct device *d, const void *params) {
    struct setup s = set_up(rig, d, params);
    d->op->attention(d, &s.op);
    rig_report(rig, s.op.y);
}

static void compare(rig_case *run, const struct attention_case *cases, size_t n) {
    for (size_t i = 0; i < n * COUNT_OF(head_sizes); i++) {
        struct attention_case c = cases[i / COUNT_OF(head_sizes)];
        c.heads.dim = head_sizes[i % COUNT_OF(head_sizes)];
        rig_compare(run, &c, false, "attention case %zu, head size %u", i / COUNT_OF(head_sizes),
                    c.heads.dim);
    }
}

static void test_in_towers(void **state) {
    (void)state;
    static const struct attention_case cases[] = {
        {{2, 2, 0}, false, false, 0, 5, {129, 4, 0, 64, 81}, {129, 4, 0, 64, 81}, false},
        {{1, 1, 0}, false, false, 0, 1, {256}, {256}, false},
        {{2, 2, 0}, false, false, 4, 2, {272, 18}, {272, 18}, false},
        {{4, 1, 0}, false, false, 0, 3, {1, 90, 1}, {1, 90, 1}, false},
        {{4, 2, 0}, false, false, 0, 2, {1, 1}, {1, 1}, false},
    };
    compare(run_attention, cases, COUNT_OF(cases));
}

static void test_in_prefill(void **state) {
    (void)state;
    static const struct attention_case cases[] = {
        {{6, 2, 0}, true, true, 0, 5, {50, 1, 0, 17, 2}, {50, 40, 0, 161, 17}, false},
        {{1, 1, 0}, true, true, 24, 3, {150, 16, 3}, {150, 99, 200}, false},
        {{16, 1, 0}, true, true, 130, 2, {9, 20}, {300, 131}, false},
        {{2, 1, 0}, true, true, 1, 1, {33}, {65}, false},
        {{6, 1, 0}, true, false, 0, 2, {40, 7}, {40, 190}, false},
    };
    compare(run_attention, cases, COUNT_OF(cases));
}

/* More than a card holds at once, which is what puts all of a block's warps to work. */
static void test_in_long_prefill(void **state) {
    (void)state;
    static const struct attention_case cases[] = {
        {{12, 2, 0}, true, true, 0, 3, {1100, 3, 333}, {1100, 900, 1000}, true},
        {{16, 1, 0}, true, true, 200, 2, {600, 290}, {700, 290}, false},
        {{8, 8, 0},
         false,
         false,
         0,
         6,
         {1024, 4, 700, 64, 900, 772},
         {1024, 4, 700, 64, 900, 772},
         true},
        {{12, 12, 0}, false, false, 0, 1, {1000}, {1000}, false},
        {{16, 16, 0}, false, false, 0, 4, {1024, 500, 8, 1024}, {1024, 500, 8, 1024}, true},
    };
    if (!rig_on_gpu())
        skip();
    compare(run_attention, cases, COUNT_OF(cases));
}

static struct attention_case decode_case(size_t index) {
    static const struct attention_case cases[] = {
        {{6, 2, 0}, true, true, 0, 7, {1, 1, 1, 0, 1, 1, 1}, {1, 16, 17, 0, 64, 65, 500}, false},
        {{16, 1, 0}, true, true, 0, 1, {1}, {2300}, false},
        {{20, 1, 0}, true, true, 100, 4, {1, 1, 1, 1}, {99, 100, 101, 777}, false},
    };
    if (index < COUNT_OF(cases))
        return cases[index];
    /* Enough sequences to be cut coarsely. */
    struct attention_case c = {
        .heads = {2, 2, 0}, .paged = true, .causal = true, .n_seqs = MAX_SEQS};
    for (uint32_t s = 0; s < MAX_SEQS; s++) {
        c.q_len[s] = 1;
        c.kv_len[s] = s % 80 ? 1 + s % 13 : 600 + s;
    }
    return c;
}

static void compare_decoding(rig_case *run) {
    struct attention_case cases[4];
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cases[i] = decode_case(i);
    compare(run, cases, COUNT_OF(cases));
}

static void test_in_decode(void **state) {
    (void)state;
    compare_decoding(run_attention);
}

static struct rope_store_op rope_for(struct rig *rig, struct device *d, const struct setup *s) {
    uint32_t dim = s->op.heads.dim;
    struct rope_store_op op = {
        .qkv = s->op.q,
        .k_cache = s->op.k,
        .v_cache = s->op.v,
        .heads = s->op.heads,
        .rope = {dim == 128 ? ROPE_PAIRS : ROPE_HALVES, dim == 256 ? 32 : dim / 2, NULL}};
    struct rotation rotations[64];
    struct position positions[MAX_SEQS];
    int32_t rows[MAX_SEQS];
    for (uint32_t i = 0; i < COUNT_OF(rotations); i++)
        rotations[i] = (struct rotation){powf(0.9F, (float)i), i % 3};
    for (uint32_t i = 0; i < s->op.n_seqs; i++)
        if (s->seqs[i].q_len) {
            uint32_t last = s->seqs[i].kv_len - 1;
            positions[s->seqs[i].q_start] = (struct position){{last, last + 3, i}};
            rows[s->seqs[i].q_start] = (int32_t)cache_row(s, i, last);
        }
    op.rope.rotations = device_constant(d, rotations, sizeof rotations);
    op.positions = device_constant(d, positions, s->rows * sizeof *positions);
    op.cache_rows = device_constant(d, rows, s->rows * sizeof *rows);
    if (dim == 256 || dim == 72) {
        op.q_norm = (struct norm){NORM_RMS, 0.5F, .gain = rig_tensor(rig, DTYPE_F32, 1, dim, 1)};
        op.k_norm = (struct norm){NORM_RMS, 0.1F, .gain = rig_tensor(rig, DTYPE_F32, 1, dim, 1)};
    }
    return op;
}

static void run_with_rope(struct rig *rig, struct device *d, const void *params) {
    struct setup s = set_up(rig, d, params);
    struct rope_store_op rope = rope_for(rig, d, &s);
    if (d->op->rope_attention) {
        d->op->rope_attention(d, &rope, &s.op);
    } else {
        d->op->rope_store(d, &rope);
        d->op->attention(d, &s.op);
    }
    rig_report_norms(rig, s.op.y);
    for (uint32_t i = 0; i < s.op.n_seqs; i++)
        if (s.seqs[i].q_len) {
            rig_report(rig, tensor_rows(s.op.k, cache_row(&s, i, s.seqs[i].kv_len - 1), 1));
            rig_report(rig, tensor_rows(s.op.v, cache_row(&s, i, s.seqs[i].kv_len - 1), 1));
        }
}

static void test_decode_with_its_rope(void **state) {
    (void)state;
    if (!rig_on_gpu())
        skip();
    compare_decoding(run_with_rope);
}

/* Each sequence again on its own, a few tokens at a time, must give the bits that the batch gave.
 */
static void run_alone(struct rig *rig, struct device *d, const void *params) {
    static const uint32_t chunks[] = {64, 1, 127, 5};
    const struct attention_case *c = params;
    struct setup s = set_up(rig, d, c);
    if (rig_is_oracle(rig)) {
        rig_report_value(rig, 0);
        return;
    }
    d->deterministic = true;
    d->decoding = s.op.max_q_len == 1;
    size_t bytes = tensor_bytes(s.op.y);
    char *together = xmalloc(bytes), *alone = xmalloc(bytes);
    d->op->clear(d, s.op.y);
    d->op->attention(d, &s.op);
    rig_read(d, together, s.op.y.data, bytes);
    d->op->clear(d, s.op.y);
    s.op.n_seqs = 1;
    for (uint32_t i = 0, turn = 0; i < c->n_seqs; i++)
        for (uint32_t done = 0; done < c->q_len[i]; done += s.op.max_q_len) {
            struct attention_seq chunk = s.seqs[i];
            uint32_t most = c->paged ? chunks[turn++ % COUNT_OF(chunks)] : chunk.q_len;
            s.op.max_q_len = chunk.q_len = MIN(most, c->q_len[i] - done);
            chunk.q_start += done;
            chunk.kv_len -= c->q_len[i] - done - chunk.q_len;
            s.op.seqs = device_constant(d, &chunk, sizeof chunk);
            d->op->attention(d, &s.op);
        }
    rig_read(d, alone, s.op.y.data, bytes);
    float different = 0;
    for (size_t i = 0; i < bytes; i++)
        different += (float)(together[i] != alone[i]);
    rig_report_value(rig, different);
    free(together);
    free(alone);
}

static void test_bits_do_not_depend_on_the_batch(void **state) {
    (void)state;
    uint32_t n = rig_on_gpu() ? 8 : 1;
    struct attention_case cases[] = {
        {{2 * n, 1, 0}, true, true, 0, 3, {400, 3, 70}, {400, 300, 262}, true},
        {{3 * n, n, 0}, true, true, 90, 2, {300, 200}, {300, 500}, false},
        {{2 * n, 2 * n, 0}, false, false, 0, 4, {260, 4, 132, 300}, {260, 4, 132, 300}, false},
        decode_case(3),
    };
    cases[3].kv_len[1] = 5000;
    compare(run_alone, cases, COUNT_OF(cases));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_in_decode),
        cmocka_unit_test(test_decode_with_its_rope),
        cmocka_unit_test(test_in_towers),
        cmocka_unit_test(test_in_prefill),
        cmocka_unit_test(test_in_long_prefill),
        cmocka_unit_test(test_bits_do_not_depend_on_the_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
