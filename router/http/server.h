/* server.h: the HTTP/1.1 server, and the router's one event loop. Loop thread only. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"
#include "router/http/cors.h"
#include "router/http/exchange.h"

struct http_config {
    const char *host;
    uint16_t port;                   /* 0 takes a free one */
    uint32_t max_connections;        /* more wait in the kernel's backlog */
    const char *tls_chain, *tls_key; /* PEM files. With no chain there is no TLS */
    struct cors_config cors;
    size_t max_body_bytes;
    size_t upload_memory; /* past this in unfinished uploads, only the oldest is read */
    double upload_timeout, slow_reader_timeout; /* seconds */
    /* Gets each request whole, and must end the exchange, now or later. */
    void (*handle)(void *context, struct http_exchange *x);
    /* In place of `handle`, for a longer body: writes the JSON and the request id of the 413. */
    void (*refuse_long_body)(void *context, const struct http_request *head, struct buf *reply,
                             struct buf *id);
    /* Whether an upload with this Authorization header is worth memory that others wait for. */
    bool (*is_authorized)(void *context, const char *authorization);
    void *context;
};

struct http_server;

/* Listens at once. NULL on failure. */
struct http_server *http_server_open(const struct http_config *config, struct error *err);
/* Drops every connection. Each exchange must have been ended first. Accepts NULL. */
void http_server_close(struct http_server *s);
const char *http_server_url(const struct http_server *s);

/* Calls `ready` whenever the descriptor, which stays the caller's, can be read. Exchanges may be
 * written to only from such a callback, from `handle` or from an observer. */
void http_server_watch(struct http_server *s, int fd, void (*ready)(void *context), void *context);
/* Runs the callbacks of what has happened, or with `wait` of what happens next. */
void http_server_poll(struct http_server *s, bool wait);

/* From now on each reply closes its connection, so that a balancer can move the client. */
void http_server_end_keep_alive(struct http_server *s);

uint32_t http_server_connections(const struct http_server *s);
/* The size of the whole replies that their clients have not yet taken. */
uint64_t http_server_unsent_bytes(const struct http_server *s);
/* Whether every reply has been handed to the kernel. */
bool http_server_idle(const struct http_server *s);
