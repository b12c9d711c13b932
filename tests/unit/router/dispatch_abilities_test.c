/* Readouts and grammars go only to workers that have announced them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "router/dispatch/dispatch.h"

enum { PROMPT_LEN = 4, ABLE = PB__ABILITY__ABILITY_READOUT | PB__ABILITY__ABILITY_GRAMMAR };

struct worker {
    struct member *member;
    char heard[8]; /* v for a Vocabulary and s for a Submit */
    Pb__Key key;
};

struct bench {
    struct dispatch *dispatch;
    struct metrics metrics;
    struct worker workers[3];
    struct prompt prompt;
    Pb__Submit settings;
    Pb__Readout readout;
    struct job_report report;
    float logit;
    uint32_t n_ended;
    struct error failure;
};

static void on_send(void *link, const Pb__Message *message) {
    struct worker *w = link;
    if (message->body_case == PB__MESSAGE__BODY_VOCABULARY)
        w->heard[strlen(w->heard)] = 'v';
    if (message->body_case == PB__MESSAGE__BODY_SUBMIT) {
        w->heard[strlen(w->heard)] = 's';
        w->key = *message->submit->key;
    }
}

static void on_readout(void *owner, const Pb__Output *output) {
    ((struct bench *)owner)->logit = output->logits[1];
}

static void on_end(void *owner, const struct error *failure) {
    struct bench *b = owner;
    b->n_ended++;
    b->failure = failure ? *failure : (struct error){0};
}

static int set_up(void **state) {
    static uint32_t tokens[PROMPT_LEN];
    struct bench *b = *state = xcalloc(1, sizeof *b);
    b->dispatch = dispatch_new(&(struct dispatch_config){.actions.send = on_send,
                                                         .metrics = &b->metrics,
                                                         .pool_wait_ns = NS_PER_S,
                                                         .queue_wait_ns = NS_PER_S});
    b->prompt = (struct prompt){.tokens = tokens, .n_tokens = PROMPT_LEN};
    pb__submit__init(&b->settings);
    pb__readout__init(&b->readout);
    b->readout.n_rows = 2;
    return 0;
}

static int tear_down(void **state) {
    struct bench *b = *state;
    dispatch_fail_all(b->dispatch, &(struct error){0});
    dispatch_free(b->dispatch);
    free(b);
    return 0;
}

static struct worker *join(struct bench *b, uint32_t index, uint32_t abilities) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.max_model_len = PROMPT_LEN + b->settings.max_tokens;
    hello.max_num_seqs = 1;
    hello.abilities = abilities;
    struct worker *w = &b->workers[index];
    w->member = dispatch_join(b->dispatch, &hello, w, 1);
    return w;
}

static enum status submit(struct bench *b) {
    static const struct dispatch_actions actions = {.readout = on_readout, .end = on_end};
    static const Pb__Vocabulary vocabulary = PB__VOCABULARY__INIT;
    struct job_spec spec = {b,
                            &b->prompt,
                            &actions,
                            &b->settings,
                            &b->report,
                            .open_ended = true,
                            .vocabulary = &vocabulary};
    struct job *job;
    return dispatch_submit(b->dispatch, &spec, 1, &job, &b->failure);
}

static void answer(struct bench *b, struct worker *w, Pb__Finish finish, size_t n_logits) {
    Pb__Output output = PB__OUTPUT__INIT;
    output.key = &w->key;
    output.finish = finish;
    output.logits = (float[]){1, 2};
    output.n_logits = n_logits;
    Pb__Step step = PB__STEP__INIT;
    step.outputs = &(Pb__Output *){&output};
    step.n_outputs = 1;
    step.load = &(Pb__Load)PB__LOAD__INIT;
    dispatch_receive(b->dispatch, w->member, (Pb__Message *)LINK_MESSAGE_OF(STEP, step, &step), 1);
}

static void a_grammar_follows_its_vocabulary_to_each_able_worker(void **state) {
    struct bench *b = *state;
    b->settings.max_tokens = 5;
    b->settings.grammar = (ProtobufCBinaryData){1, (uint8_t *)"g"};
    const struct worker *old = join(b, 0, 0);
    assert_int_equal(submit(b), ST_UNAVAILABLE);
    assert_non_null(strstr(b->failure.text, "supports structured output"));
    const struct worker *first = join(b, 1, ABLE);
    assert_true(submit(b) == ST_OK && submit(b) == ST_OK);
    assert_string_equal(first->heard, "vss");

    dispatch_leave(b->dispatch, first->member, "drained", false, 1);
    const struct worker *second = join(b, 2, ABLE);
    assert_string_equal(second->heard, "vss");
    dispatch_leave(b->dispatch, second->member, "drained", false, 1);
    dispatch_tick(b->dispatch, 2 * NS_PER_S);
    assert_int_equal(b->n_ended, 2);
    assert_non_null(strstr(b->failure.text, "supports structured output"));
    assert_string_equal(old->heard, "");
}

static void a_readout_comes_once_and_whole(void **state) {
    struct bench *b = *state;
    b->settings.readout = &b->readout;
    join(b, 0, 0);
    struct worker *w = join(b, 1, ABLE);
    assert_int_equal(submit(b), ST_OK);
    answer(b, w, PB__FINISH__FINISH_READOUT, 2);
    answer(b, w, PB__FINISH__FINISH_READOUT, 2);
    assert_true(b->logit == 2 && b->n_ended == 1 && b->failure.code == ST_OK);

    assert_int_equal(submit(b), ST_OK);
    answer(b, w, PB__FINISH__FINISH_READOUT, 1);
    assert_int_equal(b->failure.code, ST_INTERNAL);
    assert_int_equal(submit(b), ST_OK);
    answer(b, w, PB__FINISH__FINISH_STOP, 0);
    assert_true(b->n_ended == 3 && b->failure.code == ST_INTERNAL);

    b->settings.bidirectional = true;
    assert_int_equal(submit(b), ST_UNAVAILABLE);
    assert_non_null(strstr(b->failure.text, "bidirectional"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_grammar_follows_its_vocabulary_to_each_able_worker,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_readout_comes_once_and_whole, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
