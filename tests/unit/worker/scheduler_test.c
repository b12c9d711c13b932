/* Each scheduling rule of docs/protocol.md, and each message that the worker must not take. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/grammar/grammar.h"
#include "tests/unit/worker/draft.h"

enum { REQUESTS = 4 };
#define STEP_NS (16 * NS_PER_MS)
#define STALL_NS (60 * NS_PER_S)

struct bench {
    struct sched_config config;
    struct sched *sched;
    uint64_t now, wake;
    struct draft drafts[REQUESTS];
    /* What the router has heard. */
    uint32_t n_tokens[REQUESTS], wanted[REQUESTS];
    Pb__Output last[REQUESTS];
    char reason[400], plan[100];
};

static void on_output(void *context, const struct seq_id *id, const Pb__Output *output,
                      const float *logits) {
    (void)logits;
    struct bench *b = context;
    b->n_tokens[id->key.request] += (uint32_t)output->has_token;
    b->last[id->key.request] = *output;
    snprintf(b->reason, sizeof b->reason, "%s", output->reason);
}

static void on_want_rows(void *context, const struct seq_id *id, const Pb__WantRows *want) {
    ((struct bench *)context)->wanted[id->key.request] += (uint32_t)want->n_spans;
}

static int set_up(void **state) {
    struct bench *b = *state = xcalloc(1, sizeof *b);
    b->now = NS_PER_S;
    b->config = (struct sched_config){.model = {.vocab_size = FAKE_VOCAB,
                                                .hidden = FAKE_HIDDEN,
                                                .max_model_len = FAKE_MAX_LEN,
                                                .max_seqs = REQUESTS,
                                                .max_batched_tokens = 64,
                                                .kv_pages = 100,
                                                .kv = {.n_groups = 1}},
                                      .row_bytes = 1 << 20,
                                      .max_queued = REQUESTS,
                                      .max_queued_bytes = 1 << 20,
                                      .stall_ns = STALL_NS};
    return 0;
}

static int tear_down(void **state) {
    struct bench *b = *state;
    sched_free(b->sched);
    free(b);
    return 0;
}

/* The seed names the request in a step. */
static struct draft *draft(struct bench *b, uint32_t id, uint32_t prompt_len, uint32_t max_tokens) {
    draft_begin(&b->drafts[id], id, prompt_len, max_tokens);
    b->drafts[id].sampling.seed = id;
    return &b->drafts[id];
}

static struct draft *picture(struct bench *b, uint32_t id, uint32_t text, uint32_t tiles) {
    struct draft *d = draft(b, id, text + 10 * tiles, 2);
    for (uint32_t i = 0; i < tiles; i++)
        draft_add_span(d, text + 10 * i, 10);
    return d;
}

static void submit(struct bench *b, const struct draft *d) {
    if (!b->sched)
        b->sched = sched_new(&b->config, &(struct sched_sink){on_output, on_want_rows, b});
    sched_submit(b->sched, NULL, &d->submit, b->now);
}

static void deliver(struct bench *b, Pb__Rows rows) {
    sched_rows(b->sched, NULL, &rows, b->now);
    free(rows.rows.data);
}

static void send_tile(struct bench *b, uint32_t id, uint32_t span) {
    deliver(b, draft_rows(&b->drafts[id], span, 0, 10, DTYPE_BF16));
}

static void set_paused(struct bench *b, uint32_t id, bool paused) {
    Pb__Pause pause = PB__PAUSE__INIT;
    pause.key = &b->drafts[id].key;
    pause.paused = paused;
    sched_pause(b->sched, NULL, &pause, b->now);
}

/* Each sequence of the next step as a letter and its tokens, "a1 b20"; empty for no step. */
static const char *plan(struct bench *b) {
    const struct step *step = sched_plan(b->sched, b->now, &b->wake);
    int len = 0;
    b->plan[0] = '\0';
    for (uint32_t i = 0; step && i < step->n_seqs; i++)
        len += snprintf(b->plan + len, sizeof b->plan - (size_t)len, "%s%c%u", i ? " " : "",
                        'a' + (int)step->seqs[i].sampling->seed, step->seqs[i].n_new);
    return b->plan;
}

