#include <netinet/tcp.h>
#include <sys/queue.h>

#include "lib/base/clock.h"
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
};

struct connections {
    TAILQ_HEAD(, connection) list; /* oldest first */
    h2o_accept_ctx_t *accept;
    h2o_socket_t *listener;
    uint32_t count, max_count;
    size_t upload_memory;
    int write_timeout_ms;
    uint64_t paced_at;
};

static void on_acceptable(h2o_socket_t *listener, const char *failure);

static void on_closed(void *context) {
    struct connection *c = context;
    struct connections *all = c->all;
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
    *c = (struct connection){.all = all, .socket = socket};
    TAILQ_INSERT_TAIL(&all->list, c, entry);
    socket->on_close.cb = on_closed;
    socket->on_close.data = c;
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
        .max_count = config->max_connections,
        .upload_memory = config->upload_memory,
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

static size_t uploaded_bytes(const struct connection *c) {
    bool uploading = c->held_reader || h2o_socket_is_reading(c->socket);
    return uploading ? c->socket->input->size : 0;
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
    TAILQ_FOREACH(c, &all->list, entry)
        total += uploaded_bytes(c);
    bool oldest = true;
    TAILQ_FOREACH(c, &all->list, entry) {
        if (uploaded_bytes(c) <= SMALL_UPLOAD_BYTES)
            continue;
        hold(c, total > all->upload_memory && !oldest);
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
    TAILQ_FOREACH(c, &all->list, entry) {
        hold(c, false);
        shutdown(h2o_socket_get_fd(c->socket), SHUT_RDWR);
    }
    while (all->count)
        h2o_evloop_run(all->accept->ctx->loop, INT32_MAX);
    free(all);
}
