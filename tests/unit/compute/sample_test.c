/* Sampling on the device under test, against answers worked out by hand or by sorting. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/compute/sampling_math.h"
#include "tests/unit/compute/rig.h"

enum { SLOT = 1, SLOTS = 3 };

static const struct sampling greedy = {.top_p = 1, .repetition_penalty = 1};

struct bench {
    struct device *dev;
    struct sampler_state state;
    const float *logits;
    const uint32_t *mask; /* or NULL */
};

static struct bench bench_open(const float *logits, uint32_t vocab) {
    struct bench b = {rig_open_subject(), {.vocab = vocab}, logits, NULL};
    b.state.last_token = device_alloc(b.dev, SLOTS * sizeof(int32_t));
    b.state.counts = device_alloc(b.dev, sizeof(uint32_t) * SLOTS * vocab);
    return b;
}

/* Samples the bench's logits n times, at token indices 0..n. The first row uses SLOT. */
static void sample(struct bench *b, struct sampling settings, const struct token_bias *biases,
                   uint32_t n_biases, struct sampled *out, uint32_t n) {
    struct device *d = b->dev;
    struct sample_op op = {.state = b->state};
    op.out = device_alloc(d, n * sizeof *out);
    op.logits = device_tensor(d, DTYPE_F32, n, b->state.vocab);
    op.scratch = device_tensor(d, DTYPE_F32, n, b->state.vocab);
    op.biases = n_biases ? device_constant(d, biases, n_biases * sizeof *biases) : NULL;
    if (b->mask) { /* after one that bans everything */
        size_t words = mask_words(b->state.vocab);
        uint32_t *masks = device_alloc(d, 2 * words * sizeof *masks);
        d->op->upload(d, masks + words, b->mask, words * sizeof *masks);
        op.masks = masks;
    }
    if (n > 1)
        op.state.last_token = device_alloc(d, (SLOT + n) * sizeof(int32_t));
    struct sample_row *rows = xcalloc(n, sizeof *rows);
    for (uint32_t i = 0; i < n; i++) {
        rows[i] =
            (struct sample_row){settings, (int32_t)(SLOT + i), i, 0, n_biases, b->mask ? 2 : 0};
        d->op->upload(d, tensor_row(op.logits, i), b->logits, b->state.vocab * sizeof(float));
    }
    op.rows = device_constant(d, rows, n * sizeof *rows);
    free(rows);
    d->op->sample(d, &op);
    rig_read(d, out, op.out, n * sizeof *out);
}

static struct sampled sample_one(struct bench *b, struct sampling settings) {
    struct sampled out;
    sample(b, settings, NULL, 0, &out, 1);
    return out;
}

/* Returns the first token as the device resolved it. */
static int32_t feed(struct bench *b, const int32_t *tokens, uint32_t n, uint32_t n_prompt,
                    bool reset) {
    struct feed_seq seqs[] = {{0}, {SLOT, 0, n, n_prompt, true, reset}};
    int32_t *on_device = device_constant(b->dev, tokens, n * sizeof *tokens), first;
    b->dev->op->feed(b->dev,
                     &(struct feed_op){on_device, device_constant(b->dev, seqs, sizeof seqs),
                                       COUNT_OF(seqs), b->state});
    rig_read(b->dev, &first, on_device, sizeof first);
    return first;
}

static void test_greedy_biases_and_logprobs(void **state) {
    (void)state;
    struct bench b = bench_open((float[]){logf(0.1F), logf(0.4F), logf(0.1F), logf(0.4F), -200}, 5);
    struct sampling s = greedy;
    s.logprobs = true;
    s.top_logprobs = 4;
    assert_int_equal(sample_one(&b, s).token, 1);

    struct sampled out;
    sample(&b, s, (struct token_bias[]){{1, -INFINITY}, {2, 1.5F}}, 2, &out, 1);
    assert_int_equal(out.token, 2);
    assert_false(out.broken);
    assert_true(fabsf(out.logprob - logf(0.1F)) <= 1e-5F); /* the model's own, without the bias */
    assert_memory_equal(out.top_tokens, ((int32_t[]){1, 3, 0, 2}), 4 * sizeof(int32_t));
    assert_true(fabsf(out.top_logprobs[1] - logf(0.4F)) <= 1e-5F);
    assert_int_equal(feed(&b, (int32_t[]){TOKEN_LAST_SAMPLED}, 1, 0, false), 2);
    device_close(b.dev);
}

