#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/queue.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/http/internal.h"

enum {
    SMALL_UPLOAD_BYTES = 64 << 10, /* never held back, so that probes and short prompts get in */
    UNSENT_BYTES = 64 << 10,       /* in the kernel, which would hide megabytes of a slow reader */
    ACCEPTS_A_TURN = 64,
};

#define PACE_INTERVAL_NS (5 * NS_PER_MS)

struct connection {
    TAILQ_ENTRY(connection) entry;
    struct connections *all;
    h2o_socket_t *socket;
    h2o_socket_cb held_reader; /* h2o's, while its upload is held back */
    int lingering_fd;          /* a copy that outlives h2o's socket, or -1 */
    uint64_t lingers_until;    /* 0 while the socket is h2o's */
    bool lent;                 /* a handler has its body, and counts that itself */
    bool hung_up;
};

struct connections {
    TAILQ_HEAD(, connection) list; /* oldest first */
    h2o_accept_ctx_t *accept;
    h2o_socket_t *listener;
    const struct http_config *config;
    uint32_t count, max_count;
    int write_timeout_ms;
    uint64_t paced_at;
};

static void on_acceptable(h2o_socket_t *listener, const char *failure);

static void on_closed(void *context);

static void take_socket(struct connection *c, h2o_socket_t *socket) {
    c->socket = socket;
    c->held_reader = NULL;
    c->lingering_fd = -1;
    socket->on_close.cb = on_closed;
    socket->on_close.data = c;
}

static void discard_input(h2o_socket_t *socket, const char *failure) {
    ssize_t n = recv(h2o_socket_get_fd(socket), NULL, INT32_MAX, MSG_TRUNC | MSG_DONTWAIT);
    if (failure || n == 0 || (n < 0 && errno != EAGAIN))
        h2o_socket_close(socket);
}

static void start_lingering(struct connection *c) {
    shutdown(c->lingering_fd, SHUT_WR);
    take_socket(c, h2o_evloop_socket_create(c->all->accept->ctx->loop, c->lingering_fd,
                                            H2O_SOCKET_FLAG_DONT_READ));
    c->lingers_until = clock_ns() + (uint64_t)(c->all->config->upload_timeout * 1e9);
    h2o_socket_read_start(c->socket, discard_input);
}

static struct connection *connection_of(h2o_req_t *req) {
    return req->conn->callbacks->get_socket(req->conn)->on_close.data;
}

void connections_lend_body(h2o_req_t *req, bool lent) {
    connection_of(req)->lent = lent;
}

void connections_linger(h2o_req_t *req) {
    struct connection *c = connection_of(req);
    c->lingering_fd = fcntl(h2o_socket_get_fd(c->socket), F_DUPFD_CLOEXEC, 0);
}

static void on_closed(void *context) {
    struct connection *c = context;
    struct connections *all = c->all;
    if (c->lingering_fd >= 0) {
        start_lingering(c);
        return;
    }
    TAILQ_REMOVE(&all->list, c, entry);
    free(c);
    if (all->count-- == all->max_count && all->listener)
        h2o_socket_read_start(all->listener, on_acceptable);
}

static void adopt(struct connections *all, h2o_socket_t *socket) {
    int fd = h2o_socket_get_fd(socket);
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &all->write_timeout_ms, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){UNSENT_BYTES}, sizeof(int));
    struct connection *c = xmalloc(sizeof *c);
    *c = (struct connection){.all = all};
    take_socket(c, socket);
    TAILQ_INSERT_TAIL(&all->list, c, entry);
    if (++all->count == all->max_count)
        h2o_socket_read_stop(all->listener);
    h2o_accept(all->accept, socket);
}

static void on_acceptable(h2o_socket_t *listener, const char *failure) {
    (void)failure;
    struct connections *all = listener->data;
    for (int i = 0; i < ACCEPTS_A_TURN && all->count < all->max_count; i++) {
        h2o_socket_t *socket = h2o_evloop_socket_accept(listener);
        if (!socket)
            return;
        adopt(all, socket);
    }
}

