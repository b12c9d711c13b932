/* The engine on a device that, like a GPU, works while the host goes on. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <sys/wait.h>

#include "lib/base/file.h"
#include "tests/unit/proto/stage.h"
#include "tests/unit/worker/draft.h"
#include "worker/engine.h"

/* These take the place of worker/runner.c. */
struct runner {
    struct fake_model model;
    struct fake_results results[STEPS_IN_FLIGHT];
    float logits[FAKE_MAX_SEQS][FAKE_VOCAB];
    uint32_t sampled; /* steps that wait for no mask any more */
};

const struct runner_info *runner_info(const struct runner *r) {
    return &r->model.info;
}

void runner_launch(struct runner *r, const struct step *step) {
    bool whole = fake_model_run(&r->model, step, &r->results[stage.launched % STEPS_IN_FLIGHT]);
    r->sampled += whole;
    stage.launched++;
}

uint32_t *runner_masks(struct runner *r) {
    return r->model.masks[0];
}

void runner_sample(struct runner *r) {
    fake_model_sample(&r->model, &r->results[r->sampled++ % STEPS_IN_FLIGHT]);
}

bool runner_ready(struct runner *r) {
    return stage.collected < stage.finished && stage.collected < r->sampled;
}

enum status runner_collect(struct runner *r, struct step_result *out, struct error *err) {
    *out = (struct step_result){.sampled = r->results[stage.collected % STEPS_IN_FLIGHT].sampled,
                                .logits = r->logits[0]};
    r->logits[0][0] = (float)stage.collected;
    return stage_collect(err);
}

static const char *logits_dir;

static enum status run_engine(struct member *member, struct error *err) {
    static struct runner runner;
    runner.sampled = runner.model.n_samples = 0;
    runner.model.info = (struct runner_info){"fake",         FAKE_VOCAB,
                                             FAKE_HIDDEN,    .max_model_len = 100,
                                             .max_seqs = 2,  .max_batched_tokens = 32,
                                             .kv_pages = 20, .kv = {.n_groups = 1}};
    struct worker_options options = {.max_embedding_bytes = 1000,
                                     .max_queued_seqs = 4,
                                     .max_queued_bytes = 1 << 20,
                                     .stall_timeout = 600,
                                     .logits_dir = logits_dir};
    return engine_run(&runner, member, &options, err);
}

static void submit(uint64_t request, uint32_t prompt_len, uint32_t max_tokens, char *trace_id) {
    struct draft d;
    draft_begin(&d, request, prompt_len, max_tokens);
    d.submit.trace_id = trace_id;
    stage_send(LINK_MESSAGE_OF(SUBMIT, submit, &d.submit));
}

static const Pb__Step *expect_output(uint64_t request, uint32_t index, Pb__Finish finish) {
    const Pb__Step *step = stage_receive(PB__MESSAGE__BODY_STEP)->step;
    assert_int_equal(step->n_outputs, 1);
    assert_int_equal(step->outputs[0]->key->request, request);
    assert_int_equal(step->outputs[0]->index, index);
    assert_int_equal(step->outputs[0]->finish, finish);
    return step;
}

static void the_host_stays_a_step_ahead_and_answers_meanwhile(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    submit(1, 5, 3, "");
    stage_await_launches(2);
    submit(2, 0, 1, "");
    assert_int_equal(expect_output(2, 0, PB__FINISH__FINISH_INVALID)->load->running, 1);
    stage_drain();
    submit(3, 5, 1, "");
    expect_output(3, 0, PB__FINISH__FINISH_REFUSED);
    assert_int_equal(stage.collected, 0);

    stage.finished++;
    expect_output(1, 0, PB__FINISH__FINISH_NONE);
    stage_await_launches(3);
    stage.finished += 2;
    expect_output(1, 1, PB__FINISH__FINISH_NONE);
    const Pb__Load *load = expect_output(1, 2, PB__FINISH__FINISH_LENGTH)->load;
    assert_int_equal(load->running + load->waiting + load->kv_pages_used, 0);
    stage_close(ST_OK, "drained");
}

static void a_grammar_holds_back_only_the_sampling_of_the_next_step(void **state) {
    (void)state;
    enum { TOKENS = 20 };
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    struct draft d;
    draft_begin(&d, 1, 5, TOKENS);
    draft_constrain(&d);
    stage_send(LINK_MESSAGE_OF(SUBMIT, submit, &d.submit));
    const Pb__Output *refusal = expect_output(1, 0, PB__FINISH__FINISH_INVALID)->outputs[0];
    assert_non_null(strstr(refusal->reason, "needs a vocabulary"));
    stage_send(LINK_MESSAGE_OF(VOCABULARY, vocabulary, (Pb__Vocabulary *)draft_vocabulary()));
    stage_send(LINK_MESSAGE_OF(SUBMIT, submit, &d.submit));
    for (uint32_t i = 0, last = 0; i < TOKENS; i++) {
        stage_await_launches(MIN(i + 2, (uint32_t)TOKENS));
        stage.finished++;
        Pb__Finish finish = i + 1 < TOKENS ? PB__FINISH__FINISH_NONE : PB__FINISH__FINISH_LENGTH;
        uint32_t token = expect_output(1, i, finish)->outputs[0]->token;
        assert_true(draft_allowed_after(last) >> token & 1);
        last = token;
    }
    stage_drain();
    stage_close(ST_OK, "drained");
}