static void test_penalties(void **state) {
    (void)state;
    struct bench b = bench_open((float[]){4, 3.9F, 3.8F, 3, -1}, 5);
    feed(&b, (int32_t[]){0, 0, 1, 1, 1, 2}, 6, 2,
         true); /* 0 is prompt; 1 thrice and 2 once are not */
    struct sampling s = greedy;
    s.presence_penalty = s.frequency_penalty = 2;
    assert_int_equal(sample_one(&b, s).token, 0);
    s = greedy;
    s.presence_penalty = -0.11F;
    assert_int_equal(sample_one(&b, s).token, 1);
    s = greedy;
    s.frequency_penalty = -0.03F;
    assert_int_equal(sample_one(&b, s).token, 0);
    s.frequency_penalty = -0.04F;
    assert_int_equal(sample_one(&b, s).token, 1);
    s = greedy;
    s.repetition_penalty = 1.3F;
    assert_int_equal(sample_one(&b, s).token, 0);
    s.repetition_penalty = 1.4F;
    assert_int_equal(sample_one(&b, s).token, 3);
    feed(&b, (int32_t[]){0}, 1, 1, true); /* the slot's next sequence starts afresh */
    assert_int_equal(sample_one(&b, s).token, 1);

    b.logits = (float[]){-1, -1.3F, -5, -5, -5}; /* a negative logit is multiplied */
    assert_int_equal(sample_one(&b, s).token, 1);
    device_close(b.dev);
}

static void test_broken_logits_give_a_valid_token(void **state) {
    (void)state;
    const float cases[][3] = {
        {1, NAN, 2}, {NAN, NAN, NAN}, {0, INFINITY, 1}, {-INFINITY, -INFINITY, -INFINITY}};
    struct sampling s = {1, 2, 0.5F, 0, 1, .logprobs = true, .top_logprobs = 3};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct bench b = bench_open(cases[i], 3);
        struct sampled out = sample_one(&b, s);
        assert_true(out.broken);
        assert_in_range(out.token, 0, 2);
        device_close(b.dev);
    }
}

static void test_tokens_follow_the_tempered_distribution(void **state) {
    (void)state;
    enum { DRAWS = 4000 };
    static const double shares[] = {0.5, 0.05, 0.3, 0.15};
    float logits[COUNT_OF(shares)];
    for (size_t t = 0; t < COUNT_OF(shares); t++)
        logits[t] = (float)(0.7 * log(shares[t]));
    struct bench b = bench_open(logits, COUNT_OF(shares));
    struct sampled *out = xcalloc(DRAWS, sizeof *out);
    sample(&b, (struct sampling){0.7F, 0, 1, 0, 1, .seed = 11}, NULL, 0, out, DRAWS);
    for (size_t t = 0; t < COUNT_OF(shares); t++) {
        double seen = 0;
        for (size_t i = 0; i < DRAWS; i++)
            seen += out[i].token == (int32_t)t;
        assert_true(fabs(seen - DRAWS * shares[t]) <=
                    4 * sqrt(DRAWS * shares[t] * (1 - shares[t])));
    }
    free(out);
    device_close(b.dev);
}

struct entry {
    float logit;
    int32_t token;
};

static int by_logit(const void *a, const void *b) {
    const struct entry *x = a, *y = b;
    return x->logit != y->logit ? (x->logit < y->logit ? 1 : -1) : x->token - y->token;
}

