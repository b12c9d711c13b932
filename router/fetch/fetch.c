/* Addresses are judged as libcurl opens each socket, so no answer from DNS and no spelling of a
 * host gets round the rule. Redirects are followed here, so that each URL is checked alike. */
#include "router/fetch/fetch.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/version.h"
#include "router/fetch/reach.h"

enum { AT_ONCE = 4, MAX_URL_BYTES = 16384, POLL_MS = 100 };

/* So 240 lookups may be left behind at once, and then four a second. */
#define LOOKUP_COST_NS (250 * NS_PER_MS)
#define LOOKUP_CREDIT_NS (60 * NS_PER_S)

struct transfer {
    struct fetching *fetching;
    struct download *download;
    CURL *easy; /* NULL while the place is free */
    CURLU *url;
    uint32_t redirects;
    bool looked_up;      /* its host's name is known to be no longer with the resolver */
    const char *refused; /* the kind of an address that was not tried */
    struct error error;
};

struct fetching {
    const struct fetch_rules *rules;
    CURLM *multi;
    struct curl_slist *headers;
    uint64_t bytes;
    struct transfer transfers[AT_ONCE];
};

static enum status check_parts(CURLU *url, const char *hosts, struct error *err) {
    char *scheme = NULL, *host = NULL;
    enum status status = ST_OK;
    if (curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) != CURLUE_OK ||
        (strcmp(scheme, "http") != 0 && strcmp(scheme, "https") != 0))
        status = error_set(err, ST_INVALID, "only http and https URLs are fetched");
    else if (hosts && (curl_url_get(url, CURLUPART_HOST, &host, 0) != CURLUE_OK ||
                       !reach_lists_host(hosts, host)))
        status = error_set(err, ST_INVALID, "its host is not among --allowed-media-domains");
    curl_free(scheme);
    curl_free(host);
    return status;
}

/* The caller releases *out, after a failure too. */
static enum status parse_url(const char *text, const char *hosts, CURLU **out, struct error *err) {
    *out = curl_url();
    unsigned flags = CURLU_NON_SUPPORT_SCHEME | CURLU_ALLOW_SPACE | CURLU_URLENCODE;
    if (strlen(text) > MAX_URL_BYTES)
        return error_set(err, ST_INVALID, "the URL is longer than %d bytes", MAX_URL_BYTES);
    if (!*out || curl_url_set(*out, CURLUPART_URL, text, flags) != CURLUE_OK)
        return error_set(err, ST_INVALID, "the URL is malformed");
    return check_parts(*out, hosts, err);
}

enum status fetch_check_url(const char *url, const char *hosts, struct error *err) {
    CURLU *parsed;
    enum status status = parse_url(url, hosts, &parsed, err);
    curl_url_cleanup(parsed);
    return status;
}

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *to) {
    (void)purpose;
    struct transfer *t = context;
    const struct fetch_rules *rules = t->fetching->rules;
    t->looked_up = true;
    const char *kind = rules->refusal ? rules->refusal(&to->addr) : NULL;
    if (!kind)
        return socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
    t->refused = kind;
    return CURL_SOCKET_BAD;
}

static long status_of(const struct transfer *t) {
    long status = 0;
    curl_easy_getinfo(t->easy, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static enum status make_room(struct transfer *t, size_t len) {
    const struct fetch_rules *rules = t->fetching->rules;
    curl_off_t promised = 0;
    curl_easy_getinfo(t->easy, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &promised);
    t->fetching->bytes += len;
    uint64_t in_flight = atomic_fetch_add(rules->bytes_in_flight, len) + len;
    if (MAX((uint64_t)MAX(promised, 0), t->download->file.len + len) > rules->max_file_bytes)
        return error_set(&t->error, ST_TOO_LARGE,
                         "the file is larger than --max-image-bytes (%" PRIu64 ")",
                         rules->max_file_bytes);
    if (t->fetching->bytes > rules->max_total_bytes)
        return error_set(&t->error, ST_TOO_LARGE,
                         "the request's files are together larger than --max-body-bytes (%" PRIu64
                         ")",
                         rules->max_total_bytes);
    if (in_flight > rules->max_bytes_in_flight)
        return error_set(&t->error, ST_BUSY, "files being fetched fill --body-memory (%" PRIu64 ")",
                         rules->max_bytes_in_flight);
    return ST_OK;
}

/* The body of a redirect or of an error counts against the limits, and is dropped. */
static size_t on_bytes(char *data, size_t size, size_t count, void *context) {
    struct transfer *t = context;
    if (make_room(t, size * count) != ST_OK)
        return 0;
    if (status_of(t) == 200)
        buf_append(&t->download->file, data, size * count);
    return size * count;
}

/* A lookup cannot be cancelled, so closing either waits for it or leaves its thread behind. */
static void leave_lookup(struct transfer *t) {
#if LIBCURL_VERSION_NUM >= 0x075700
    atomic_uint_fast64_t *paid_at = t->fetching->rules->lookups_paid_at;
    uint_fast64_t now = clock_ns(), seen = *paid_at;
    while (seen < now + LOOKUP_CREDIT_NS &&
           !atomic_compare_exchange_weak(paid_at, &seen, MAX(seen, now) + LOOKUP_COST_NS))
        continue;
    curl_easy_setopt(t->easy, CURLOPT_QUICK_EXIT, (long)(seen < now + LOOKUP_CREDIT_NS));
#else
    (void)t;
#endif
}

static void close_transfer(struct transfer *t) {
    if (t->easy && !t->looked_up)
        leave_lookup(t);
    if (t->easy)
        curl_multi_remove_handle(t->fetching->multi, t->easy);
    curl_easy_cleanup(t->easy);
    curl_url_cleanup(t->url);
    t->easy = NULL;
    t->url = NULL;
    t->looked_up = false;
}

static enum status open_transfer(struct transfer *t, const char *url) {
    TRY(parse_url(url, t->fetching->rules->hosts, &t->url, &t->error));
    CURL *easy = t->easy = curl_easy_init();
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates)
        curl_easy_setopt(easy, CURLOPT_CAINFO, certificates);
    curl_easy_setopt(easy, CURLOPT_CURLU, t->url);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "tessera/" TESSERA_VERSION);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, t->fetching->headers);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, t);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, t);
    /* A proxy from the environment would connect to addresses that were never judged. */
    if (!easy || (t->fetching->rules->refusal && curl_easy_setopt(easy, CURLOPT_PROXY, "")) ||
        curl_multi_add_handle(t->fetching->multi, easy) != CURLM_OK)
        return error_set(&t->error, ST_NO_MEMORY, "no memory to fetch it");
    return ST_OK;
}

