#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "router/api/api.h"
#include "router/api/openai.h"

#define JSON "application/json"

/* A POST has a dialect or a command, and a GET a page. */
static const struct route {
    const char *path;
    const struct dialect *dialect;
    enum status (*command)(struct api *api, const struct http_request *http, struct buf *out,
                           struct error *err);
    int (*page)(struct api *api, struct buf *out);
    const char *page_type;
    bool needs_no_key;
} routes[] = {
    {"/v1/chat/completions", .dialect = &chat_dialect},
    {"/v1/completions", .dialect = &completions_dialect},
    {"/generate", .dialect = &generate_dialect},
    {"/tokenize", .dialect = &tokenize_dialect},
    {"/detokenize", .dialect = &detokenize_dialect},
    {"/encode", .dialect = &encode_dialect},
    {"/v1/models", .page = status_models, JSON},
    {"/v1/cluster", .page = cluster_list, JSON},
    {"/v1/cluster/drain", .command = cluster_drain},
    {"/v1/cluster/resume", .command = cluster_resume},
    {"/live", .page = status_live, JSON, true},
    {"/health", .page = status_health, JSON, true},
    {"/metrics", .page = status_metrics, "text/plain; version=0.0.4; charset=utf-8", true},
};

static enum error_cause cause_of(int status) {
    switch (status) {
    case 401:
        return CAUSE_UNAUTHORIZED;
    case 404:
        return CAUSE_NOT_FOUND;
    case 413:
        return CAUSE_TOO_LARGE;
    case 429:
        return CAUSE_OVERLOADED;
    case 503:
        return CAUSE_UNAVAILABLE;
    default:
        return status < 500 ? CAUSE_INVALID : CAUSE_INTERNAL;
    }
}

void api_count_error(struct api *api, int status) {
    api->metrics.errors[cause_of(status)]++;
}

void api_reply_error(struct api *api, struct http_exchange *x, int status, struct buf *body) {
    api_count_error(api, status);
    if (status == 429 || status == 503)
        http_add_header(x, "retry-after", "1");
    http_reply(x, status, JSON, body);
}

/* Digests have one length, so the time taken says nothing of the key's either. */
static bool has_key(const struct http_request *request, const char *key) {
    if (strncasecmp(request->authorization, "Bearer ", 7) != 0)
        return false;
    const char *given = request->authorization + 7;
    given += strspn(given, " ");
    unsigned char ours[SHA256_DIGEST_LENGTH], theirs[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)key, strlen(key), ours);
    SHA256((const unsigned char *)given, strlen(given), theirs);
    return CRYPTO_memcmp(ours, theirs, sizeof ours) == 0;
}

static const struct route *find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(routes[i].path, path) == 0)
            return &routes[i];
    return NULL;
}

/* Returns 200, or the status of the refusal in `why`. */
static int check(const struct api *api, struct http_exchange *x, const struct route *route,
                 struct error *why) {
    const struct http_request *request = http_request_of(x);
    const char *key = api->service.options->api_key;
    if (key && !(route && route->needs_no_key) && !has_key(request, key)) {
        http_add_header(x, "www-authenticate", "Bearer");
        error_set(why, ST_INVALID,
                  "the API key is missing or wrong: send Authorization: Bearer KEY");
        return 401;
    }
    if (!route) {
        error_set(why, ST_NOT_FOUND, "there is no route %.200s", request->path);
        return 404;
    }
    const char *method = route->page ? "GET" : "POST";
    if (strcmp(request->method, method) != 0 &&
        !(route->page && strcmp(request->method, "HEAD") == 0)) {
        http_add_header(x, "allow", route->page ? "GET, HEAD" : "POST");
        error_set(why, ST_INVALID, "%s takes %s, not %.20s", route->path, method, request->method);
        return 405;
    }
    return 200;
}

/* For a request that had no stages. An unknown path is the client's own text, so it is left out. */
static void log_request(const char *id, const struct route *route, int status) {
    log_info("request id=%s route=%s status=%d", id, route ? route->path : "-", status);
}

void api_note_long_body(void *context, const char *path, const char *request_id) {
    char id[REQUEST_ID_BYTES];
    request_name(id, request_id);
    log_request(id, find_route(path), 413);
    api_count_error(context, 413);
}

void api_handle(void *context, struct http_exchange *x) {
    struct api *api = context;
    const struct http_request *request = http_request_of(x);
    const struct route *route = find_route(request->path);
    struct error why = {0};
    int status = check(api, x, route, &why);
    if (status == 200 && route->dialect) {
        call_start(api, x, route->path, route->dialect);
        return;
    }
    char id[REQUEST_ID_BYTES];
    request_name(id, request->request_id);
    http_add_header(x, "x-request-id", id);
    struct buf body = {0};
    if (status == 200 && route->page) {
        http_reply(x, route->page(api, &body), route->page_type, &body);
        return;
    }
    if (status == 200)
        status = dialect_http_status(route->command(api, request, &body, &why));
    log_request(id, route, status);
    if (status == 200) {
        http_reply(x, status, JSON, &body);
        return;
    }
    if (route && route->dialect == &generate_dialect)
        route->dialect->write_error(&(struct reply){.out = &body}, &why);
    else
        openai_write_error_object(&body, status, why.text);
    api_reply_error(api, x, status, &body);
}
