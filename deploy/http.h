/* http.h: blocking requests over libcurl, which keeps connections between them. Main thread. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "lib/base/error.h"

struct http;

/* Takes the bytes at `offset` of the resource. The offset falls back to 0 if the server will not
 * resume. A failure ends the transfer. */
typedef enum status (*http_sink)(void *context, uint64_t offset, const char *data, size_t len,
                                 struct error *err);

/* `token` (or NULL) is sent as a bearer token to URLs under `base`, and never past a redirect to
 * another host. With a timeout the client is for a router, and goes straight to it. With 0 it is
 * for downloads: it follows proxies and redirects, and gives up only on a transfer that stalls. */
struct http *http_new(const char *base, const char *token, double timeout_seconds);
void http_free(struct http *http);
/* For our own child, whose certificate names the public host and not the address that it bound. */
void http_skip_verification(struct http *http);

/* Feeds the sink from byte `from` on. ST_BUSY if the same call may work later (a broken
 * transfer, 429, 5xx), ST_UNAVAILABLE if nobody answered, ST_NOT_FOUND for any other refusal. */
enum status http_get(struct http *http, const char *url, uint64_t from, http_sink sink,
                     void *context, struct error *err);
/* The same for a JSON document, which the caller releases. */
enum status http_get_json(struct http *http, const char *url, json_t **out, struct error *err);
/* Posts JSON and reads the JSON of the reply, whatever its status. */
enum status http_post_json(struct http *http, const char *url, const json_t *body, json_t **out,
                           struct error *err);

/* Of the last reply, until the next call: its status or 0, and a header or "". */
long http_status(const struct http *http);
const char *http_header(const struct http *http, const char *name);
