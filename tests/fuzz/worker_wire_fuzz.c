/* A router's messages to a worker's scheduler, with a byte of 0xfe after each. Every step must stay
 * inside the model, and every page must come back. */
#include <stdlib.h>

#include "lib/base/clock.h"
#include "proto/messages.h"
#include "tests/fuzz/fuzz.h"
#include "worker/scheduler.h"

enum { VOCAB = 40, HIDDEN = 2, MAX_LEN = 96, MAX_SEQS = 2, MAX_TOKENS = 32, PAGES = 24, STEPS = 6 };

static void on_output(void *context, const struct seq_id *id, const Pb__Output *output,
                      const float *logits) {
    (void)context, (void)id, (void)logits;
    REQUIRE(output->has_token || output->finish);
}

static void on_want(void *context, const struct seq_id *id, const Pb__WantRows *want) {
    (void)context, (void)id;
    REQUIRE(want->n_spans);
}

static void check_sequence(const struct step_seq *seq) {
    REQUIRE(seq->slot < MAX_SEQS && seq->n_new && seq->n_past + seq->n_new <= MAX_LEN);
    for (uint32_t i = 0; seq->tokens && i < seq->n_new; i++)
        REQUIRE(seq->tokens[i] >= 0 && seq->tokens[i] < VOCAB);
    for (uint32_t i = 0; i < seq->n_new; i++)
        REQUIRE(seq->pages[0][(seq->n_past + i) / KV_PAGE_TOKENS] < PAGES);
    for (uint32_t i = 0; i < seq->n_biases; i++)
        REQUIRE(seq->biases[i].token >= 0 && seq->biases[i].token < VOCAB);
}

static void check_step(const struct step *step) {
    uint32_t n_tokens = 0;
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        check_sequence(&step->seqs[i]);
        n_tokens += step->seqs[i].n_new;
    }
    REQUIRE(step->n_seqs <= MAX_SEQS && n_tokens <= MAX_TOKENS);
    for (const struct step_rows *rows = step->rows; rows && rows < step->rows + step->n_rows;
         rows++) {
        float values[MAX_TOKENS * HIDDEN];
        REQUIRE(rows->at + rows->n <= n_tokens);
        dtype_convert(values, DTYPE_F32, rows->data, rows->type, (size_t)rows->n * HIDDEN);
    }
}

static void run_steps(struct sched *s, uint64_t now) {
    static const struct sampled sampled[MAX_SEQS];
    const struct step *step;
    uint64_t wake;
    for (int i = 0; i < STEPS && (step = sched_plan(s, now, &wake)); i++) {
        check_step(step);
        sched_commit(s, &(struct step_result){.sampled = sampled}, now);
    }
}

static void deliver(struct sched *s, Pb__Message *m, uint64_t now) {
    struct error err;
    if (!m->body_case ||
        message_check(m, (struct party){PB__ROLE__ROLE_WORKER, .is_router = true}, &err) != ST_OK)
        return;
    if (m->body_case == PB__MESSAGE__BODY_SUBMIT)
        sched_submit(s, NULL, m->submit, now);
    else if (m->body_case == PB__MESSAGE__BODY_ROWS)
        sched_rows(s, NULL, m->rows, now);
    else if (m->body_case == PB__MESSAGE__BODY_PAUSE)
        sched_pause(s, NULL, m->pause, now);
    else if (m->body_case == PB__MESSAGE__BODY_CANCEL)
        sched_cancel(s, NULL, m->cancel->key);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct sched_config config = {.model = {"none", VOCAB, HIDDEN, .max_positions = MAX_LEN,
                                            .max_model_len = MAX_LEN, .max_seqs = MAX_SEQS,
                                            .max_batched_tokens = MAX_TOKENS, .kv_pages = PAGES,
                                            .kv = {.n_groups = 1}, .caching = true},
                                  .row_bytes = 256,
                                  .max_queued = 2,
                                  .max_queued_bytes = 1 << 20,
                                  .stall_ns = 5 * NS_PER_S};
    struct sched *s =
        sched_new(&config, &(struct sched_sink){.output = on_output, .want_rows = on_want});
    for (uint64_t now = NS_PER_S; size; now += NS_PER_S) {
        struct piece packed = fuzz_take(&data, &size, '\xfe');
        Pb__Message *message = pb__message__unpack(NULL, packed.len, (uint8_t *)packed.data);
        if (message)
            deliver(s, message, now);
        pb__message__free_unpacked(message, NULL);
        free(packed.data);
        run_steps(s, now);
    }
    sched_cancel_link(s, NULL);
    Pb__Load load = sched_load(s);
    REQUIRE(load.running + load.waiting + load.kv_pages_used == 0);
    sched_free(s);
    return 0;
}