struct connections *connections_new(h2o_accept_ctx_t *accept, int listener,
                                    const struct http_config *config) {
    struct connections *all = xmalloc(sizeof *all);
    *all = (struct connections){
        .accept = accept,
        .listener =
            h2o_evloop_socket_create(accept->ctx->loop, listener, H2O_SOCKET_FLAG_DONT_READ),
        .config = config,
        .max_count = config->max_connections,
        .write_timeout_ms = (int)(config->slow_reader_timeout * 1000),
    };
    TAILQ_INIT(&all->list);
    all->listener->data = all;
    h2o_socket_read_start(all->listener, on_acceptable);
    return all;
}

static void hold(struct connection *c, bool held) {
    if (held && !c->held_reader) {
        c->held_reader = c->socket->_cb.read;
        h2o_socket_read_stop(c->socket);
    } else if (!held && c->held_reader) {
        h2o_socket_read_start(c->socket, c->held_reader);
        c->held_reader = NULL;
    }
}

/* A body's buffer outlives its handler while the reply waits for the client, and for as long as any
 * byte of another request follows it. Buffers grow by doubling. */
static size_t uploaded_bytes(const struct connection *c) {
    const h2o_buffer_t *input = c->socket->input;
    return c->lent ? 0 : MAX(input->size, input->capacity / 2);
}

static void hang_up(struct connection *c) {
    c->hung_up = true;
    hold(c, false);
    shutdown(h2o_socket_get_fd(c->socket), SHUT_RDWR);
}

/* With a reset: after a plain close, a client whose window is full goes on waiting for minutes. */
static void drop(struct connection *c) {
    struct linger reset = {.l_onoff = 1};
    setsockopt(h2o_socket_get_fd(c->socket), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    hang_up(c);
}

/* Or anyone could fill the uploads' memory, and hold up those who have a key. */
static int drop_if_unauthorized(h2o_req_t *req, void *context) {
    const struct http_config *config = ((struct connections *)context)->config;
    struct connection *c = connection_of(req);
    if (uploaded_bytes(c) <= SMALL_UPLOAD_BYTES)
        return 0;
    ssize_t at = h2o_find_header(&req->headers, H2O_TOKEN_AUTHORIZATION, -1);
    h2o_iovec_t header = at < 0 ? h2o_iovec_init("", 0) : req->headers.entries[at].value;
    char *authorization = xmemdup(header.base, header.len); /* the request's pool only grows */
    if (!config->is_authorized(config->context, authorization))
        drop(c);
    free(authorization);
    return 0;
}

/* h2o buffers a body whole before any handler runs, and has no limit over all connections. The
 * oldest upload is always read, so one of them always finishes. */
void connections_pace_uploads(struct connections *all) {
    uint64_t now = clock_ns();
    if (now - all->paced_at < PACE_INTERVAL_NS)
        return;
    all->paced_at = now;
    size_t total = 0;
    struct connection *c;
    TAILQ_FOREACH(c, &all->list, entry) {
        total += uploaded_bytes(c);
        if (c->lingers_until && now > c->lingers_until)
            drop(c);
    }
    bool full = total > all->config->upload_memory, oldest = true;
    h2o_context_t *h2o = all->accept->ctx;
    if (full)
        h2o->globalconf->http1.callbacks.foreach_request(h2o, drop_if_unauthorized, all);
    TAILQ_FOREACH(c, &all->list, entry) {
        bool reading = c->held_reader || h2o_socket_is_reading(c->socket);
        if (uploaded_bytes(c) <= SMALL_UPLOAD_BYTES || c->hung_up || !reading)
            continue;
        hold(c, full && !oldest);
        oldest = false;
    }
}

uint32_t connections_count(const struct connections *all) {
    return all->count;
}

void connections_free(struct connections *all) {
    h2o_socket_close(all->listener);
    all->listener = NULL;
    struct connection *c;
    TAILQ_FOREACH(c, &all->list, entry)
        hang_up(c);
    while (all->count)
        h2o_evloop_run(all->accept->ctx->loop, INT32_MAX);
    free(all);
}