static void commit(struct bench *b) {
    static const struct sampled zeros[REQUESTS];
    static const float logits[REQUESTS * MAX_READOUT_ROWS];
    sched_commit(b->sched, &(struct step_result){.sampled = zeros, .readouts = logits}, b->now);
}

static const char *run(struct bench *b) {
    if (*plan(b)) {
        b->now += STEP_NS;
        commit(b);
    }
    return b->plan;
}

static void decodes_go_first_and_prefill_fills_the_rest(void **state) {
    struct bench *b = *state;
    submit(b, draft(b, 0, 5, 9));
    assert_string_equal(run(b), "a5");
    submit(b, draft(b, 1, 100, 1));
    submit(b, draft(b, 2, 30, 9));
    b->now += NS_PER_MS;
    assert_string_equal(run(b), "a1 b63");
    assert_string_equal(run(b), "a1 b37 c26");
    assert_int_equal(b->last[1].queue_us, 1000);
    assert_int_equal(b->last[1].prefill_us, 2 * STEP_NS / NS_PER_US);
    assert_string_equal(run(b), "a1 c4");
}

static void the_oldest_runnable_advances_under_any_budget(void **state) {
    struct bench *b = *state;
    b->config.model.max_batched_tokens = 1;
    submit(b, picture(b, 0, 0, 1));
    submit(b, draft(b, 1, 1, 50));
    assert_string_equal(run(b), "b1");
    assert_string_equal(run(b), "b1");
    send_tile(b, 0, 0);
    assert_string_equal(run(b), "a1");
}

static void a_small_chunk_waits_briefly_for_more_rows(void **state) {
    struct bench *b = *state;
    submit(b, draft(b, 0, 64, 2));
    assert_string_equal(run(b), "a64");
    assert_string_equal(run(b), "a1");
    submit(b, picture(b, 1, 4, 4));
    assert_string_equal(run(b), "");
    assert_int_equal(b->wanted[1], 4);
    b->now += 3 * NS_PER_MS;
    send_tile(b, 1, 0);
    assert_string_equal(run(b), "");
    assert_int_equal(b->wake, b->now + 3 * (STEP_NS - STEP_NS / 64));
    b->now = b->wake;
    assert_string_equal(run(b), "b14");

    /* It does not wait when a step runs anyway, or when nothing more is to come. */
    send_tile(b, 1, 1);
    submit(b, draft(b, 2, 3, 1));
    assert_string_equal(run(b), "b10 c3");
    send_tile(b, 1, 3);
    send_tile(b, 1, 2);
    assert_string_equal(run(b), "b20");
}

static void no_chunk_waits_where_time_goes_with_tokens(void **state) {
    struct bench *b = *state;
    submit(b, draft(b, 0, 64, 2));
    assert_string_equal(plan(b), "a64");
    b->now += 64 * STEP_NS;
    commit(b);
    assert_string_equal(run(b), "a1");
    submit(b, picture(b, 1, 4, 4));
    assert_string_equal(run(b), "b4");
}

static void the_next_step_is_launched_late_unless_it_is_full(void **state) {
    struct bench *b = *state;
    submit(b, draft(b, 0, 1, 9));
    assert_string_equal(run(b), "a1");
    uint64_t end = b->now + STEP_NS;
    assert_string_equal(plan(b), "a1");
    assert_string_equal(plan(b), "");
    assert_in_range(b->wake, end - STEP_NS / 4, end - NS_PER_MS);
    submit(b, draft(b, 1, 7, 1));
    b->now = b->wake;
    assert_string_equal(plan(b), "a1 b7");
    assert_string_equal(plan(b), "");
    b->now = end;
    commit(b);
    assert_string_equal(plan(b), "");
    submit(b, draft(b, 2, 80, 1));
    assert_string_equal(plan(b), "a1 c63");
}

