#include "router/http/cors.h"

#include <curl/curl.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"

#define SEPARATORS ", "
#define EXPOSED "X-Request-Id, Server-Timing, Retry-After"
#define PREFLIGHT_SECONDS "600"

typedef bool word_check(const char *word, size_t len);

static bool is_token(const char *word, size_t len) {
    for (size_t i = 0; i < len; i++)
        if (word[i] <= ' ' || word[i] > '~' || strchr("\"'[],", word[i]))
            return false;
    return true;
}

/* A path or a pattern would never match, so it is refused. */
static bool is_origin(const char *word, size_t len) {
    const char *host = memmem(word, len, "://", 3);
    if (!host)
        return len == 1 && *word == '*';
    len -= word[len - 1] == '/';
    for (const char *at = host + 3; at < word + len; at++)
        if (*at <= ' ' || *at > '~' || strchr("\"'/*", *at))
            return false;
    return host + 3 < word + len && is_token(word, (size_t)(host - word));
}

static bool add_words(struct buf *list, const char *text, word_check *check) {
    for (size_t len; text += strspn(text, SEPARATORS), (len = strcspn(text, SEPARATORS));
         text += len) {
        if (!check(text, len))
            return false;
        buf_printf(list, "%s%.*s", list->len ? SEPARATORS : "", (int)len, text);
    }
    return true;
}

static bool read_list(const char *text, word_check *check, char **out) {
    struct buf list = {0};
    json_t *array = json_loads(text, 0, NULL);
    bool good = json_is_array(array) || add_words(&list, text, check);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *word = json_string_value(json_array_get(array, i));
        good = good && word && add_words(&list, word, check);
    }
    json_decref(array);
    *out = buf_take(&list);
    return good;
}

/* As a browser sends it: with no default port or slash, and with numbers in their usual form. */
static void add_usual_spelling(struct buf *list, const char *origin) {
    CURLU *url = curl_url();
    char *usual = NULL;
    if (url && curl_url_set(url, CURLUPART_URL, origin, CURLU_NON_SUPPORT_SCHEME) == CURLUE_OK &&
        curl_url_get(url, CURLUPART_URL, &usual, CURLU_NO_DEFAULT_PORT) == CURLUE_OK &&
        !strpbrk(usual, SEPARATORS)) /* an escape may have hidden one */
        buf_printf(list, SEPARATORS "%.*s", (int)strlen(usual) - (strrchr(usual, '/')[1] == '\0'),
                   usual);
    curl_free(usual);
    curl_url_cleanup(url);
}

/* Each is also kept as it was written, since a client that is no browser may send just that. */
static void add_usual_spellings(char **origins) {
    struct buf list = {0};
    buf_printf(&list, "%s", *origins);
    for (char *rest = *origins, *origin; (origin = strtok_r(rest, SEPARATORS, &rest));)
        if (strcmp(origin, "*") != 0)
            add_usual_spelling(&list, origin);
    free(*origins);
    *origins = buf_take(&list);
}

static bool holds(const char *list, const char *word) {
    for (size_t len; list += strspn(list, SEPARATORS), (len = strcspn(list, SEPARATORS));
         list += len)
        if (len == strlen(word) && strncasecmp(list, word, len) == 0)
            return true;
    return false;
}

enum status cors_open(struct cors *cors, const struct cors_config *config, struct error *err) {
    *cors = (struct cors){.credentials = config->credentials};
    if (!read_list(config->origins ? config->origins : "", is_origin, &cors->origins))
        return error_set(err, ST_INVALID,
                         "--allowed-origins must be like [\"https://example.com\"], with no path, "
                         "or [\"*\"], not %s",
                         config->origins);
    add_usual_spellings(&cors->origins);
    if (!read_list(config->methods, is_token, &cors->methods))
        return error_set(err, ST_INVALID, "--allowed-methods must be like [\"POST\"], not %s",
                         config->methods);
    if (!read_list(config->headers, is_token, &cors->headers))
        return error_set(err, ST_INVALID,
                         "--allowed-headers must be like [\"Authorization\"], not %s",
                         config->headers);
    if (cors->credentials && holds(cors->origins, "*"))
        return error_set(err, ST_INVALID,
                         "--allow-credentials would let every site act as its visitors: name the "
                         "--allowed-origins in place of *");
    return ST_OK;
}

void cors_close(struct cors *cors) {
    free(cors->origins);
    free(cors->methods);
    free(cors->headers);
    *cors = (struct cors){0};
}

bool cors_allows(const struct cors *cors, const char *origin) {
    return *origin && (holds(cors->origins, "*") || holds(cors->origins, origin));
}

void cors_mark_reply(const struct cors *cors, const char *origin, cors_header_sink *add,
                     void *context) {
    if (*cors->origins)
        add(context, "vary", "Origin");
    if (!cors_allows(cors, origin))
        return;
    add(context, "access-control-allow-origin", holds(cors->origins, "*") ? "*" : origin);
    add(context, "access-control-expose-headers", EXPOSED);
    if (cors->credentials)
        add(context, "access-control-allow-credentials", "true");
}

/* To a browser, "*" covers neither Authorization nor any request with credentials. */
void cors_mark_preflight(const struct cors *cors, const char *method, const char *headers,
                         cors_header_sink *add, void *context) {
    add(context, "access-control-allow-methods",
        holds(cors->methods, "*") ? method : cors->methods);
    if (holds(cors->headers, "*")) {
        add(context, "access-control-allow-headers", headers);
    } else {
        add(context, "access-control-allow-headers", cors->headers);
        add(context, "access-control-allow-headers", "Content-Type"); /* every call has one */
    }
    add(context, "access-control-max-age", PREFLIGHT_SECONDS);
}
