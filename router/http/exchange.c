#include <sys/epoll.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/http/internal.h"

struct http_exchange {
    h2o_generator_t generator;
    struct exchanges *all;
    h2o_req_t *req; /* NULL once h2o has let go of it */
    int fd;
    struct http_request request;
    struct http_observer observer;
    struct buf sending, backlog; /* h2o takes one write at a time, and borrows its bytes */
    size_t reply_bytes;
    bool watched, in_flight, ended;
};

static void unwatch(struct http_exchange *x) {
    if (x->watched)
        epoll_ctl(x->all->hangups, EPOLL_CTL_DEL, x->fd, NULL);
    x->watched = false;
}

static void report_gone(struct http_exchange *x) {
    if (!x->watched)
        return;
    unwatch(x);
    x->observer.gone(x->observer.context);
}

static void destroy(struct http_exchange *x) {
    x->all->unsent_bytes -= x->reply_bytes;
    buf_free(&x->sending);
    buf_free(&x->backlog);
    free(x);
}

/* The request's pool is the only thing that h2o releases however a request ends. */
static void on_request_disposed(void *slot) {
    struct http_exchange *x = *(struct http_exchange **)slot;
    x->all->open--;
    x->req = NULL;
    if (x->ended)
        destroy(x);
    else
        report_gone(x);
}

void exchanges_notice_hangups(void *context) {
    struct exchanges *all = context;
    struct epoll_event event;
    while (epoll_wait(all->hangups, &event, 1, 0) == 1) {
        struct http_exchange *x = event.data.ptr;
        /* The next write now fails, and that makes h2o close the connection. */
        x->req->http1_is_persistent = 0;
        shutdown(x->fd, SHUT_RDWR);
        report_gone(x);
    }
}

static void send_backlog(struct http_exchange *x) {
    struct buf spare = x->sending;
    x->sending = x->backlog;
    x->backlog = spare;
    x->backlog.len = 0;
    x->in_flight = true;
    h2o_iovec_t bytes = h2o_iovec_init(x->sending.data, x->sending.len);
    h2o_send(x->req, &bytes, bytes.len > 0,
             x->ended ? H2O_SEND_STATE_FINAL : H2O_SEND_STATE_IN_PROGRESS);
}

static void on_sent(h2o_generator_t *generator, h2o_req_t *req) {
    (void)req;
    struct http_exchange *x = (struct http_exchange *)generator;
    x->in_flight = false;
    if (x->ended || x->backlog.len)
        send_backlog(x);
    else if (x->watched)
        x->observer.drained(x->observer.context);
}

static const char *copy_text(h2o_req_t *req, h2o_iovec_t text) {
    return h2o_strdup(&req->pool, text.base, text.len).base;
}

const char *exchange_copy_header(h2o_req_t *req, const char *name) {
    ssize_t at = h2o_find_header_by_str(&req->headers, name, strlen(name), -1);
    return at < 0 ? "" : copy_text(req, req->headers.entries[at].value);
}

struct http_request exchange_copy_head(h2o_req_t *req) {
    return (struct http_request){.method = copy_text(req, req->method),
                                 .path = copy_text(req, req->path_normalized),
                                 .content_type = exchange_copy_header(req, "content-type"),
                                 .authorization = exchange_copy_header(req, "authorization"),
                                 .request_id = exchange_copy_header(req, "x-request-id"),
                                 .body = req->entity.base ? req->entity.base : "",
                                 .body_len = req->entity.len};
}

struct http_exchange *exchange_new(struct exchanges *all, h2o_req_t *req, bool foreign) {
    struct http_exchange *x = xmalloc(sizeof *x);
    *x = (struct http_exchange){
        .generator.proceed = on_sent,
        .all = all,
        .req = req,
        .fd = h2o_socket_get_fd(req->conn->callbacks->get_socket(req->conn)),
        .request = exchange_copy_head(req),
    };
    x->request.foreign = foreign;
    *(struct http_exchange **)h2o_mem_alloc_shared(&req->pool, sizeof x, on_request_disposed) = x;
    all->open++;
    connections_lend_body(req, true);
    return x;
}

const struct http_request *http_request_of(const struct http_exchange *x) {
    return &x->request;
}

void http_observe(struct http_exchange *x, struct http_observer observer) {
    x->observer = observer;
    x->watched = true;
    epoll_ctl(x->all->hangups, EPOLL_CTL_ADD, x->fd,
              &(struct epoll_event){.events = EPOLLRDHUP, .data.ptr = x});
}

void exchange_add_header(void *req, const char *name, const char *value) {
    h2o_req_t *r = req;
    h2o_iovec_t copy = h2o_strdup(&r->pool, value, SIZE_MAX);
    h2o_add_header_by_str(&r->pool, &r->res.headers, name, strlen(name), 0, NULL, copy.base,
                          copy.len);
}

void http_add_header(struct http_exchange *x, const char *name, const char *value) {
    exchange_add_header(x->req, name, value);
}

static const char *reason_phrase(int status) {
    static const struct {
        int status;
        const char *phrase;
    } phrases[] = {
        {200, "OK"},
        {400, "Bad Request"},
        {401, "Unauthorized"},
        {403, "Forbidden"},
        {404, "Not Found"},
        {405, "Method Not Allowed"},
        {413, "Content Too Large"},
        {422, "Unprocessable Content"},
        {429, "Too Many Requests"},
        {503, "Service Unavailable"},
    };
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (phrases[i].status == status)
            return phrases[i].phrase;
    return "Internal Server Error";
}

static void start_response(struct http_exchange *x, int status, const char *content_type) {
    h2o_req_t *req = x->req;
    if (x->all->last)
        req->http1_is_persistent = 0;
    req->res.status = status;
    req->res.reason = reason_phrase(status);
    h2o_add_header(&req->pool, &req->res.headers, H2O_TOKEN_CONTENT_TYPE, NULL, content_type,
                   strlen(content_type));
    h2o_start_response(req, &x->generator);
}

void http_reply(struct http_exchange *x, int status, const char *content_type, struct buf *body) {
    x->req->res.content_length = body->len;
    if (strcmp(x->request.method, "HEAD") == 0)
        buf_free(body);
    x->reply_bytes = body->len;
    x->all->unsent_bytes += body->len;
    x->backlog = *body;
    *body = (struct buf){0};
    start_response(x, status, content_type);
    http_stream_end(x);
}

void http_stream_begin(struct http_exchange *x, const char *content_type) {
    http_add_header(x, "cache-control", "no-cache");
    http_add_header(x, "x-accel-buffering", "no"); /* or nginx holds tokens back */
    /* HTTP/1.0 has no chunks, so only closing can end the body. */
    if (x->req->version < 0x101)
        x->req->http1_is_persistent = 0;
    start_response(x, 200, content_type);
}

struct buf *http_stream_buffer(struct http_exchange *x) {
    return &x->backlog;
}

void http_stream_flush(struct http_exchange *x) {
    if (x->req && !x->in_flight)
        send_backlog(x);
}

void http_stream_end(struct http_exchange *x) {
    unwatch(x);
    x->ended = true;
    if (!x->req) {
        destroy(x);
        return;
    }
    connections_lend_body(x->req, false);
    http_stream_flush(x);
}
