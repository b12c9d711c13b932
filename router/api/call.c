/* One POST: admitted, read on a thread, dispatched, and written back a token at a time. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/api.h"
#include "router/output/encoding.h"
#include "router/output/json_out.h"

enum {
    SLOW_READER_BYTES = 64 << 10, /* the backlog that pauses a sequence */
    SPAN_BYTES = 256,             /* what the dispatcher keeps for each */
    STATUS_CLIENT_LEFT = 499,     /* in the log only, as nginx has it */
};

struct call {
    struct task reading;
    struct api *api;
    const char *path;
    const struct dialect *dialect;
    struct http_exchange *exchange;
    const struct http_request *http; /* until the reply starts */
    uint64_t body_bytes;             /* with its prompt, and a reply that is not streamed */
    uint32_t holders;                /* the reply, and each picture being cut */
    atomic_bool gone;                /* also seen by the thread that reads the body */

    struct request request;
    struct error error; /* of reading, or of an answer that outgrew the memory */
    struct job *job;
    struct reply reply;
    struct buf whole;
    struct encoding encoding;

    uint64_t arrived_at, planned_at, first_token_at, last_token_at;
    struct job_report report;
    uint32_t queue_us, prefill_us;
};

struct cutting {
    struct task task;
    struct call *call;
    uint32_t picture;
    struct cut *cut;
    enum status status;
    struct error error;
    struct cut_tile tiles[];
};

static void release(struct call *c) {
    if (--c->holders)
        return;
    c->api->n_calls--;
    c->api->body_bytes -= c->body_bytes;
    request_free(&c->request);
    buf_free(&c->whole);
    encoding_free(&c->encoding);
    free(c);
}

/* Writes each stage's name, `equals` and its milliseconds, with `separator` between stages. */
static void write_times(const struct call *c, const char *equals, const char *separator,
                        struct buf *out) {
    const struct {
        const char *name;
        uint64_t ns;
    } stages[] = {
        {"plan", c->planned_at - c->arrived_at},
        {"preprocess", c->report.preprocess_ns},
        {"tile_queue", c->report.tile_queue_ns},
        {"encode", c->report.encode_ns},
        {"worker_queue", c->queue_us * NS_PER_US},
        {"prefill", c->prefill_us * NS_PER_US},
        {"first_token", c->first_token_at ? c->first_token_at - c->arrived_at : 0},
        {"total", clock_ns() - c->arrived_at},
    };
    for (size_t i = 0; i < COUNT_OF(stages); i++)
        buf_printf(out, "%s%s%s%.2f", i ? separator : "", stages[i].name, equals,
                   (double)stages[i].ns / NS_PER_MS);
}

static void add_headers(const struct call *c) {
    struct buf times = {0};
    write_times(c, ";dur=", ", ", &times);
    http_add_header(c->exchange, "x-request-id", c->request.id);
    http_add_header(c->exchange, "server-timing", times.data);
    buf_free(&times);
}

/* A client's mistake is not quoted, since its message may hold what the client sent. */
static void log_call(const struct call *c, int status, const struct error *failure) {
    const struct request *r = &c->request;
    struct buf times = {0};
    write_times(c, "_ms=", " ", &times);
    if (failure) {
        buf_puts(&times, " error=");
        json_out_string(&times, failure->text);
    }
    log_write(status == 500 ? LOG_LEVEL_ERROR : LOG_LEVEL_INFO,
              "request id=%s route=%s status=%d images=%u tiles=%u prompt_tokens=%u "
              "output_tokens=%u attempts=%u %s",
              r->id, c->path, status, r->n_images, r->n_images ? r->prompt.n_spans : 0,
              r->prompt.n_tokens, r->answer.n_tokens, c->report.attempts, times.data);
    buf_free(&times);
}

/* Ends the exchange with what has been written, or with the failure. */
static void conclude(struct call *c, const struct error *failure) {
    int status = failure ? dialect_http_status(failure->code) : 200;
    if (failure)
        c->dialect->write_error(&c->reply, failure);
    if (c->reply.begun) {
        if (failure)
            api_count_error(c->api, status);
        http_stream_end(c->exchange);
    } else {
        add_headers(c);
        if (failure)
            api_reply_error(c->api, c->exchange, status, &c->whole);
        else if (c->dialect->encodes)
            http_reply(c->exchange, status, "application/octet-stream", &c->encoding.file);
        else
            http_reply(c->exchange, status, "application/json", &c->whole);
    }
    log_call(c, c->gone ? STATUS_CLIENT_LEFT : status, status >= 429 ? failure : NULL);
    release(c);
}

static void write_answer(struct call *c) {
    if (c->request.stream && !c->reply.begun) {
        add_headers(c);
        http_stream_begin(c->exchange, c->dialect->stream_type);
        c->reply.out = http_stream_buffer(c->exchange);
    }
    c->dialect->write(&c->reply);
    c->reply.begun = c->request.stream;
    answer_sent(&c->request.answer);
}