/* How many of the sorted entries the settings keep, as transformers' warpers count them. */
static uint32_t kept(const struct entry *sorted, uint32_t n, const struct sampling *s) {
    n = s->top_k ? MIN(n, s->top_k) : n;
    double total = 0, sum = 0;
    for (uint32_t i = 0; i < n; i++)
        total += exp((sorted[i].logit - sorted[0].logit) / (double)s->temperature);
    for (uint32_t i = 0; i < n; i++) {
        double weight = exp((sorted[i].logit - sorted[0].logit) / (double)s->temperature);
        if (sum >= s->top_p * total || weight < s->min_p)
            return i;
        sum += weight;
    }
    return n;
}

static int32_t expected_token(const struct entry *sorted, uint32_t n,
                              const struct sample_row *row) {
    int32_t token = -1;
    double best = -INFINITY;
    for (uint32_t i = 0; i < n; i++) {
        double value = sorted[i].logit / (double)row->sampling.temperature +
                       sampling_noise(row, (uint32_t)sorted[i].token);
        token = value > best ? sorted[i].token : token;
        best = fmax(best, value);
    }
    return token;
}

/* With a stride above 1, a mask allows only every so many tokens. */
static void check_cuts(uint32_t stride) {
    enum { DRAWS = 24 };
    static const struct sampling settings[] = {
        {.temperature = 1, .top_p = 1},
        {.temperature = 1, .top_k = 1, .top_p = 1},
        {.temperature = 2, .top_k = 3, .top_p = 1},
        {.temperature = 1, .top_k = 1 << 30, .top_p = 0.3F},
        {.temperature = 0.5F, .top_p = 1e-6F},
        {.temperature = 0.01F, .top_p = 0.9F},
        {.temperature = 1.5F, .top_p = 1, .min_p = 0.9F},
        {.temperature = 1, .top_p = 1, .min_p = 1},
        {.temperature = 0.8F, .top_k = 40, .top_p = 0.2F, .min_p = 0.05F},
        {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
        {.temperature = 3, .top_k = 3000, .top_p = 0.5F},
        {.temperature = 1, .top_p = 0.9F},
    };
    const uint32_t vocab = rig_on_gpu() ? 262139 : 20011;
    float *logits = xcalloc(vocab, sizeof *logits);
    struct entry *sorted = xcalloc(vocab, sizeof *sorted);
    uint32_t *mask = xcalloc(mask_words(vocab), sizeof *mask), allowed = 0;
    for (uint32_t t = 0; t < vocab; t++)
        logits[t] = rng_uniform(1, t, 0, 2) + rng_uniform(2, t, 0, 2) + rng_uniform(3, t, 0, 2);
    for (uint32_t t = (vocab - 1) % stride; t < vocab; t += stride) {
        mask[t / 32] |= 1U << t % 32;
        sorted[allowed++] = (struct entry){logits[t], (int32_t)t};
    }
    qsort(sorted, allowed, sizeof *sorted, by_logit);
    struct bench b = bench_open(logits, vocab);
    b.mask = stride > 1 ? mask : NULL;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        struct sample_row row = {.sampling = settings[i]};
        row.sampling.repetition_penalty = 1;
        row.sampling.seed = i;
        row.sampling.logprobs = i == 0 && !b.mask;
        row.sampling.top_logprobs = MAX_TOP_LOGPROBS;
        struct sampled out[DRAWS];
        sample(&b, row.sampling, NULL, 0, out, DRAWS);
        uint32_t n = kept(sorted, allowed, &row.sampling);
        for (; row.index < DRAWS; row.index++)
            assert_int_equal(out[row.index].token, expected_token(sorted, n, &row));
        for (int top = 0; row.sampling.logprobs && top < MAX_TOP_LOGPROBS; top++)
            assert_int_equal(out[0].top_tokens[top], sorted[top].token);
    }
    device_close(b.dev);
    free(mask);
    free(sorted);
    free(logits);
}

static void test_cuts_equal_those_of_a_sorted_vocabulary(void **state) {
    (void)state;
    check_cuts(1);
}

static void test_cuts_are_made_among_what_a_mask_allows(void **state) {
    (void)state;
    check_cuts(7);
    check_cuts(1999);
}