static void a_lost_link_cancels_its_work_and_a_lost_device_ends_the_worker(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    submit(1, 5, 50, "");
    stage_await_launches(2);
    stage_reconnect();
    submit(1, 5, 1, "");
    submit(2, 0, 1, "");
    assert_int_equal(expect_output(2, 0, PB__FINISH__FINISH_INVALID)->load->running, 0);
    stage.finished = 3;
    assert_int_equal(expect_output(1, 0, PB__FINISH__FINISH_LENGTH)->load->steps, 3);

    stage.broken = true;
    stage.finished++;
    submit(3, 5, 1, "");
    stage_close(ST_DEVICE, "the card is gone");
}

static void logits_go_to_a_file_with_a_safe_name(void **state) {
    (void)state;
    logits_dir = stage.dir;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    stage.finished = 2;
    submit(1, 5, 2, "../a b/c-1");
    expect_output(1, 0, PB__FINISH__FINISH_NONE);
    expect_output(1, 1, PB__FINISH__FINISH_LENGTH);

    struct buf file = {0};
    struct error err;
    char *path = xasprintf("%s/.._a_b_c-1.f32", stage.dir);
    assert_int_equal(file_read(path, &file, &err), ST_OK);
    assert_int_equal(file.len, sizeof(float[2][FAKE_VOCAB]));
    assert_memory_equal(file.data, ((float[2][FAKE_VOCAB]){{0}, {1}}), file.len);
    unlink(path);
    free(path);
    buf_free(&file);
    stage_drain();
    stage_close(ST_OK, "drained");
}

static void order_drain(bool undo, Pb__Message__BodyCase answer) {
    Pb__Drain drain = PB__DRAIN__INIT;
    drain.undo = undo;
    stage_send(LINK_MESSAGE_OF(DRAIN, drain, &drain));
    stage_await(answer);
}

static void a_drained_worker_finishes_stays_and_comes_back(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    submit(1, 5, 1, "");
    order_drain(false, PB__MESSAGE__BODY_DRAINING);
    submit(2, 5, 1, "");
    expect_output(2, 0, PB__FINISH__FINISH_REFUSED);
    stage.finished = 2;
    expect_output(1, 0, PB__FINISH__FINISH_LENGTH);
    order_drain(true, PB__MESSAGE__BODY_RESUMED);
    submit(3, 7, 1, "");
    assert_int_equal(expect_output(3, 0, PB__FINISH__FINISH_LENGTH)->load->done, 5 + 7);
    stage_drain();
    stage_close(ST_OK, "drained");
}

static void work_that_outlasts_the_drain_timeout_is_given_back(void **state) {
    (void)state;
    stage_options.drain_timeout = 0.1;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    stage_options.drain_timeout = 600;
    submit(1, 5, 50, "");
    stage_await_launches(2);
    stage_drain();
    stage_close(ST_OK, "--drain-timeout has passed");
}

/* Runs in a process of its own, which must be ended in the last sleep. */
static int hang_the_device(void) {
    enum { TIMEOUT_US = 1000000, LONGER_US = TIMEOUT_US * 3 / 2, ROUNDS = 50 };
    stage_options.progress_timeout = TIMEOUT_US / 1e6;
    stage_open(PB__ROLE__ROLE_WORKER, run_engine);
    usleep(LONGER_US); /* idle */
    submit(1, 5, 1, "");
    for (int i = 0; i < ROUNDS; i++, stage.progress++) /* a long step */
        usleep(LONGER_US / ROUNDS);
    stage.finished++;
    expect_output(1, 0, PB__FINISH__FINISH_LENGTH);
    dprintf(STDERR_FILENO, "hanging %s\n", stage.dir);
    submit(2, 5, 1, "");
    sleep(PATIENCE / NS_PER_S);
    return 0;
}

static void a_device_that_hangs_ends_the_process_and_a_long_step_does_not(void **state) {
    (void)state;
    int out[2], status;
    assert_int_equal(pipe(out), 0);
    pid_t child = fork();
    if (child == 0) { /* this test is the first, so there is no other thread yet */
        dup2(out[1], STDERR_FILENO);
        _exit(hang_the_device());
    }
    close(out[1]);
    assert_int_equal(waitpid(child, &status, 0), child);
    char said[1000] = "", dir[32], socket[64];
    assert_true(read(out[0], said, sizeof said - 1) > 0);
    close(out[0]);
    assert_int_equal(sscanf(said, "hanging %31s", dir), 1);
    snprintf(socket, sizeof socket, "%s/router", dir);
    assert_true(unlink(socket) == 0 && rmdir(dir) == 0);
    assert_non_null(strstr(said, "no progress within --progress-timeout"));
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_device_that_hangs_ends_the_process_and_a_long_step_does_not),
        cmocka_unit_test(a_drained_worker_finishes_stays_and_comes_back),
        cmocka_unit_test(work_that_outlasts_the_drain_timeout_is_given_back),
        cmocka_unit_test(the_host_stays_a_step_ahead_and_answers_meanwhile),
        cmocka_unit_test(a_lost_link_cancels_its_work_and_a_lost_device_ends_the_worker),
        cmocka_unit_test(a_grammar_holds_back_only_the_sampling_of_the_next_step),
        cmocka_unit_test(logits_go_to_a_file_with_a_safe_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