static void rows_are_asked_for_oldest_first_within_the_budget(void **state) {
    struct bench *b = *state;
    b->config.row_bytes = sizeof(float) * FAKE_HIDDEN * 30;
    submit(b, picture(b, 0, 0, 2));
    submit(b, picture(b, 1, 0, 3));
    submit(b, picture(b, 2, 0, 1));
    assert_string_equal(run(b), "");
    assert_memory_equal(b->wanted, ((uint32_t[]){2, 1, 0}), 3 * sizeof(uint32_t));
    send_tile(b, 0, 0);
    assert_string_equal(run(b), "a10");
    assert_string_equal(run(b), "");
    assert_memory_equal(b->wanted, ((uint32_t[]){2, 2, 0}), 3 * sizeof(uint32_t));
}

static void the_newest_is_preempted_and_stays_out_until_there_is_room(void **state) {
    struct bench *b = *state;
    b->config.model.kv_pages = 10;
    submit(b, draft(b, 0, 16, 140));
    submit(b, draft(b, 1, 16, 140));
    while (b->n_tokens[0] < 140)
        assert_int_equal(*run(b), 'a');
    assert_int_equal(b->n_tokens[1], 65);
    assert_string_equal(run(b), "b64");
    while (*run(b))
        continue;
    assert_int_equal(b->n_tokens[1], 140);
    assert_int_equal(sched_load(b->sched).preemptions, 1);
}

static void a_paused_sequence_is_preempted_before_a_newer_one(void **state) {
    struct bench *b = *state;
    b->config.model.kv_pages = 10;
    for (uint32_t id = 0; id < 3; id++)
        submit(b, draft(b, id, 20, 60));
    assert_string_equal(run(b), "a20 b20 c20");
    set_paused(b, 0, true);
    while (sched_load(b->sched).preemptions == 0)
        assert_string_equal(run(b), "b1 c1");
    assert_int_equal(sched_load(b->sched).waiting, 1);
}

static void a_stalled_sequence_gives_up_its_slot_and_later_fails(void **state) {
    struct bench *b = *state;
    uint64_t start = b->now;
    b->config.model.max_seqs = 1;
    submit(b, picture(b, 0, 4, 1));
    assert_string_equal(run(b), "a4");
    submit(b, draft(b, 1, 5, 1));
    assert_string_equal(run(b), "");
    assert_int_equal(b->wake, start + NS_PER_S);
    b->now = b->wake;
    assert_string_equal(run(b), "b5");
    assert_string_equal(run(b), "");
    assert_int_equal(b->wake, start + STALL_NS);
    b->now = b->wake;
    assert_string_equal(run(b), "");
    assert_int_equal(b->last[0].finish, PB__FINISH__FINISH_FAILED);
    assert_non_null(strstr(b->reason, "embeddings"));
}

static void priority_overtakes_and_size_does_not(void **state) {
    struct bench *b = *state;
    b->config.model.kv_pages = 10;
    submit(b, draft(b, 0, 60, 20));
    submit(b, draft(b, 1, 120, 1));
    submit(b, draft(b, 2, 2, 1));
    assert_string_equal(run(b), "a60");
    draft(b, 3, 120, 1)->submit.priority = -1;
    submit(b, &b->drafts[3]);
    assert_string_equal(run(b), "d64");
}

static void a_full_or_draining_worker_refuses(void **state) {
    struct bench *b = *state;
    b->config.max_queued = 1;
    submit(b, draft(b, 0, 5, 2));
    submit(b, draft(b, 0, 6, 2));
    submit(b, draft(b, 1, 5, 2));
    assert_int_equal(b->last[0].finish, PB__FINISH__FINISH_NONE);
    assert_int_equal(b->last[1].finish, PB__FINISH__FINISH_REFUSED);
    assert_string_equal(run(b), "a5");
    sched_drain(b->sched, true);
    submit(b, draft(b, 2, 5, 2));
    assert_int_equal(b->last[2].finish, PB__FINISH__FINISH_REFUSED);
    assert_string_equal(run(b), "a1");
}

static void submit_at(struct bench *b, uint32_t id, uint32_t prompt_len, int32_t priority) {
    draft(b, id, prompt_len, 20)->submit.priority = priority;
    submit(b, &b->drafts[id]);
}