static void count_token(struct call *c, const Pb__Output *output) {
    struct metrics *m = &c->api->metrics;
    uint64_t now = clock_ns();
    m->generation_tokens++;
    if (c->first_token_at) {
        metrics_observe(m, STAGE_NEXT_TOKEN, now - c->last_token_at);
    } else {
        c->first_token_at = now;
        c->queue_us = output->queue_us;
        c->prefill_us = output->prefill_us;
        c->request.cached_tokens = MIN(output->cached_tokens, c->request.prompt.n_tokens);
        m->prompt_tokens += c->request.prompt.n_tokens;
        m->prefix_queries += c->api->service.prefix_caching ? c->request.prompt.n_tokens : 0;
        m->prefix_hits += c->request.cached_tokens;
        metrics_observe(m, STAGE_FIRST_TOKEN, now - c->arrived_at);
        metrics_observe(m, STAGE_WORKER_QUEUE, c->queue_us * NS_PER_US);
        metrics_observe(m, STAGE_PREFILL, c->prefill_us * NS_PER_US);
    }
    c->last_token_at = now;
}

/* Counts more bytes against the call, whether or not they fit. Returns all that is in use. */
static uint64_t count_bytes(struct call *c, uint64_t bytes) {
    c->body_bytes += bytes;
    c->api->body_bytes += bytes;
    return c->api->body_bytes + http_server_unsent_bytes(c->api->server);
}

/* An answer's length is unknown until it ends, and its limit is usually far off. So it is counted
 * as it grows, which turns new requests away, and has as much again before it fails itself. */
static bool keep_token(struct call *c, size_t text_bytes) {
    uint64_t limit = (uint64_t)c->api->service.options->body_memory;
    size_t picks = 1 + c->request.answer.top_logprobs;
    if (count_bytes(c, text_bytes + picks * sizeof(struct pick)) <= 2 * limit)
        return true;
    error_set(&c->error, ST_BUSY,
              "answers in progress have outgrown --body-memory (%" PRIu64
              "); a streamed one needs none",
              limit);
    return false;
}

static bool on_token(void *owner, const Pb__Output *output) {
    struct call *c = owner;
    count_token(c, output);
    size_t text_before = c->request.answer.text.len;
    answer_push(&c->request.answer, output);
    if (c->request.answer.finish)
        return false;
    if (!c->request.stream)
        return keep_token(c, c->request.answer.text.len - text_before);
    write_answer(c);
    http_stream_flush(c->exchange);
    if (c->reply.out->len > SLOW_READER_BYTES)
        dispatch_pause(c->api->dispatch, c->job, true);
    return true;
}

static void end_generation(struct call *c, const struct error *failure) {
    struct metrics *m = &c->api->metrics;
    struct answer *answer = &c->request.answer;
    if (c->gone) {
        m->outcomes[OUTCOME_ABORT]++;
    } else if (!failure) {
        answer_close(answer);
        m->outcomes[answer->finish == FINISH_STOP ? OUTCOME_STOP : OUTCOME_LENGTH]++;
        metrics_observe(m, STAGE_WHOLE, clock_ns() - c->arrived_at);
        write_answer(c);
    }
}

static void on_rows(void *owner, const Pb__Rows *rows) {
    struct call *c = owner;
    encoding_put(&c->encoding, rows);
}

static void on_end(void *owner, const struct error *failure) {
    struct call *c = owner;
    c->job = NULL;
    if (c->error.code != ST_OK)
        failure = &c->error;
    if (c->dialect->write)
        end_generation(c, failure);
    conclude(c, failure);
}

static void cut_picture(struct task *task) {
    struct cutting *t = (struct cutting *)task;
    const struct request *r = &t->call->request;
    const struct prompt_picture *picture = &r->prompt.pictures[t->picture];
    struct image *images = xcalloc(picture->n_spans, sizeof *images);
    t->status = tiling_cut(&picture->tiling, r->images[t->picture], images, &t->error);
    if (t->status != ST_OK)
        error_prefix(&t->error, "image %u", t->picture + 1);
    for (uint32_t i = 0; t->status == ST_OK && i < picture->n_spans; i++) {
        t->tiles[i] = (struct cut_tile){.image = images[i]};
        if (r->service->options->embedding_cache_bytes)
            t->tiles[i].key = request_name_tile(r, &images[i]);
    }
    free(images);
}

static void on_picture_cut(struct task *task) {
    struct cutting *t = (struct cutting *)task;
    dispatch_cut_done(t->call->api->dispatch, t->cut, t->status == ST_OK ? t->tiles : NULL,
                      &t->error, clock_ns());
    release(t->call);
    free(t);
}

static void start_cutting(void *owner, uint32_t picture, struct cut *cut) {
    struct call *c = owner;
    uint32_t n_tiles = c->request.prompt.pictures[picture].n_spans;
    struct cutting *t = xmalloc(sizeof *t + n_tiles * sizeof *t->tiles);
    *t = (struct cutting){.task = {.run = cut_picture, .finish = on_picture_cut},
                          .call = c,
                          .picture = picture,
                          .cut = cut};
    c->holders++;
    task_pool_add(c->api->cutters, &t->task);
}

