/* A call's branches at the dispatcher. The first failure ends them all. */
#include <inttypes.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/call.h"
#include "router/api/cutting.h"

enum {
    SLOW_READER_BYTES = 64 << 10, /* the backlog that pauses a sequence */
    MOST_RUNNING = 64,            /* so that one request cannot fill a worker's queue */
};

static bool is_abandoned(const struct call *c) {
    return c->gone || c->error.code != ST_OK;
}

static bool is_complete(const struct call *c) {
    return c->n_running == 0 && (c->n_started == c->request.n_branches || is_abandoned(c));
}

static void finish(struct call *c) {
    if (!is_abandoned(c) && c->dialect->write) {
        metrics_observe(&c->api->metrics, STAGE_WHOLE, clock_ns() - c->arrived_at);
        if (!c->request.stream)
            call_write(c, NULL);
    }
    call_conclude(c);
}

static void start_runs(struct call *c) {
    const struct request *r = &c->request;
    uint32_t until = MIN(r->n_branches, c->n_started + MOST_RUNNING - c->n_running);
    while (c->n_started < until && !is_abandoned(c)) {
        struct run *run = &c->runs[c->n_started];
        struct branch *b = &r->branches[c->n_started++];
        *run = (struct run){.call = c, .branch = b};
        b->settings.sampling = &b->sampling;
        b->settings.more = c->n_started < until;
        struct job_spec spec = {.owner = run,
                                .prompt = &b->prompt,
                                .settings = &b->settings,
                                .report = &run->report,
                                .given = r->given.data ? &r->given : NULL,
                                .encode_only = c->dialect->encodes,
                                .contents = r->contents,
                                .vocabulary = &r->service->vocabulary,
                                .open_ended = !r->max_tokens_field};
        c->n_running +=
            dispatch_submit(c->api->dispatch, &spec, clock_ns(), &run->job, &c->error) == ST_OK;
    }
}

void call_cancel(struct call *c) {
    c->holders++;
    for (uint32_t i = 0; c->n_running > 0 && i < c->n_started; i++)
        if (c->runs[i].job)
            dispatch_cancel(c->api->dispatch, c->runs[i].job, clock_ns());
    call_release(c);
}

/* Whichever job ends last finishes the call. */
static void advance(struct call *c) {
    start_runs(c);
    if (is_complete(c))
        finish(c);
    else if (is_abandoned(c))
        call_cancel(c);
}

void call_run(struct call *c) {
    c->runs = xcalloc(c->request.n_branches, sizeof *c->runs);
    advance(c);
}

void call_resume(struct call *c) {
    for (uint32_t i = 0; i < c->n_started; i++)
        if (c->runs[i].job)
            dispatch_pause(c->api->dispatch, c->runs[i].job, false);
}

static void do_nothing(struct task *task) {
    (void)task;
}

static void tend(struct task *task) {
    struct call *c = (struct call *)task;
    c->tending = false;
    advance(c);
    call_release(c);
}

/* An action may neither submit nor cancel, so that waits for a later turn of the loop. Until then
 * the call stays open. */
static void tend_soon(struct call *c) {
    if (c->tending)
        return;
    c->tending = true;
    c->holders++;
    c->task = (struct task){.run = do_nothing, .finish = tend};
    task_pool_add(c->api->readers, &c->task);
}

static void count_first_token(struct run *run, const Pb__Output *output, uint64_t now) {
    struct call *c = run->call;
    struct metrics *m = &c->api->metrics;
    uint32_t n_tokens = run->branch->prompt.n_tokens;
    run->branch->cached_tokens = MIN(output->cached_tokens, n_tokens);
    run->branch->cached_tiles = MIN(run->report.cached_tiles, run->branch->prompt.n_spans);
    m->prompt_tokens += n_tokens;
    m->prefix_queries += c->api->service.prefix_caching ? n_tokens : 0;
    m->prefix_hits += run->branch->cached_tokens;
    metrics_observe(m, STAGE_WORKER_QUEUE, output->queue_us * NS_PER_US);
    metrics_observe(m, STAGE_PREFILL, output->prefill_us * NS_PER_US);
    if (c->first_token_at)
        return;
    c->first_token_at = now;
    c->queue_us = output->queue_us;
    c->prefill_us = output->prefill_us;
    metrics_observe(m, STAGE_FIRST_TOKEN, now - c->arrived_at);
}