static void a_full_queue_gives_way_to_an_earlier_priority(void **state) {
    struct bench *b = *state;
    b->config.max_queued = 2;
    submit_at(b, 0, 5, 1);
    submit_at(b, 1, 6, 1);
    submit_at(b, 2, 7, 0);
    assert_int_equal(b->last[1].finish, PB__FINISH__FINISH_REFUSED);
    submit_at(b, 3, 8, 1);
    assert_int_equal(b->last[3].finish, PB__FINISH__FINISH_REFUSED);
    assert_int_equal(sched_load(b->sched).backlog, 7 + 5);
    assert_string_equal(run(b), "c7 a5");
}

static void the_queue_is_bounded_in_bytes(void **state) {
    struct bench *b = *state;
    b->config.max_queued_bytes = 2 * sizeof(struct seq) + 150 * sizeof(int32_t);
    submit_at(b, 0, 5, 1);
    submit_at(b, 1, 120, 1);
    assert_int_equal(b->last[1].finish, PB__FINISH__FINISH_REFUSED);
    assert_non_null(strstr(b->reason, "--max-queued-bytes"));
    submit_at(b, 2, 6, 1);
    assert_int_equal(b->last[2].finish, PB__FINISH__FINISH_NONE);
    submit_at(b, 3, 120, 0);
    assert_int_equal(b->last[0].finish, PB__FINISH__FINISH_REFUSED);
    assert_string_equal(run(b), "d64");
}

static void decodes_of_a_later_priority_leave_a_prompt_its_tokens(void **state) {
    struct bench *b = *state;
    b->config.model.max_batched_tokens = 3;
    for (uint32_t id = 0; id < 3; id++)
        submit_at(b, id, 1, id == 0 ? 0 : 1);
    assert_string_equal(run(b), "a1 b1 c1");
    submit_at(b, 3, 3, 0);
    assert_string_equal(run(b), "a1 d2");
    assert_string_equal(run(b), "a1 d1 b1");
}

static void a_router_that_sends_no_rows_holds_up_no_other(void **state) {
    struct bench *b = *state;
    b->config.row_bytes = sizeof(float) * FAKE_HIDDEN * 20;
    submit(b, picture(b, 0, 0, 3));
    submit(b, picture(b, 1, 0, 1));
    sched_submit(b->sched, (struct link *)b, &picture(b, 2, 0, 3)->submit, b->now);
    assert_string_equal(plan(b), "");
    assert_memory_equal(b->wanted, ((uint32_t[REQUESTS]){2, 0, 2}), sizeof b->wanted);
}

static void the_wait_for_rows_is_no_part_of_the_prefill_time(void **state) {
    struct bench *b = *state;
    submit(b, picture(b, 0, 5, 1));
    assert_string_equal(run(b), "a5");
    b->now += NS_PER_S;
    send_tile(b, 0, 0);
    assert_string_equal(run(b), "a10");
    assert_int_equal(b->last[0].prefill_us, 2 * STEP_NS / NS_PER_US);
}

static void assert_invalid(struct bench *b, const char *cause) {
    assert_int_equal(b->last[0].finish, PB__FINISH__FINISH_INVALID);
    assert_non_null(strstr(b->reason, cause));
    assert_int_equal(sched_load(b->sched).waiting, 0);
    b->last[0].finish = PB__FINISH__FINISH_NONE;
}

#define BAD_SUBMIT(change, cause)                                                                  \
    (d = picture(b, 0, 4, 2), (change), submit(b, d), assert_invalid(b, cause))

