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

struct http_exchange *exchange_new(struct exchanges *all, h2o_req_t *req);
/* Strings that last as long as the request. An absent header is "". */
const char *exchange_copy_text(h2o_req_t *req, h2o_iovec_t text);
const char *exchange_copy_header(h2o_req_t *req, const char *name);
/* For when `hangups` can be read; the context is the exchanges. */
void exchanges_notice_hangups(void *context);

struct connections;

/* Accepts from the listening descriptor, and takes it. */
struct connections *connections_new(h2o_accept_ctx_t *accept, int listener,
                                    const struct http_config *config);
/* Runs the loop until every connection has closed. */
void connections_free(struct connections *all);
uint32_t connections_count(const struct connections *all);
/* Between turns of the loop: holds back or releases uploads, to keep them within their memory. */
void connections_pace_uploads(struct connections *all);
