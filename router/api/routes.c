#include <inttypes.h>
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
    {"/v1/systemone", .dialect = &decision_dialect},
    {"/v1/decisions", .dialect = &decision_dialect},
    {"/v1/systemone/models", .page = decision_list, JSON},
    {"/v1/models", .page = status_models, JSON},
    {"/v1/cluster", .page = cluster_list, JSON},
    {"/v1/cluster/drain", .command = cluster_drain},
    {"/v1/cluster/resume", .command = cluster_resume},
    {"/live", .page = status_live, JSON, true},
    {"/health", .page = status_health, JSON, true},
    {"/metrics", .page = status_metrics, "text/plain; version=0.0.4; charset=utf-8", true},
    {"/version", .page = status_version, JSON, true},
    {"/openapi.json", .page = status_openapi, JSON, true},
    {"/", .page = status_playground, "text/html; charset=utf-8", true},
};

static enum error_cause cause_of(int status) {
    switch (status) {
    case 401:
    case 403:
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

bool api_is_authorized(void *context, const char *authorization) {
    return api_keys_admit(&((struct api *)context)->keys, authorization);
}

static const struct route *find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(routes[i].path, path) == 0)
            return &routes[i];
    return NULL;
}

const struct dialect *api_dialect(const char *path) {
    const struct route *route = find_route(path);
    return route ? route->dialect : NULL;
}

/* The decision API has its own words for each refusal. */
static bool is_decision_path(const char *path) {
    return strncmp(path, "/v1/systemone", 13) == 0 || strncmp(path, "/v1/decisions", 13) == 0;
}

static int check_method(struct http_exchange *x, const struct route *route, struct error *why) {
    const char *given = http_request_of(x)->method, *method = route->page ? "GET" : "POST";
    if (strcmp(given, method) == 0 || (route->page && strcmp(given, "HEAD") == 0))
        return 200;
    http_add_header(x, "allow", route->page ? "GET, HEAD" : "POST");
    if (is_decision_path(route->path))
        error_set(why, ST_INVALID, "%s answers %s only", route->path, method);
    else
        error_set(why, ST_INVALID, "%s takes %s, not %.20s", route->path, method, given);
    return 405;
}

/* Returns 200, or the status of the refusal in `why`. */
static int check(const struct api *api, struct http_exchange *x, const struct route *route,
                 struct error *why) {
    const struct http_request *request = http_request_of(x);
    bool decision = is_decision_path(request->path);
    if (!(route && route->needs_no_key) && !api_keys_admit(&api->keys, request->authorization)) {
        http_add_header(x, "www-authenticate", "Bearer");
        error_set(why, ST_INVALID,
                  decision ? "a valid bearer key is required"
                           : "the API key is missing or wrong: send Authorization: Bearer KEY");
        return 401;
    }
    if (!route) {
        error_set(why, ST_NOT_FOUND,
                  decision ? "nothing is served at %.200s" : "there is no route %.200s",
                  request->path);
        return 404;
    }
    /* A form on any site can post, with no preflight. */
    if (route->command && request->foreign) {
        error_set(why, ST_INVALID, "the page's site is not one of --allowed-origins");
        return 403;
    }
    return check_method(x, route, why);
}

/* For a request that had no stages. An unknown path is the client's own text, so it is left out. */
static void log_request(const char *id, const struct route *route, int status) {
    log_info("request id=%s route=%s status=%d", id, route ? route->path : "-", status);
}

static void write_refusal(struct buf *out, const char *path, int status, const struct error *why) {
    if (is_decision_path(path) || strcmp(path, "/generate") == 0)
        generate_dialect.write_error(&(struct reply){.out = out}, why);
    else
        openai_write_error_object(out, status, why->text);
}

void api_refuse_long_body(void *context, const struct http_request *head, struct buf *reply,
                          struct buf *id) {
    struct api *api = context;
    char name[REQUEST_ID_BYTES];
    request_name(name, head->request_id);
    buf_puts(id, name);
    log_request(name, find_route(head->path), 413);
    api_count_error(api, 413);
    struct error why;
    error_set(&why, ST_TOO_LARGE, "the request body is larger than --max-body-bytes (%" PRId64 ")",
              api->service.options->max_body_bytes);
    /* /generate's clients know this one refusal in OpenAI's shape. */
    write_refusal(reply, is_decision_path(head->path) ? head->path : "", 413, &why);
}

static void reply_with_page(struct api *api, struct http_exchange *x, const struct route *route) {
    struct buf body = {0};
    http_add_header(x, "x-content-type-options", "nosniff");
    if (route->page == status_playground)
        http_add_header(x, "content-security-policy", api->web.policy);
    http_reply(x, route->page(api, &body), route->page_type, &body);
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
    if (status == 200 && route->page) {
        reply_with_page(api, x, route);
        return;
    }
    struct buf body = {0};
    if (status == 200)
        status = dialect_http_status(route->command(api, request, &body, &why));
    log_request(id, route, status);
    if (status == 200) {
        http_reply(x, status, JSON, &body);
        return;
    }
    write_refusal(&body, request->path, status, &why);
    api_reply_error(api, x, status, &body);
}