static void a_wrong_submit_names_its_field(void **state) {
    struct bench *b = *state;
    struct draft *d;
    BAD_SUBMIT(d->submit.n_tokens = 0, "number of tokens");
    BAD_SUBMIT(d->submit.n_tokens = FAKE_MAX_LEN, "number of tokens");
    BAD_SUBMIT(d->submit.prompt_len = 0, "prompt_len");
    BAD_SUBMIT(d->submit.prompt_len = 25, "prompt_len");
    BAD_SUBMIT(d->submit.max_tokens = 0, "max_tokens");
    BAD_SUBMIT(d->submit.n_tokens += 2, "max_tokens");
    BAD_SUBMIT(d->tokens[3] = FAKE_VOCAB, "tokens[3]");
    BAD_SUBMIT((d->submit.n_stop_tokens = 1, d->stop_tokens[0] = UINT32_MAX), "stop_tokens[0]");
    BAD_SUBMIT(d->submit.n_stop_tokens = 65, "number of stop_tokens");
    BAD_SUBMIT(d->submit.top_logprobs = 1, "top_logprobs");
    BAD_SUBMIT((d->submit.logprobs = true, d->submit.top_logprobs = 21), "top_logprobs");
    BAD_SUBMIT(d->spans[0].rows = 0, "spans[0]");
    BAD_SUBMIT(d->spans[0].rows = 11, "spans[1]");
    BAD_SUBMIT(d->spans[1].rows = 11, "spans[1]");
    BAD_SUBMIT(d->spans[1].rows = UINT32_MAX, "spans[1]");
    BAD_SUBMIT(d->sampling.temperature = NAN, "temperature");
    BAD_SUBMIT(d->sampling.temperature = INFINITY, "temperature");
    BAD_SUBMIT(d->sampling.top_p = 0, "top_p");
    BAD_SUBMIT(d->sampling.min_p = 1.5F, "min_p");
    BAD_SUBMIT(d->sampling.repetition_penalty = 0, "repetition_penalty");
    BAD_SUBMIT(d->sampling.presence_penalty = -3, "presence_penalty");
    BAD_SUBMIT(d->sampling.frequency_penalty = 3, "frequency_penalty");
    BAD_SUBMIT(d->sampling.n_bias_tokens = 1, "bias_values");
    BAD_SUBMIT(d->sampling.n_bias_tokens = 301, "number of bias_tokens");
    BAD_SUBMIT(d->sampling.n_bias_tokens = d->sampling.n_bias_values = 2, "twice");
    BAD_SUBMIT((d->sampling.n_bias_tokens = d->sampling.n_bias_values = 1, d->bias_values[0] = NAN),
               "bias_values");
    BAD_SUBMIT((d->sampling.n_bias_tokens = d->sampling.n_bias_values = 1, d->bias_tokens[0] = 40),
               "bias_tokens[0]");
}

static Pb__Rows awaited_rows(struct bench *b, uint32_t n) {
    submit(b, picture(b, 0, 0, 2));
    assert_string_equal(plan(b), "");
    return draft_rows(&b->drafts[0], 0, 0, n, DTYPE_F32);
}

#define BAD_ROWS(n, change, cause)                                                                 \
    (rows = awaited_rows(b, n), (change), deliver(b, rows), assert_invalid(b, cause))

static void wrong_rows_end_their_request(void **state) {
    struct bench *b = *state;
    b->config.row_bytes = 1;
    Pb__Rows rows;
    BAD_ROWS(10, rows.span = 1, "not asked for");
    BAD_ROWS(10, rows.span = 2, "not asked for");
    BAD_ROWS(10, rows.type = 7, "type");
    BAD_ROWS(10, rows.rows.len--, "whole rows");
    BAD_ROWS(10, rows.rows.len = 0, "whole rows");
    BAD_ROWS(5, rows.first_row = 5, "from 5");
    BAD_ROWS(11, rows.first_row = 0, "11 rows");
    BAD_ROWS(10, send_tile(b, 0, 0), "10 of its 10");
}

static void chunks_are_shorter_while_a_stream_runs(void **state) {
    struct bench *b = *state;
    b->config.model.stream_tokens = 16;
    submit(b, draft(b, 0, 50, 3));
    submit(b, draft(b, 1, 120, 1));
    static const char *const steps[] = {"a50 b14", "a1 b15", "a1 b15", "b64", "b12"};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_string_equal(run(b), steps[i]);
}

static struct draft *question(struct bench *b, uint32_t id, uint32_t len) {
    struct draft *d = draft(b, id, len, 0);
    draft_read_out(d, &b->config.model, 2);
    return d;
}

static void bidirectional_prompts_go_whole_and_in_order(void **state) {
    struct bench *b = *state;
    b->config.model.bidirectional = true;
    b->config.model.readout_rows = 2;
    static const uint32_t lengths[] = {30, 30, FAKE_MAX_LEN, 4};
    for (uint32_t id = 0; id < REQUESTS; id++)
        submit(b, question(b, id, lengths[id]));
    assert_string_equal(run(b), "a30 a30");
    assert_string_equal(run(b), "a160");
    assert_string_equal(run(b), "a4");
    assert_int_equal(b->last[2].finish, PB__FINISH__FINISH_READOUT);
    assert_int_equal(b->last[2].n_logits, 2);
}

