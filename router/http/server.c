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
    struct cors cors;
    char *url;
    bool closing;
};

static struct http_server *server_of(const h2o_req_t *req) {
    return H2O_STRUCT_FROM_MEMBER(struct http_server, context, req->conn->ctx);
}

static const char *mark_origin(h2o_req_t *req) {
    const char *origin = exchange_copy_header(req, "origin");
    cors_mark_reply(&server_of(req)->cors, origin, exchange_add_header, req);
    return origin;
}

/* It carries no key, so it is answered before any route can ask for one. */
static bool answer_preflight(h2o_req_t *req) {
    const char *method = exchange_copy_header(req, "access-control-request-method");
    if (!*method || !h2o_memis(req->method.base, req->method.len, H2O_STRLIT("OPTIONS")))
        return false;
    cors_mark_preflight(&server_of(req)->cors, method,
                        exchange_copy_header(req, "access-control-request-headers"),
                        exchange_add_header, req);
    req->res.status = 200;
    req->res.reason = "OK";
    req->res.content_length = 0;
    h2o_send_inline(req, "", 0);
    return true;
}

/* Browsers send Sec-Fetch-Site only over HTTPS and to loopback, but Origin with every POST. */
static bool is_from_another_site(h2o_req_t *req, const char *origin) {
    const char *site = exchange_copy_header(req, "sec-fetch-site");
    if (*site || !*origin)
        return strcmp(site, "cross-site") == 0 || strcmp(site, "same-site") == 0;
    const char *host = strstr(origin, "://");
    return !host ||
           !h2o_lcstris(req->authority.base, req->authority.len, host + 3, strlen(host + 3));
}

static int on_request(h2o_handler_t *handler, h2o_req_t *req) {
    (void)handler;
    struct http_server *s = server_of(req);
    const char *origin = mark_origin(req);
    bool allowed = cors_allows(&s->cors, origin);
    bool foreign = !allowed && is_from_another_site(req, origin);
    if (s->closing)
        h2o_send_error_503(req, "Service Unavailable", "", H2O_SEND_ERROR_HTTP1_CLOSE_CONNECTION);
    else if (!allowed || !answer_preflight(req))
        s->config.handle(s->config.context, exchange_new(&s->exchanges, req, foreign));
    return 0;
}

struct rewording {
    h2o_ostream_t stream;
    h2o_iovec_t reply;
};

static void send_reworded(h2o_ostream_t *self, h2o_req_t *req, h2o_iovec_t *theirs, size_t count,
                          h2o_send_state_t state) {
    (void)theirs, (void)count;
    h2o_ostream_send_next(self, req, &((struct rewording *)self)->reply, 1, state);
}

static h2o_iovec_t refuse_long_body(h2o_req_t *req) {
    const struct http_config *config = &server_of(req)->config;
    struct http_request head = exchange_copy_head(req);
    struct buf json = {0}, id = {0};
    config->refuse_long_body(config->context, &head, &json, &id);
    h2o_iovec_t reply = h2o_strdup(&req->pool, json.data, json.len);
    req->res.content_length = reply.len;
    h2o_set_header(&req->pool, &req->res.headers, H2O_TOKEN_CONTENT_TYPE,
                   H2O_STRLIT("application/json"), 1);
    exchange_add_header(req, "x-request-id", id.data);
    mark_origin(req);
    connections_linger(req);
    buf_free(&json);
    buf_free(&id);
    return reply;
}

/* h2o refuses a long body by itself, in plain text that does not name the limit. */
static void reword_too_large(h2o_filter_t *filter, h2o_req_t *req, h2o_ostream_t **slot) {
    (void)filter;
    if (req->res.status == 413) {
        struct rewording *r = (struct rewording *)h2o_add_ostream(req, sizeof *r, slot);
        r->stream.do_send = send_reworded;
        r->reply = refuse_long_body(req);
        slot = &r->stream.next;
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

static char *listener_address(int fd, const struct http_config *config) {
    struct sockaddr_storage address = {0};
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    int port = h2o_socket_getport((struct sockaddr *)&address);
    return xasprintf(strchr(config->host, ':') ? "%s://[%s]:%d" : "%s://%s:%d",
                     config->tls_chain ? "https" : "http", config->host, port);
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

static void release(struct http_server *s) {
    SSL_CTX_free(s->accept.ssl_ctx);
    cors_close(&s->cors);
    free(s->url);
    free(s);
}

struct http_server *http_server_open(const struct http_config *config, struct error *err) {
    struct http_server *s = xcalloc(1, sizeof *s);
    int listener = -1;
    if (cors_open(&s->cors, &config->cors, err) != ST_OK ||
        tls_open(config, &s->accept.ssl_ctx, err) != ST_OK ||
        (listener = open_listener(config, err)) < 0) {
        release(s);
        return NULL;
    }
    s->config = *config;
    s->url = listener_address(listener, config);
    configure(s);
    h2o_context_init(&s->context, h2o_evloop_create(), &s->settings);
    s->accept.ctx = &s->context;
    s->accept.hosts = s->settings.hosts;
    s->connections = connections_new(&s->accept, listener, &s->config);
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
    release(s);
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
