#include "loadtest/client.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/version.h"

enum { MAX_PAGE_BYTES = 16 << 20, METRICS_TIMEOUT_MS = 5000 };

struct client {
    const struct settings *settings;
    char *models_url, *metrics_url, *chat_url, *completions_url;
    struct curl_slist *headers;
    CURLM *multi;
};

struct transfer {
    CURL *easy;
    struct exchange *exchange;
    size_t uploaded;
    char detail[CURL_ERROR_SIZE];
};

struct client *client_new(const struct settings *s) {
    struct client *c = xcalloc(1, sizeof *c);
    int len = (int)strlen(s->base_url);
    len -= len >= 1 && s->base_url[len - 1] == '/';
    len -= len >= 3 && strncmp(s->base_url + len - 3, "/v1", 3) == 0 ? 3 : 0;
    c->settings = s;
    c->models_url = xasprintf("%.*s/v1/models", len, s->base_url);
    c->metrics_url = xasprintf("%.*s/metrics", len, s->base_url);
    c->completions_url = xasprintf("%.*s/v1/completions", len, s->base_url);
    c->chat_url = xasprintf("%.*s/v1/chat/completions", len, s->base_url);
    c->headers = curl_slist_append(NULL, "Content-Type: application/json");
    /* Waiting for "100 Continue" would add a round trip that API clients do not make. */
    c->headers = curl_slist_append(c->headers, "Expect:");
    if (s->api_key) {
        char *header = xasprintf("Authorization: Bearer %s", s->api_key);
        c->headers = curl_slist_append(c->headers, header);
        free(header);
    }
    c->multi = curl_multi_init();
    curl_multi_setopt(c->multi, CURLMOPT_MAXCONNECTS, (long)s->concurrency);
    return c;
}

void client_free(struct client *c) {
    curl_multi_cleanup(c->multi);
    curl_slist_free_all(c->headers);
    free(c->models_url);
    free(c->metrics_url);
    free(c->completions_url);
    free(c->chat_url);
    free(c);
}

static void open_transfer(const struct client *c, struct transfer *t, const char *url,
                          curl_write_callback write, void *target) {
    t->easy = curl_easy_init();
    curl_easy_setopt(t->easy, CURLOPT_URL, url);
    curl_easy_setopt(t->easy, CURLOPT_HTTPHEADER, c->headers);
    curl_easy_setopt(t->easy, CURLOPT_USERAGENT, "tessera-loadtest/" TESSERA_VERSION);
    curl_easy_setopt(t->easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(t->easy, CURLOPT_TIMEOUT_MS, (long)(c->settings->timeout * 1000));
    curl_easy_setopt(t->easy, CURLOPT_ERRORBUFFER, t->detail);
    curl_easy_setopt(t->easy, CURLOPT_WRITEFUNCTION, write);
    curl_easy_setopt(t->easy, CURLOPT_WRITEDATA, target);
    curl_easy_setopt(t->easy, CURLOPT_PRIVATE, t);
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates)
        curl_easy_setopt(t->easy, CURLOPT_CAINFO, certificates);
}