static void a_step_waits_a_moment_for_submits_that_were_announced(void **state) {
    struct bench *b = *state;
    draft(b, 0, 5, 1)->submit.more = draft(b, 2, 7, 1)->submit.more = true;
    submit(b, &b->drafts[0]);
    assert_string_equal(run(b), "");
    submit(b, draft(b, 1, 6, 1));
    assert_string_equal(run(b), "a5 b6");
    submit(b, &b->drafts[2]);
    assert_string_equal(run(b), "");
    assert_int_equal(b->wake, b->now + NS_PER_MS);
    b->now = b->wake;
    assert_string_equal(run(b), "c7");
}

static void questions_compute_their_picture_once(void **state) {
    struct bench *b = *state;
    b->config.model.caching = b->config.model.recurrent = true;
    b->config.model.n_snapshots = 2;
    b->config.model.max_batched_tokens = 300;
    for (uint32_t id = 0; id < 3; id++) {
        struct draft *d = question(b, id, 90);
        draft_add_span(d, 60, 10);
        d->contents[0][0] = 7;
        d->tokens[71] = id;
        d->submit.more = id < 2;
        submit(b, d);
    }
    assert_string_equal(run(b), "a60");
    send_tile(b, 0, 0);
    assert_string_equal(run(b), "a30");
    assert_string_equal(run(b), "a20 a20");
    assert_memory_equal(b->wanted, ((uint32_t[]){1, 0, 0}), 3 * sizeof(uint32_t));
    assert_int_equal(b->last[2].cached_tokens, 70);
}

static void deterministic_prompts_and_decodes_take_turns(void **state) {
    struct bench *b = *state;
    b->config.model.deterministic = true;
    submit(b, draft(b, 0, 5, 9));
    assert_string_equal(run(b), "a5");
    draft(b, 1, 2 * DETERMINISTIC_GRID + 1, 9)->submit.n_tokens += 2;
    submit(b, &b->drafts[1]);
    static const char *const steps[] = {"a1", "b64", "a1", "b64", "a1", "b1", "a1 b1", "a1 b1"};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        assert_int_equal(b->n_tokens[1], 0);
        assert_string_equal(run(b), steps[i]);
    }
    assert_int_equal(b->last[1].index, 2);
}

#define BAD_QUESTION(change, cause)                                                                \
    (d = question(b, 0, 5), (change), submit(b, d), assert_invalid(b, cause))

static void a_request_must_suit_the_models_ending_and_attention(void **state) {
    struct bench *b = *state;
    struct draft *d;
    b->config.model.bidirectional = true;
    b->config.model.readout_rows = 4;
    BAD_QUESTION(d->submit.readout = NULL, "cannot generate");
    BAD_QUESTION(d->submit.bidirectional = false, "bidirectional is false");
    BAD_QUESTION(d->readout.from_head = true, "has no head");
    BAD_QUESTION(d->readout_rows[1] = 4, "readout.rows is 4");
    BAD_QUESTION(d->readout.n_rows = 0, "number of readout.rows");
    BAD_QUESTION(d->submit.n_tokens++, "prompt_len");
    BAD_QUESTION(draft_constrain(d), "grammar");
}

static void an_earlier_attempts_tokens_must_follow_the_grammar(void **state) {
    struct bench *b = *state;
    submit(b, draft(b, 1, 5, 1));
    assert_string_equal(run(b), "b5");
    sched_vocabulary(b->sched, NULL, draft_vocabulary());
    struct draft *d = draft(b, 0, 5, 9);
    draft_constrain(d);
    d->submit.n_tokens++;
    submit(b, d);
    assert_invalid(b, "grammar");
}

