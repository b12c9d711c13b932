#include "deploy/http.h"

#include <curl/curl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"
#include "lib/base/mem.h"
#include "lib/base/version.h"

enum { MAX_JSON_BYTES = 16 << 20 };

struct http {
    CURL *curl;
    char *prefix;        /* of the URLs that may see the token */
    char *authorization; /* the header, or NULL */
    char failure[CURL_ERROR_SIZE];
};

struct transfer {
    struct http *http;
    uint64_t from, received;
    http_sink sink;
    void *context;
    struct error *err;
    enum status status; /* the sink's */
};

static size_t receive(char *data, size_t size, size_t count, void *arg) {
    struct transfer *t = arg;
    size_t len = size * count;
    uint64_t start = http_status(t->http) == 206 ? t->from : 0;
    t->status = t->sink(t->context, start + t->received, data, len, t->err);
    t->received += len;
    return t->status == ST_OK ? len : 0;
}

struct http *http_new(const char *base, const char *token, double timeout_seconds) {
    struct http *http = xcalloc(1, sizeof *http);
    CURL *curl = http->curl = curl_easy_init();
    http->prefix = xasprintf("%s/", base);
    /* libcurl drops this header when a redirect changes the host, the port or the scheme. */
    http->authorization =
        token ? xasprintf("Authorization: Bearer %.*s", (int)strcspn(token, "\r\n"), token) : NULL;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "tessera/" TESSERA_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->failure);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    if (timeout_seconds > 0) {
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
        curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)(timeout_seconds * 1000));
        return http;
    }
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 20L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, 60L);
    return http;
}

void http_free(struct http *http) {
    curl_easy_cleanup(http->curl);
    free(http->authorization);
    free(http->prefix);
    free(http);
}

void http_skip_verification(struct http *http) {
    curl_easy_setopt(http->curl, CURLOPT_SSL_VERIFYPEER, 0L);
    curl_easy_setopt(http->curl, CURLOPT_SSL_VERIFYHOST, 0L);
}

static enum status explain(const struct http *http, CURLcode code, struct error *err) {
    long status = http_status(http);
    if (code == CURLE_HTTP_RETURNED_ERROR)
        return error_set(err, status == 429 || status >= 500 ? ST_BUSY : ST_NOT_FOUND,
                         "HTTP status %ld", status);
    bool broke_off = status != 0 || code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR;
    return error_set(err, broke_off ? ST_BUSY : ST_UNAVAILABLE, "%s",
                     http->failure[0] ? http->failure : curl_easy_strerror(code));
}

/* A GET, or with a body a POST. */
static enum status perform(struct transfer *t, const char *url, const char *body) {
    struct http *http = t->http;
    struct curl_slist *headers = NULL;
    if (http->authorization && strncmp(url, http->prefix, strlen(http->prefix)) == 0)
        headers = curl_slist_append(headers, http->authorization);
    if (body) {
        headers = curl_slist_append(headers, "Content-Type: application/json");
        curl_easy_setopt(http->curl, CURLOPT_POSTFIELDS, body);
    } else {
        curl_easy_setopt(http->curl, CURLOPT_HTTPGET, 1L);
    }
    char range[32];
    snprintf(range, sizeof range, "%llu-", (unsigned long long)t->from);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(http->curl, CURLOPT_RANGE, t->from ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_FAILONERROR, body ? 0L : 1L);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, t);
    CURLcode code = curl_easy_perform(http->curl);
    curl_slist_free_all(headers);
    return t->status != ST_OK || code == CURLE_OK ? t->status : explain(http, code, t->err);
}

enum status http_get(struct http *http, const char *url, uint64_t from, http_sink sink,
                     void *context, struct error *err) {
    struct transfer t = {.http = http, .from = from, .sink = sink, .context = context, .err = err};
    return perform(&t, url, NULL);
}

static enum status collect(void *body, uint64_t offset, const char *data, size_t len,
                           struct error *err) {
    if (offset + len > MAX_JSON_BYTES)
        return error_set(err, ST_TOO_LARGE, "the reply is over %d MiB", MAX_JSON_BYTES >> 20);
    buf_append(body, data, len);
    return ST_OK;
}

static enum status perform_for_json(struct http *http, const char *url, const char *body,
                                    json_t **out, struct error *err) {
    struct buf reply = {0};
    struct transfer t = {.http = http, .sink = collect, .context = &reply, .err = err};
    json_error_t problem;
    enum status status = perform(&t, url, body);
    *out = NULL;
    if (status == ST_OK)
        *out = json_loadb(reply.len ? reply.data : "", reply.len, JSON_ALLOW_NUL, &problem);
    if (status == ST_OK && !*out)
        status = error_set(err, ST_INVALID, "the reply (HTTP status %ld) is not JSON: %s",
                           http_status(http), problem.text);
    buf_free(&reply);
    return status;
}

enum status http_get_json(struct http *http, const char *url, json_t **out, struct error *err) {
    return perform_for_json(http, url, NULL, out, err);
}

enum status http_post_json(struct http *http, const char *url, const json_t *body, json_t **out,
                           struct error *err) {
    char *text = json_dumps(body, JSON_COMPACT);
    enum status status = perform_for_json(http, url, text, out, err);
    free(text);
    return status;
}

long http_status(const struct http *http) {
    long status = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

const char *http_header(const struct http *http, const char *name) {
    struct curl_header *header;
    bool found = curl_easy_header(http->curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
    return found ? header->value : "";
}