static long status_of(const struct transfer *t) {
    long status = 0;
    curl_easy_getinfo(t->easy, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static const char *detail_of(const struct transfer *t, CURLcode code) {
    return *t->detail ? t->detail : curl_easy_strerror(code);
}

static size_t collect(char *bytes, size_t size, size_t count, void *target) {
    struct buf *body = target;
    buf_append(body, bytes, size * count);
    return body->len <= MAX_PAGE_BYTES ? size * count : 0;
}

char *client_first_model(struct client *c, struct error *err) {
    struct transfer t = {0};
    struct buf body = {0};
    open_transfer(c, &t, c->models_url, collect, &body);
    CURLcode code = curl_easy_perform(t.easy);
    json_t *list = json_loadb(body.data, body.len, 0, NULL);
    const json_t *first = json_array_get(json_object_get(list, "data"), 0);
    const char *id = json_string_value(json_object_get(first, "id"));
    char *name = id ? xstrdup(id) : NULL;
    if (!name && code != CURLE_OK)
        error_set(err, ST_UNAVAILABLE, "%s: %s", c->models_url, detail_of(&t, code));
    else if (!name)
        error_set(err, ST_UNAVAILABLE, "%s names no model (status %ld); check %s", c->models_url,
                  status_of(&t), status_of(&t) == 401 ? "--api-key" : "the URL, or give --model");
    json_decref(list);
    buf_free(&body);
    curl_easy_cleanup(t.easy);
    return name;
}

char *client_metrics(struct client *c) {
    struct transfer t = {0};
    struct buf body = {0};
    open_transfer(c, &t, c->metrics_url, collect, &body);
    curl_easy_setopt(t.easy, CURLOPT_TIMEOUT_MS,
                     (long)MIN(c->settings->timeout * 1000, METRICS_TIMEOUT_MS));
    bool found = curl_easy_perform(t.easy) == CURLE_OK && status_of(&t) == 200;
    char *text = found ? buf_take(&body) : NULL;
    buf_free(&body);
    curl_easy_cleanup(t.easy);
    return text;
}

static size_t upload_part(char *bytes, size_t size, size_t count, void *source) {
    struct transfer *t = source;
    const struct request *r = &t->exchange->request;
    size_t len = MIN(size * count, r->hang_up_after - t->uploaded);
    memcpy(bytes, r->body.data + t->uploaded, len);
    t->uploaded += len;
    t->exchange->reply.hung_up = len == 0;
    return len ? len : CURL_READFUNC_ABORT;
}

static size_t receive(char *bytes, size_t size, size_t count, void *target) {
    struct transfer *t = target;
    bool more = reply_read(&t->exchange->reply, status_of(t), bytes, size * count, clock_ns());
    return more ? size * count : 0;
}

void client_send(struct client *c, struct exchange *e) {
    struct transfer *t = xcalloc(1, sizeof *t);
    t->exchange = e;
    const struct request *r = &e->request;
    open_transfer(c, t, r->route == ROUTE_CHAT ? c->chat_url : c->completions_url, receive, t);
    curl_easy_setopt(t->easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)r->body.len);
    if (r->hang_up == HANG_UP_AFTER_BYTES) {
        curl_easy_setopt(t->easy, CURLOPT_POST, 1L);
        curl_easy_setopt(t->easy, CURLOPT_READFUNCTION, upload_part);
        curl_easy_setopt(t->easy, CURLOPT_READDATA, t);
    } else {
        curl_easy_setopt(t->easy, CURLOPT_POSTFIELDS, r->body.data);
    }
    if (r->hang_up == HANG_UP_AFTER_MS)
        curl_easy_setopt(t->easy, CURLOPT_TIMEOUT_MS, (long)r->hang_up_after);
    curl_multi_add_handle(c->multi, t->easy);
}

void client_work(struct client *c, int wait_ms) {
    int running;
    curl_multi_poll(c->multi, NULL, 0, wait_ms, NULL);
    curl_multi_perform(c->multi, &running);
}

static const char *cause_of(CURLcode code) {
    switch (code) {
    case CURLE_OPERATION_TIMEDOUT:
        return "timeout";
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
        return "connection_lost";
    default:
        return "connect";
    }
}

struct exchange *client_finished(struct client *c) {
    int queued;
    const CURLMsg *done = curl_multi_info_read(c->multi, &queued);
    if (!done)
        return NULL;
    struct transfer *t;
    curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, (char **)&t);
    struct exchange *e = t->exchange;
    long status = status_of(t);
    if (e->request.hang_up == HANG_UP_AFTER_MS && done->data.result == CURLE_OPERATION_TIMEDOUT)
        e->reply.hung_up = true;
    /* A server that refuses a request may hang up on it, and then its status says more. */
    if (done->data.result != CURLE_OK && status <= 200 && !e->reply.hung_up)
        reply_fail(&e->reply, cause_of(done->data.result), detail_of(t, done->data.result));
    reply_end(&e->reply, status, clock_ns());
    curl_multi_remove_handle(c->multi, t->easy);
    curl_easy_cleanup(t->easy);
    free(t);
    return e;
}
