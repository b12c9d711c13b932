/* exchange.h: one HTTP request and its reply. Loop thread only.
 *
 * An exchange lives until its owner ends it with http_reply or http_stream_end, whatever the client
 * does; what is written after the client has left is dropped. */
#pragma once

#include <stddef.h>

#include "lib/base/buf.h"

struct http_exchange;

/* Valid, on any thread, until the owner starts to reply. Absent headers are "". */
struct http_request {
    const char *method, *path;
    const char *content_type, *authorization, *request_id;
    bool foreign;     /* a browser sent it for a site that is neither ours nor allowed */
    const char *body; /* with no NUL after it */
    size_t body_len;
};

const struct http_request *http_request_of(const struct http_exchange *x);

/* Neither is called from inside a function of this header, or after the owner has ended. */
struct http_observer {
    void (*gone)(void *context);    /* the client has left; called once */
    void (*drained)(void *context); /* the stream's backlog has all gone out */
    void *context;
};

void http_observe(struct http_exchange *x, struct http_observer observer);

/* Before the reply starts. The name must be a literal; the value is copied. */
void http_add_header(struct http_exchange *x, const char *name, const char *value);
/* Ends the exchange with a whole reply, and takes the body's bytes. The type must be a literal. */
void http_reply(struct http_exchange *x, int status, const char *content_type, struct buf *body);

/* Starts a 200 of unknown length. Its head goes out with the first flush. */
void http_stream_begin(struct http_exchange *x, const char *content_type);
/* Where to append. Its length is the backlog: what still waits for the client after a flush. */
struct buf *http_stream_buffer(struct http_exchange *x);
void http_stream_flush(struct http_exchange *x);
/* Ends the exchange, once the backlog has been sent. */
void http_stream_end(struct http_exchange *x);