/* It allows token 0, from a state that has so many edges that each mask is slow. */
static struct buf costly_grammar(void) {
    enum { EDGES = 20000 };
    struct grammar_state states[] = {{0, 1, 0}, {1, EDGES - 1, 0}, {.reserve = FAKE_MAX_LEN}};
    struct grammar_edge *edges = xcalloc(EDGES, sizeof *edges);
    edges[0] = (struct grammar_edge){EDGE_CALL, .value = 1, .most = FAKE_MAX_LEN};
    edges[1] = (struct grammar_edge){EDGE_BYTES, true, '0', '0', .target = 1};
    struct buf packed = {0};
    grammar_pack(&(struct grammar){states, edges, COUNT_OF(states), .n_edges = EDGES}, &packed);
    free(edges);
    return packed;
}

static void submit_a_free_and_a_costly_one(struct bench *b) {
    submit(b, draft(b, 0, 5, 60));
    sched_vocabulary(b->sched, NULL, draft_vocabulary());
    struct buf grammar = costly_grammar();
    draft(b, 1, 5, 40)->submit.grammar =
        (ProtobufCBinaryData){grammar.len, (uint8_t *)grammar.data};
    submit(b, &b->drafts[1]);
    buf_free(&grammar);
}

static void run_with_masks(struct bench *b) {
    assert_true(*plan(b));
    uint32_t mask[CEIL_DIV(FAKE_VOCAB, 32)];
    if (sched_masks_due(b->sched))
        sched_write_masks(b->sched, mask);
    commit(b);
}

static void a_costly_grammar_slows_only_its_own_sequence(void **state) {
    struct bench *b = *state;
    submit_a_free_and_a_costly_one(b);
    for (uint32_t step = 1; b->n_tokens[1] < 40; step++) {
        run_with_masks(b);
        assert_int_equal(b->n_tokens[0], MIN(step, 60));
        if (step == 60)
            assert_in_range(b->n_tokens[1], 5, 30);
    }
}

static void a_short_rest_costs_an_old_sequence_no_preemption(void **state) {
    struct bench *b = *state;
    b->config.model.max_seqs = 2;
    submit_a_free_and_a_costly_one(b);
    submit(b, draft(b, 2, 5, 60));
    b->now += 1000 * NS_PER_S;
    for (int step = 0; step < 50; step++)
        run_with_masks(b);
    assert_in_range(b->n_tokens[1], 5, 30);
    assert_int_equal(sched_load(b->sched).preemptions, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(decodes_go_first_and_prefill_fills_the_rest),
        TEST(the_oldest_runnable_advances_under_any_budget),
        TEST(a_small_chunk_waits_briefly_for_more_rows),
        TEST(no_chunk_waits_where_time_goes_with_tokens),
        TEST(the_next_step_is_launched_late_unless_it_is_full),
        TEST(rows_are_asked_for_oldest_first_within_the_budget),
        TEST(the_newest_is_preempted_and_stays_out_until_there_is_room),
        TEST(a_paused_sequence_is_preempted_before_a_newer_one),
        TEST(a_stalled_sequence_gives_up_its_slot_and_later_fails),
        TEST(priority_overtakes_and_size_does_not),
        TEST(a_full_or_draining_worker_refuses),
        TEST(a_full_queue_gives_way_to_an_earlier_priority),
        TEST(the_queue_is_bounded_in_bytes),
        TEST(decodes_of_a_later_priority_leave_a_prompt_its_tokens),
        TEST(a_router_that_sends_no_rows_holds_up_no_other),
        TEST(the_wait_for_rows_is_no_part_of_the_prefill_time),
        TEST(a_wrong_submit_names_its_field),
        TEST(wrong_rows_end_their_request),
        TEST(chunks_are_shorter_while_a_stream_runs),
        TEST(bidirectional_prompts_go_whole_and_in_order),
        TEST(a_step_waits_a_moment_for_submits_that_were_announced),
        TEST(questions_compute_their_picture_once),
        TEST(deterministic_prompts_and_decodes_take_turns),
        TEST(a_request_must_suit_the_models_ending_and_attention),
        TEST(an_earlier_attempts_tokens_must_follow_the_grammar),
        TEST(a_costly_grammar_slows_only_its_own_sequence),
        TEST(a_short_rest_costs_an_old_sequence_no_preemption),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