static void count_token(struct run *run, const Pb__Output *output) {
    struct metrics *m = &run->call->api->metrics;
    uint64_t now = clock_ns();
    m->generation_tokens++;
    if (run->last_token_at)
        metrics_observe(m, STAGE_NEXT_TOKEN, now - run->last_token_at);
    else
        count_first_token(run, output, now);
    run->last_token_at = now;
}

/* An answer's length is unknown until it ends, and its limit is usually far off. So it is counted
 * as it grows, which turns new requests away, and has as much again before it fails itself. */
static bool keep_token(struct call *c, size_t text_bytes) {
    uint64_t limit = (uint64_t)c->api->service.options->body_memory;
    size_t picks = 1 + c->request.answer.top_logprobs;
    if (call_count_bytes(c, text_bytes + picks * sizeof(struct pick)) <= 2 * limit)
        return true;
    error_set(&c->error, ST_BUSY,
              "answers in progress have outgrown --body-memory (%" PRIu64
              "); a streamed one needs none",
              limit);
    return false;
}

static bool on_token(void *owner, const Pb__Output *output) {
    struct run *run = owner;
    struct call *c = run->call;
    if (is_abandoned(c))
        return false;
    count_token(run, output);
    struct answer *answer = &run->branch->answer;
    size_t text_before = answer->n_bytes;
    answer_push(answer, output);
    if (answer->finish)
        return false;
    if (!c->request.stream)
        return keep_token(c, answer->n_bytes - text_before);
    call_write(c, run->branch);
    http_stream_flush(c->exchange);
    if (c->reply.out->len > SLOW_READER_BYTES)
        dispatch_pause(c->api->dispatch, run->job, true);
    return true;
}

static void on_readout(void *owner, const Pb__Output *output) {
    struct run *run = owner;
    struct call *c = run->call;
    count_first_token(run, output, clock_ns());
    if (!is_abandoned(c))
        c->dialect->take(&c->request, (uint32_t)(run - c->runs), output, &c->error);
}

static void on_rows(void *owner, const Pb__Rows *rows) {
    struct run *run = owner;
    encoding_put(&run->call->encoding, rows);
}

static void end_generation(struct run *run) {
    struct call *c = run->call;
    struct metrics *m = &c->api->metrics;
    struct answer *answer = &run->branch->answer;
    m->outcomes[OUTCOME_ABORT] += c->gone;
    if (is_abandoned(c))
        return;
    answer_close(answer);
    m->outcomes[answer->finish == FINISH_STOP || c->dialect->take ? OUTCOME_STOP
                                                                  : OUTCOME_LENGTH]++;
    if (!c->request.stream)
        return;
    c->reply.last = is_complete(c);
    call_write(c, run->branch);
    if (!c->reply.last)
        http_stream_flush(c->exchange);
}

static void on_end(void *owner, const struct error *failure) {
    struct run *run = owner;
    struct call *c = run->call;
    run->job = NULL;
    c->n_running--;
    if (failure && c->error.code == ST_OK)
        c->error = *failure;
    if (c->dialect->write)
        end_generation(run);
    if (!is_complete(c) && (is_abandoned(c) || c->n_started < c->request.n_branches))
        tend_soon(c);
    else if (is_complete(c) && !c->tending)
        finish(c);
}

static void release_after_cut(void *context) {
    call_release(context);
}

static void start_cutting(void *owner, uint32_t picture, struct cut *cut) {
    struct run *run = owner;
    struct call *c = run->call;
    c->holders++;
    cutting_start(c->api, &c->request, &run->branch->prompt, picture, cut, release_after_cut, c);
}

struct dispatch_actions call_actions(void) {
    return (struct dispatch_actions){.cut = start_cutting,
                                     .token = on_token,
                                     .readout = on_readout,
                                     .rows = on_rows,
                                     .end = on_end};
}
