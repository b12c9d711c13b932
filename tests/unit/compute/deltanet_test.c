/* DeltaNet, cut into steps in several ways. transformers checks the CPU op end to end. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "tests/unit/compute/rig.h"

enum { SEQS = 3, STEPS = 6, DIM = DELTANET_DIM };

struct deltanet_case {
    uint32_t k_heads, v_heads;
    uint32_t lens[STEPS][SEQS]; /* each sequence's new tokens in each step */
};

static struct deltanet_op make_op(struct rig *rig, struct device *d, const struct deltanet_case *c,
                                  uint32_t rows) {
    static const float a_log[] = {-5, 0, -2.5F, 2, -8, -1}; /* long memories and short ones */
    struct deltanet_op op = {.net = {c->k_heads, c->v_heads}};
    uint32_t channels = deltanet_channels(&op.net), values = c->v_heads * DIM;
    op.net.taps = rig_tensor(rig, DTYPE_F32, 1, channels * DELTANET_TAPS, 0.5F);
    op.net.a_log =
        (struct tensor){device_constant(d, a_log, sizeof a_log), DTYPE_F32, 1, 6, .stride = 6};
    op.net.dt_bias = rig_tensor(rig, DTYPE_F32, 1, c->v_heads, 1);
    op.net.norm = (struct norm){NORM_RMS, 1e-6F, .gain = rig_tensor(rig, DTYPE_F32, 1, DIM, 1)};
    op.x = rig_tensor(rig, d->act, rows, channels + values + 2 * c->v_heads, 1);
    op.y = rig_tensor(rig, d->act, rows, values + 8, 1);
    op.y.cols = values;
    /* Slots start as noise: a new sequence must not see what its slot held. */
    op.states = rig_tensor(rig, DTYPE_F32, (SEQS + 1) * c->v_heads, DIM * DIM, 1).data;
    op.recent = rig_tensor(rig, d->act, (SEQS + 1) * DELTANET_TAPS, channels, 1);
    op.scratch = device_alloc(d, d->op->deltanet_scratch(&op.net, rows));
    return op;
}

static void run_step(struct device *d, struct deltanet_op op, struct deltanet_seq seqs[SEQS],
                     const uint32_t lens[SEQS]) {
    for (uint32_t s = 0; s < SEQS; s++) {
        seqs[s].n = lens[s];
        op.max_len = MAX(op.max_len, lens[s]);
    }
    op.seqs = device_constant(d, seqs, SEQS * sizeof *seqs);
    op.n_seqs = SEQS;
    if (op.max_len)
        d->op->deltanet(d, &op);
    for (uint32_t s = 0; s < SEQS; s++) {
        seqs[s].start += lens[s];
        seqs[s].n_past += lens[s];
    }
}

/* The subject takes the case's steps. Its oracle takes each sequence whole, in one. */
static void run_deltanet(struct rig *rig, struct device *d, const void *params) {
    const struct deltanet_case *c = params;
    struct deltanet_seq seqs[SEQS];
    uint32_t totals[SEQS] = {0}, rows = 0;
    for (uint32_t s = 0; s < SEQS; rows += totals[s++]) {
        seqs[s] = (struct deltanet_seq){.slot = SEQS - s, .start = rows};
        for (uint32_t step = 0; step < STEPS; step++)
            totals[s] += c->lens[step][s];
    }
    struct deltanet_op op = make_op(rig, d, c, rows + 1);
    for (uint32_t step = 0; step < (rig_is_oracle(rig) ? 1 : STEPS); step++)
        run_step(d, op, seqs, rig_is_oracle(rig) ? totals : c->lens[step]);
    rig_report_norms(rig, op.y);
    rig_report_norms(rig, (struct tensor){op.states, DTYPE_F32, (SEQS + 1) * c->v_heads, DIM * DIM,
                                          .stride = (size_t)DIM * DIM});
}

static void test_any_cut_gives_the_same_outputs_and_state(void **state) {
    (void)state;
    static const struct deltanet_case cases[] = {
        {1, 1, {{1, 1, 0}, {1, 1, 1}, {1, 0, 1}, {1, 1, 1}, {1, 1, 1}, {1, 0, 1}}},
        {2, 4, {{32, 33, 31}, {1, 1, 1}, {2, 1, 64}, {1, 1, 0}, {3, 9, 1}, {1, 1, 1}}},
        {2, 6, {{2, 0, 1}, {1, 0, 1}, {200, 0, 7}, {1, 0, 1}}},
        {5, 5, {{97, 8, 4}}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(run_deltanet, &cases[i], false, "deltanet case %zu", i);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_cut_gives_the_same_outputs_and_state)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