struct dispatch_actions call_actions(void) {
    return (struct dispatch_actions){
        .cut = start_cutting, .token = on_token, .rows = on_rows, .end = on_end};
}

static void on_gone(void *context) {
    struct call *c = context;
    c->gone = true;
    if (c->job)
        dispatch_cancel(c->api->dispatch, c->job, clock_ns());
}

static void on_drained(void *context) {
    struct call *c = context;
    dispatch_pause(c->api->dispatch, c->job, false);
}

static void read_body(struct task *task) {
    struct call *c = (struct call *)task;
    if (!c->gone && c->dialect->read(&c->request, c->http, &c->whole, &c->error) == ST_OK &&
        (c->dialect->write || c->dialect->encodes))
        request_name_content(&c->request);
    json_decref(c->request.json);
    c->request.json = NULL;
}

static enum status check_open(bool closed, struct error *err) {
    return closed ? error_set(err, ST_UNAVAILABLE, "the router is shutting down") : ST_OK;
}

static enum status reserve(struct call *c, uint64_t bytes, const char *what) {
    uint64_t limit = (uint64_t)c->api->service.options->body_memory;
    if (count_bytes(c, bytes) <= limit)
        return ST_OK;
    return error_set(&c->error, c->body_bytes > limit ? ST_TOO_LARGE : ST_BUSY,
                     "%s of %" PRIu64
                     " bytes does not fit in what is left of --body-memory (%" PRIu64 ")",
                     what, bytes, limit);
}

/* A small body can make a long prompt. The dispatcher has its own copy of the ids. */
static uint64_t prompt_bytes(const struct prompt *prompt) {
    uint64_t values = (uint64_t)prompt->n_tokens * (prompt->positions ? 5 : 2);
    return values * sizeof(uint32_t) + (uint64_t)prompt->n_spans * SPAN_BYTES;
}

/* Leaves no job if the reply is already complete. */
static enum status submit(struct call *c) {
    struct request *r = &c->request;
    bool encodes = c->dialect->encodes;
    if (c->gone || (!encodes && !c->dialect->write))
        return ST_OK;
    TRY(check_open(c->api->out_of_time, &c->error));
    metrics_observe(&c->api->metrics, STAGE_PLAN, c->planned_at - c->arrived_at);
    TRY(reserve(c, prompt_bytes(&r->prompt) + r->settings.n_marks * sizeof(uint32_t), "a prompt"));
    if (encodes) {
        uint32_t width = r->service->model->hidden_size;
        TRY(reserve(c, encoding_most_bytes(&r->prompt, width), "a reply"));
        TRY(encoding_open(&c->encoding, &r->prompt, width, &c->error));
        if (r->prompt.n_spans == 0)
            return ST_OK;
    }
    struct job_spec spec = {.owner = c,
                            .prompt = &r->prompt,
                            .settings = &r->settings,
                            .report = &c->report,
                            .given = r->given.data ? &r->given : NULL,
                            .encode_only = encodes,
                            .contents = r->contents,
                            .open_ended = !r->max_tokens_field};
    return dispatch_submit(c->api->dispatch, &spec, c->planned_at, &c->job, &c->error);
}

static void on_body_read(struct task *task) {
    struct call *c = (struct call *)task;
    c->planned_at = clock_ns();
    if (c->error.code != ST_OK || submit(c) != ST_OK)
        conclude(c, &c->error);
    else if (!c->job)
        on_end(c, NULL);
}

static enum status admit(struct call *c) {
    int64_t max_requests = c->api->service.options->max_requests;
    TRY(check_open(c->api->draining, &c->error));
    if (c->api->n_calls > max_requests)
        return error_set(&c->error, ST_BUSY, "the router is at --max-requests (%" PRId64 ")",
                         max_requests);
    return reserve(c, c->http->body_len, "a body");
}

void call_start(struct api *api, struct http_exchange *x, const char *path,
                const struct dialect *dialect) {
    const struct http_request *http = http_request_of(x);
    struct call *c = xmalloc(sizeof *c);
    *c = (struct call){
        .reading = {.run = read_body, .finish = on_body_read},
        .api = api,
        .path = path,
        .dialect = dialect,
        .exchange = x,
        .http = http,
        .holders = 1,
        .reply = {.request = &c->request, .created = time(NULL), .out = &c->whole},
    };
    c->arrived_at = c->planned_at = clock_ns();
    request_init(&c->request, &api->service, http->request_id, status_max_model_len(api));
    api->n_calls++;
    if (admit(c) != ST_OK) {
        conclude(c, &c->error);
        return;
    }
    task_pool_add(api->readers, &c->reading);
    http_observe(x, (struct http_observer){on_gone, on_drained, c});
}
