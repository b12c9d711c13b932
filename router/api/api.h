/* api.h: the routes, and the state that they share. Loop thread only. */
#pragma once

#include "lib/options/api_keys.h"
#include "router/api/dialect.h"
#include "router/dispatch/dispatch.h"
#include "router/runtime/tasks.h"
#include "router/web/web.h"

/* Set the first group of fields and leave the rest zero. */
struct api {
    struct service service;
    struct api_keys keys;
    struct web web;
    struct dispatch *dispatch;
    /* Apart, so that no request waits to be read behind other people's pictures. */
    struct task_pool *readers, *cutters;
    struct http_server *server;
    int64_t started; /* Unix time */

    struct task_pool *fetchers; /* made for the first URL; they mostly wait */
    struct metrics metrics;
    uint32_t n_calls;
    uint64_t body_bytes;
    bool stopping;           /* /health says so */
    bool draining;           /* new requests are turned away */
    atomic_bool out_of_time; /* and so are those still being read; fetching threads see it too */
};

/* ---- routes.c ---- */

/* The HTTP server's callbacks; the context is the api. */
void api_handle(void *context, struct http_exchange *x);
void api_refuse_long_body(void *context, const struct http_request *head, struct buf *reply,
                          struct buf *id);
bool api_is_authorized(void *context, const char *authorization);
/* NULL unless the path is that of a POST with a dialect. */
const struct dialect *api_dialect(const char *path);
/* Counts an error and ends the exchange with the JSON in `body`. */
void api_reply_error(struct api *api, struct http_exchange *x, int status, struct buf *body);
void api_count_error(struct api *api, int status);

/* ---- call.c ---- */

/* Sees a POST through, from its body to the end of its reply. */
void call_start(struct api *api, struct http_exchange *x, const char *path,
                const struct dialect *dialect);
/* The dispatcher's actions, all but `send`. */
struct dispatch_actions call_actions(void);

/* ---- status.c: the GET routes, which each write a body and return its status ---- */

int status_live(struct api *api, struct buf *out);
int status_health(struct api *api, struct buf *out);
int status_models(struct api *api, struct buf *out);
int status_metrics(struct api *api, struct buf *out);
int status_version(struct api *api, struct buf *out);
int status_playground(struct api *api, struct buf *out);
int status_openapi(struct api *api, struct buf *out);
/* The workers', or the model's own until one has joined. */
uint32_t status_max_model_len(const struct api *api);

/* ---- decision/route.c: a GET route like those ---- */

int decision_list(struct api *api, struct buf *out);

/* ---- cluster.c: a GET route like those, and two POSTs that are answered at once ---- */

int cluster_list(struct api *api, struct buf *out);
enum status cluster_drain(struct api *api, const struct http_request *http, struct buf *out,
                          struct error *err);
enum status cluster_resume(struct api *api, const struct http_request *http, struct buf *out,
                           struct error *err);
