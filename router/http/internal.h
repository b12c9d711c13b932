/* internal.h: what the files of router/http share, h2o's types among it. */
#pragma once

#include <h2o.h>

#include "router/http/server.h"

/* h2o stops reading a connection while its request runs, and so sees a hang-up only when a write
 * fails. A private epoll set watches for them instead. */
struct exchanges {
    int hangups;
    uint32_t open;
    uint64_t unsent_bytes;
    bool last; /* each reply closes its connection */
};

struct http_exchange *exchange_new(struct exchanges *all, h2o_req_t *req, bool foreign);
/* Strings that last as long as the request. An absent header is "". */
const char *exchange_copy_header(h2o_req_t *req, const char *name);
struct http_request exchange_copy_head(h2o_req_t *req);
/* As http_add_header, for an h2o_req_t. */
void exchange_add_header(void *req, const char *name, const char *value);
/* For when `hangups` can be read; the context is the exchanges. */
void exchanges_notice_hangups(void *context);

struct connections;

/* Accepts from the listening descriptor, and takes it. Borrows the rest. */
struct connections *connections_new(h2o_accept_ctx_t *accept, int listener,
                                    const struct http_config *config);
/* Runs the loop until every connection has closed. */
void connections_free(struct connections *all);
uint32_t connections_count(const struct connections *all);
/* Between turns of the loop: holds back or releases uploads, to keep them within their memory. */
void connections_pace_uploads(struct connections *all);
/* While a handler has the body, it is no upload. */
void connections_lend_body(h2o_req_t *req, bool lent);
/* For a request whose body will not be read: once h2o has closed the connection, what still
 * arrives is thrown away, for as long as an upload may take. A reset would hide the reply. */
void connections_linger(h2o_req_t *req);

/* Leaves NULL if no certificate is configured. The error names the flag. */
enum status tls_open(const struct http_config *config, SSL_CTX **out, struct error *err);
