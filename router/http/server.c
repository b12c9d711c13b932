#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <sys/epoll.h>

#include "lib/base/mem.h"
#include "router/http/internal.h"

struct watch {
    struct watch *next;
    h2o_socket_t *socket;
    void (*ready)(void *context);
    void *context;
};

struct http_server {
    h2o_globalconf_t settings;
    h2o_context_t context;
    h2o_accept_ctx_t accept;
    struct http_config config;
    struct connections *connections;
    struct exchanges exchanges;
    struct watch *watches;
    char *url, *too_large_reply;
    bool closing;
};

static struct http_server *server_of(const h2o_req_t *req) {
    return H2O_STRUCT_FROM_MEMBER(struct http_server, context, req->conn->ctx);
}

static int on_request(h2o_handler_t *handler, h2o_req_t *req) {
    (void)handler;
    struct http_server *s = server_of(req);
    if (s->closing)
        h2o_send_error_503(req, "Service Unavailable", "", H2O_SEND_ERROR_HTTP1_CLOSE_CONNECTION);
    else
        s->config.handle(s->config.context, exchange_new(&s->exchanges, req));
    return 0;
}

static void send_too_large(h2o_ostream_t *self, h2o_req_t *req, h2o_iovec_t *theirs, size_t count,
                           h2o_send_state_t state) {
    (void)theirs, (void)count;
    h2o_iovec_t ours = h2o_iovec_init(server_of(req)->too_large_reply, req->res.content_length);
    h2o_ostream_send_next(self, req, &ours, 1, state);
}

/* h2o refuses a long body by itself, in plain text that does not name the limit. */
static void reword_too_large(h2o_filter_t *filter, h2o_req_t *req, h2o_ostream_t **slot) {
    (void)filter;
    if (req->res.status == 413) {
        const struct http_server *s = server_of(req);
        s->config.refused_long_body(s->config.context, exchange_copy_text(req, req->input.path),
                                    exchange_copy_header(req, "x-request-id"));
        req->res.content_length = strlen(s->too_large_reply);
        h2o_set_header(&req->pool, &req->res.headers, H2O_TOKEN_CONTENT_TYPE,
                       H2O_STRLIT("application/json"), 1);
        h2o_ostream_t *stream = h2o_add_ostream(req, sizeof *stream, slot);
        stream->do_send = send_too_large;
        slot = &stream->next;
    }
    h2o_setup_next_ostream(req, slot);
}

static int bind_and_listen(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static int open_listener(const struct http_config *config, struct error *err) {
    char port[8];
    snprintf(port, sizeof port, "%u", config->port);
    struct addrinfo *found;
    int failure =
        getaddrinfo(config->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (failure) {
        error_set(err, ST_INVALID, "--host %s: %s", config->host, gai_strerror(failure));
        return -1;
    }
    int fd = -1;
    for (const struct addrinfo *address = found; address && fd < 0; address = address->ai_next)
        fd = bind_and_listen(address);
    if (fd < 0)
        error_set(err, ST_IO, "cannot listen on --host %s --port %s: %s", config->host, port,
                  strerror(errno));
    freeaddrinfo(found);
    return fd;
}

static char *listener_address(int fd, const char *host) {
    struct sockaddr_storage address = {0};
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    int port = h2o_socket_getport((struct sockaddr *)&address);
    return xasprintf(strchr(host, ':') ? "http://[%s]:%d" : "http://%s:%d", host, port);
}

static void configure(struct http_server *s) {
    h2o_config_init(&s->settings);
    s->settings.server_name = h2o_iovec_init(H2O_STRLIT("tessera"));
    s->settings.max_request_entity_size = s->config.max_body_bytes;
    s->settings.http1.req_timeout = (uint64_t)(s->config.upload_timeout * 1000);
    /* This h2o's HTTP/2 predates the fixes for the stream-reset attacks. */
    s->settings.http1.upgrade_to_http2 = 0;
    /* Long bodies would otherwise go through a file in /tmp. */
    h2o_socket_buffer_mmap_settings.threshold = SIZE_MAX;

    h2o_hostconf_t *host =
        h2o_config_register_host(&s->settings, h2o_iovec_init(H2O_STRLIT("default")), 65535);
    h2o_pathconf_t *path = h2o_config_register_path(host, "/", 0);
    h2o_create_handler(path, sizeof(h2o_handler_t))->on_req = on_request;
    h2o_create_filter(&host->fallback_path, sizeof(h2o_filter_t))->on_setup_ostream =
        reword_too_large;
}

struct http_server *http_server_open(const struct http_config *config, struct error *err) {
    int listener = open_listener(config, err);
    if (listener < 0)
        return NULL;
    struct http_server *s = xcalloc(1, sizeof *s);
    s->config = *config;
    s->url = listener_address(listener, config->host);
    s->too_large_reply = xstrdup(config->too_large_reply);
    configure(s);
    h2o_context_init(&s->context, h2o_evloop_create(), &s->settings);
    s->accept = (h2o_accept_ctx_t){.ctx = &s->context, .hosts = s->settings.hosts};
    s->connections = connections_new(&s->accept, listener, config);
    s->exchanges.hangups = epoll_create1(EPOLL_CLOEXEC);
    http_server_watch(s, s->exchanges.hangups, exchanges_notice_hangups, &s->exchanges);
    return s;
}

void http_server_close(struct http_server *s) {
    if (!s)
        return;
    s->closing = true;
    for (struct watch *watch = s->watches, *next; watch; watch = next) {
        next = watch->next;
        h2o_socket_close(watch->socket);
        free(watch);
    }
    connections_free(s->connections);
    close(s->exchanges.hangups);
    h2o_evloop_t *loop = s->context.loop;
    h2o_context_dispose(&s->context);
    free(s->context.queue); /* h2o 2.2 destroys it but does not free it */
    h2o_evloop_destroy(loop);
    h2o_config_dispose(&s->settings);
    free(s->url);
    free(s->too_large_reply);
    free(s);
}

const char *http_server_url(const struct http_server *s) {
    return s->url;
}

static void on_readable(h2o_socket_t *socket, const char *failure) {
    (void)failure;
    const struct watch *watch = socket->data;
    watch->ready(watch->context);
}

void http_server_watch(struct http_server *s, int fd, void (*ready)(void *context), void *context) {
    /* h2o closes what it is given. */
    h2o_socket_t *socket = h2o_evloop_socket_create(s->context.loop, fcntl(fd, F_DUPFD_CLOEXEC, 0),
                                                    H2O_SOCKET_FLAG_DONT_READ);
    struct watch *watch = xmalloc(sizeof *watch);
    *watch = (struct watch){s->watches, socket, ready, context};
    s->watches = watch;
    socket->data = watch;
    h2o_socket_read_start(socket, on_readable);
}

void http_server_poll(struct http_server *s, bool wait) {
    h2o_evloop_run(s->context.loop, wait ? INT32_MAX : 0);
    connections_pace_uploads(s->connections);
}

void http_server_end_keep_alive(struct http_server *s) {
    s->exchanges.last = true;
}

uint32_t http_server_connections(const struct http_server *s) {
    return connections_count(s->connections);
}

uint64_t http_server_unsent_bytes(const struct http_server *s) {
    return s->exchanges.unsent_bytes;
}

bool http_server_idle(const struct http_server *s) {
    return s->exchanges.open == 0;
}
