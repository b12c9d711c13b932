/* What a call leaves behind: its headers, its body and its line in the log. */
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "router/api/call.h"
#include "router/output/json_out.h"

enum { STATUS_CLIENT_LEFT = 499 }; /* in the log only, as nginx has it */

/* The worst of each figure among the jobs. */
static struct job_report report_of(const struct call *c) {
    struct job_report all = {0};
    for (uint32_t i = 0; i < c->n_started; i++) {
        const struct job_report *one = &c->runs[i].report;
        all.preprocess_ns = MAX(all.preprocess_ns, one->preprocess_ns);
        all.tile_queue_ns = MAX(all.tile_queue_ns, one->tile_queue_ns);
        all.encode_ns = MAX(all.encode_ns, one->encode_ns);
        all.attempts = MAX(all.attempts, one->attempts);
    }
    return all;
}

/* Writes each stage's name, `equals` and its milliseconds, with `separator` between stages. */
static void write_times(const struct call *c, const char *equals, const char *separator,
                        struct buf *out) {
    struct job_report report = report_of(c);
    const struct {
        const char *name;
        uint64_t ns;
    } stages[] = {
        {"plan", c->planned_at - c->arrived_at},
        {"preprocess", report.preprocess_ns},
        {"tile_queue", report.tile_queue_ns},
        {"encode", report.encode_ns},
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
    const struct prompt *prompt = r->n_branches ? &r->branches[0].prompt : &r->prompt;
    struct usage usage = request_usage(r);
    struct buf times = {0};
    write_times(c, "_ms=", " ", &times);
    if (failure) {
        buf_puts(&times, " error=");
        json_out_string(&times, failure->text);
    }
    log_write(status == 500 ? LOG_LEVEL_ERROR : LOG_LEVEL_INFO,
              "request id=%s route=%s status=%d images=%u tiles=%u prompt_tokens=%u "
              "output_tokens=%u attempts=%u %s",
              r->id, c->path, status, r->n_images, r->n_images ? prompt->n_spans : 0,
              MAX(usage.prompt_tokens, prompt->n_tokens), usage.output_tokens,
              report_of(c).attempts, times.data);
    buf_free(&times);
}

void call_write(struct call *c, struct branch *branch) {
    if (branch && !c->reply.begun) {
        add_headers(c);
        http_stream_begin(c->exchange, c->dialect->stream_type);
        c->reply.out = http_stream_buffer(c->exchange);
    }
    c->reply.branch = branch;
    c->dialect->write(&c->reply);
    if (!branch)
        return;
    c->reply.begun = branch->begun = true;
    answer_sent(&branch->answer);
}

static int status_of(const struct call *c) {
    if (c->error.code != ST_OK && c->dialect->error_status)
        return c->dialect->error_status(&c->request, &c->error);
    return dialect_http_status(c->error.code);
}

void call_conclude(struct call *c) {
    bool failed = c->error.code != ST_OK;
    int status = status_of(c);
    if (failed)
        c->dialect->write_error(&c->reply, &c->error);
    if (c->reply.begun) {
        if (failed)
            api_count_error(c->api, status);
        http_stream_end(c->exchange);
    } else {
        add_headers(c);
        if (failed)
            api_reply_error(c->api, c->exchange, status, &c->whole);
        else if (c->dialect->encodes)
            http_reply(c->exchange, status, "application/octet-stream", &c->encoding.file);
        else
            http_reply(c->exchange, status, "application/json", &c->whole);
    }
    log_call(c, c->gone ? STATUS_CLIENT_LEFT : status, status >= 429 ? &c->error : NULL);
    call_release(c);
}