static enum status follow(struct transfer *t, const char *location) {
    uint32_t most = t->fetching->rules->max_redirects;
    if (t->redirects++ == most)
        return error_set(&t->error, ST_INVALID,
                         "it redirects more often than --max-image-redirects (%" PRIu32 ")", most);
    char *url = xstrdup(location);
    close_transfer(t);
    enum status status = open_transfer(t, url);
    free(url);
    return status;
}

static enum status end_transfer(struct transfer *t, CURLcode result) {
    t->looked_up = true;
    TRY(t->error.code);
    long status = status_of(t);
    char *location = NULL;
    curl_easy_getinfo(t->easy, CURLINFO_REDIRECT_URL, &location);
    if (location)
        return follow(t, location);
    if (result == CURLE_COULDNT_CONNECT && t->refused)
        return error_set(&t->error, ST_INVALID,
                         "its host has a %s address, and --allow-private-image-urls is off",
                         t->refused);
    if (status && status != 200)
        return error_set(&t->error, ST_INVALID, "its server answered with status %ld", status);
    if (result != CURLE_OK)
        return error_set(&t->error, ST_INVALID, "%s", curl_easy_strerror(result));
    close_transfer(t);
    return ST_OK;
}

static enum status blame(const struct transfer *t, struct error *err) {
    *err = t->error;
    return error_prefix(err, "%s could not be fetched%s", t->download->label,
                        t->redirects ? " after a redirect" : "");
}

static enum status collect(struct fetching *f, struct error *err) {
    int left;
    curl_multi_perform(f->multi, &left);
    for (CURLMsg *message; (message = curl_multi_info_read(f->multi, &left));) {
        char *context;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &context);
        struct transfer *t = (struct transfer *)context;
        if (end_transfer(t, message->data.result) != ST_OK)
            return blame(t, err);
    }
    return ST_OK;
}

static enum status run(struct fetching *f, struct download *next, const struct download *end,
                       struct error *err) {
    for (;;) {
        struct transfer *busy = NULL;
        for (struct transfer *t = f->transfers; t < f->transfers + AT_ONCE; t++) {
            if (!t->easy && next < end) {
                *t = (struct transfer){.fetching = f, .download = next++};
                if (open_transfer(t, t->download->url) != ST_OK)
                    return blame(t, err);
            }
            if (t->easy && (!busy || t->download < busy->download))
                busy = t;
        }
        if (!busy)
            return ST_OK;
        if (f->rules->is_abandoned(f->rules->context) || clock_ns() >= f->rules->deadline_ns) {
            error_set(&busy->error, ST_INVALID, "it did not come within --image-fetch-timeout");
            return blame(busy, err);
        }
        curl_multi_poll(f->multi, NULL, 0, POLL_MS, NULL);
        TRY(collect(f, err));
    }
}

enum status fetch_all(struct download *downloads, size_t count, const struct fetch_rules *rules,
                      struct error *err) {
    /* Servers that choose a format by this header would otherwise be free to send AVIF. */
    static const char accept[] = "Accept: image/png, image/jpeg, image/webp, image/gif, */*;q=0.1";
    struct fetching f = {rules, curl_multi_init(), .headers = curl_slist_append(NULL, accept)};
    enum status status = f.multi ? run(&f, downloads, downloads + count, err)
                                 : error_set(err, ST_BUSY, "no resources to fetch pictures with");
    for (size_t i = 0; i < AT_ONCE; i++)
        close_transfer(&f.transfers[i]);
    curl_multi_cleanup(f.multi);
    curl_slist_free_all(f.headers);
    *rules->bytes_in_flight -= f.bytes;
    return status;
}