static void test_a_mask_beats_a_bias_and_leaves_logprobs_alone(void **state) {
    (void)state;
    enum { VOCAB = 700 };
    float logits[VOCAB];
    for (int t = 0; t < VOCAB; t++)
        logits[t] = t >= 256 && t < 512 ? -INFINITY : t == 3 ? logf(444) : 0;
    uint32_t mask[CEIL_DIV(VOCAB, 32)] = {[0] = 1U << 9, [21] = 1U << 27};
    struct bench b = bench_open(logits, VOCAB);
    b.mask = mask;
    struct sampling s = greedy;
    s.logprobs = true;
    s.top_logprobs = 2;
    struct sampled out;
    sample(&b, s, (struct token_bias[]){{4, 100}, {699, 1}}, 2, &out, 1);
    assert_int_equal(out.token, 699);
    assert_true(fabsf(out.logprob + logf(887)) <= 1e-5F);
    assert_memory_equal(out.top_tokens, ((int32_t[]){3, 0}), 2 * sizeof(int32_t));
    mask[0] = mask[21] = 0;
    assert_true(sample_one(&b, s).broken);
    device_close(b.dev);
}

/* Small whole numbers, so that every type holds them and every sum is exact. */
static struct tensor whole_numbers(struct device *d, enum dtype type, uint32_t rows, uint32_t cols,
                                   uint64_t seed, float *values) {
    struct tensor t = device_tensor(d, type, rows, cols);
    for (uint32_t i = 0; i < rows * cols; i++)
        values[i] = (float)(rng_at(seed, i) % 17) - 8;
    void *bytes = device_alloc_host(d, tensor_bytes(t));
    dtype_convert(bytes, type, values, DTYPE_F32, (size_t)rows * cols);
    d->op->upload(d, t.data, bytes, tensor_bytes(t));
    return t;
}

static void test_readouts_take_the_rows_that_the_table_holds(void **state) {
    (void)state;
    enum { WIDTH = 520, ROWS = 4, FIRST = 10, MOST = 8 };
    static const uint32_t ids[] = {13, 10, 9, 14, 11, 12};
    static const struct readout_seq seqs[] = {{1, 5}, {0, 0}, {0, 1}};
    for (enum dtype type = DTYPE_F32; type <= DTYPE_BF16; type++) {
        struct device *d = rig_open_subject();
        float x[COUNT_OF(seqs)][WIDTH], table[ROWS][WIDTH], y[COUNT_OF(seqs)][MOST], old[3][MOST];
        struct readout_op op = {whole_numbers(d, DTYPE_F32, COUNT_OF(seqs), MOST, 1, (float *)old),
                                whole_numbers(d, d->act, COUNT_OF(seqs), WIDTH, 2, (float *)x),
                                whole_numbers(d, type, ROWS, WIDTH, 3, (float *)table),
                                device_constant(d, seqs, sizeof seqs),
                                device_constant(d, ids, sizeof ids),
                                FIRST};
        d->op->readout(d, &op);
        rig_read(d, y, op.y.data, sizeof y);
        for (size_t i = 0; i < COUNT_OF(seqs); i++) {
            for (uint32_t k = 0; k < MOST; k++) {
                uint32_t row = k < seqs[i].n ? ids[seqs[i].first + k] - FIRST : ROWS;
                float sum = 0;
                for (int c = 0; row < ROWS && c < WIDTH; c++)
                    sum += x[i][c] * table[row][c];
                assert_true(y[i][k] == sum);
            }
        }
        device_close(d);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_greedy_biases_and_logprobs),
        cmocka_unit_test(test_penalties),
        cmocka_unit_test(test_broken_logits_give_a_valid_token),
        cmocka_unit_test(test_tokens_follow_the_tempered_distribution),
        cmocka_unit_test(test_cuts_equal_those_of_a_sorted_vocabulary),
        cmocka_unit_test(test_cuts_are_made_among_what_a_mask_allows),
        cmocka_unit_test(test_a_mask_beats_a_bias_and_leaves_logprobs_alone),
        cmocka_unit_test(test_readouts_take_the_rows_that_the_table_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
