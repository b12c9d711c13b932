/* One POST: admitted, read on a thread, and given room. call_jobs.c takes it from there. */
#include "router/api/call.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"

enum { SPAN_BYTES = 256 }; /* what the dispatcher keeps for each */
enum { FETCH_THREADS = 64 };

void call_release(struct call *c) {
    if (--c->holders)
        return;
    c->api->n_calls--;
    c->api->body_bytes -= c->body_bytes;
    request_free(&c->request);
    buf_free(&c->whole);
    encoding_free(&c->encoding);
    free(c->runs);
    free(c);
}

uint64_t call_count_bytes(struct call *c, uint64_t bytes) {
    c->body_bytes += bytes;
    c->api->body_bytes += bytes;
    return c->api->body_bytes + http_server_unsent_bytes(c->api->server);
}

static void on_gone(void *context) {
    struct call *c = context;
    c->gone = true;
    call_cancel(c);
}

static void on_drained(void *context) {
    call_resume(context);
}

static void read_body(struct task *task) {
    struct call *c = (struct call *)task;
    struct request *r = &c->request;
    if (!c->gone && c->dialect->read(r, c->http, &c->whole, &c->error) == ST_OK &&
        !c->dialect->take && (c->dialect->write || (c->dialect->encodes && r->prompt.n_spans)))
        request_branch_choices(r);
    json_decref(r->json);
    r->json = NULL;
}

static enum status check_open(bool closed, struct error *err) {
    return closed ? error_set(err, ST_UNAVAILABLE, "the router is shutting down") : ST_OK;
}

static enum status reserve(struct call *c, uint64_t bytes, const char *what) {
    uint64_t limit = (uint64_t)c->api->service.options->body_memory;
    if (call_count_bytes(c, bytes) <= limit)
        return ST_OK;
    return error_set(&c->error, c->body_bytes > limit ? ST_TOO_LARGE : ST_BUSY,
                     "%s of %" PRIu64
                     " bytes does not fit in what is left of --body-memory (%" PRIu64 ")",
                     what, bytes, limit);
}

/* A small body can make long prompts. The dispatcher has its own copy of each branch's ids. */
static uint64_t branch_bytes(const struct request *r) {
    uint64_t values = 0, bytes = r->grammar.len;
    for (uint32_t i = 0; i < r->n_branches; i++) {
        const struct branch *b = &r->branches[i];
        values += b->prompt.n_tokens;
        bytes += (uint64_t)b->prompt.n_spans * SPAN_BYTES + stops_bytes(&b->answer.stops);
        if (i == 0 || b->owns_prompt)
            values +=
                (uint64_t)b->prompt.n_tokens * (b->prompt.positions ? 4 : 1) + b->settings.n_marks;
    }
    return bytes + values * sizeof(uint32_t);
}

static enum status make_room(struct call *c) {
    struct request *r = &c->request;
    if (c->gone || (!c->dialect->encodes && !c->dialect->write))
        return ST_OK;
    TRY(check_open(c->api->out_of_time, &c->error));
    metrics_observe(&c->api->metrics, STAGE_PLAN, c->planned_at - c->arrived_at);
    TRY(reserve(c, branch_bytes(r), "a prompt"));
    if (!c->dialect->encodes)
        return ST_OK;
    uint32_t width = r->service->model->hidden_size;
    TRY(reserve(c, encoding_most_bytes(&r->prompt, width), "a reply"));
    return encoding_open(&c->encoding, &r->prompt, width, &c->error);
}

static bool is_unwanted(void *context) {
    const struct call *c = context;
    return c->gone || c->api->out_of_time;
}

static void fetch_pictures(struct task *task) {
    struct call *c = (struct call *)task;
    c->error = (struct error){0};
    downloads_fetch(&c->request.downloads, c->api->service.options, c->planned_at, is_unwanted, c,
                    &c->error);
}

static void on_body_read(struct task *task);

static void on_pictures_fetched(struct task *task) {
    struct call *c = (struct call *)task;
    struct request *r = &c->request, first = *r;
    c->planned_at = clock_ns();
    if (check_open(c->api->out_of_time, &c->error) != ST_OK || c->error.code != ST_OK ||
        reserve(c, downloads_bytes(&r->downloads), "a download")) {
        call_conclude(c);
        return;
    }
    r->downloads = (struct downloads){0};
    request_free(r);
    request_init(r, first.service, first.id, first.max_model_len);
    r->downloads = first.downloads;
    c->task = (struct task){.run = read_body, .finish = on_body_read};
    task_pool_add(c->api->readers, &c->task);
}

static void start_fetching(struct call *c) {
    if (!c->api->fetchers)
        c->api->fetchers = task_pool_new(c->api->server, FETCH_THREADS);
    c->task = (struct task){.run = fetch_pictures, .finish = on_pictures_fetched};
    task_pool_add(c->api->fetchers, &c->task);
}

static void on_body_read(struct task *task) {
    struct call *c = (struct call *)task;
    c->planned_at = clock_ns();
    if (c->request.downloads.awaited)
        start_fetching(c);
    else if (c->error.code != ST_OK || make_room(c) != ST_OK)
        call_conclude(c);
    else
        call_run(c);
}

static enum status admit(struct call *c) {
    const struct service *service = &c->api->service;
    int64_t max_requests = service->options->max_requests;
    TRY(check_open(c->api->draining, &c->error));
    if (service->no_generation && c->dialect->write && !c->dialect->take)
        return error_set(&c->error, ST_INVALID, "%s", service->no_generation);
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
        .task = {.run = read_body, .finish = on_body_read},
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
        call_conclude(c);
        return;
    }
    task_pool_add(api->readers, &c->task);
    http_observe(x, (struct http_observer){on_gone, on_drained, c});
}
