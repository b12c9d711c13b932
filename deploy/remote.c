#include "deploy/remote.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

enum { MAX_ATTEMPTS = 5, MAX_PAGES = 100 };

/* NULL if there is none. */
static char *read_token(void) {
    const char *given = getenv("HF_TOKEN");
    struct buf token = {0};
    if (given && *given) {
        buf_puts(&token, given);
    } else {
        char *home = hub_home(), *path = xasprintf("%s/token", home);
        file_read(path, &token, &(struct error){0});
        free(path);
        free(home);
    }
    char *text = buf_take(&token);
    text[strcspn(text, " \r\n")] = '\0';
    if (*text)
        return text;
    free(text);
    return NULL;
}

static char *read_endpoint(void) {
    const char *given = getenv("HF_ENDPOINT");
    char *endpoint = xstrdup(given && *given ? given : "https://huggingface.co");
    for (size_t len = strlen(endpoint); len > 0 && endpoint[len - 1] == '/'; len--)
        endpoint[len - 1] = '\0';
    return endpoint;
}

static enum status explain_gate(const struct remote *r, struct error *err) {
    return error_set(err, ST_NOT_FOUND, "the model is gated: ask for access at %s/%s%s",
                     r->endpoint, r->name,
                     r->has_token ? " with the account that your token belongs to"
                                  : ", then set HF_TOKEN to a token of that account");
}

/* Rewrites the error of a failed request in the hub's terms. */
static enum status explain(const struct remote *r, struct error *err) {
    const char *reason = http_header(r->http, "X-Error-Code");
    long status = http_status(r->http);
    if (err->code == ST_UNAVAILABLE)
        return error_prefix(err, "cannot reach %s", r->endpoint);
    if (err->code != ST_NOT_FOUND)
        return err->code;
    if (strcmp(reason, "GatedRepo") == 0)
        return explain_gate(r, err);
    if (strcmp(reason, "RevisionNotFound") == 0)
        return error_set(err, ST_NOT_FOUND, "it has no branch, tag or commit '%s'", r->revision);
    /* Without a token the hub answers 401, so as not to reveal which private models exist. */
    if (!r->commit[0] && (status == 401 || status == 403 || status == 404))
        return error_set(err, ST_NOT_FOUND, "%s has no such model (HTTP status %ld); %s",
                         r->endpoint, status,
                         r->has_token ? "check the name, and that your token may read it"
                                      : "check the name, or set HF_TOKEN if it is private");
    return err->code;
}

bool remote_pause(int failures, const struct error *err) {
    if (failures >= MAX_ATTEMPTS)
        return false;
    log_warning("%s; trying again", err->text);
    struct timespec pause = clock_timespec(125 * NS_PER_MS << failures);
    nanosleep(&pause, NULL);
    return true;
}

static enum status ask(struct remote *r, const char *url, json_t **out, struct error *err) {
    for (int failures = 1; http_get_json(r->http, url, out, err) != ST_OK; failures++)
        if (err->code != ST_BUSY || !remote_pause(failures, err))
            return explain(r, err);
    return ST_OK;
}

static enum status resolve(struct remote *r, struct error *err) {
    char *revision = curl_easy_escape(NULL, r->revision, 0);
    char *url = xasprintf("%s/api/models/%s/revision/%s", r->endpoint, r->name, revision);
    json_t *info;
    enum status status = ask(r, url, &info, err);
    const char *commit = json_string_value(json_object_get(info, "sha"));
    if (commit && hub_is_hash(commit, HUB_COMMIT_LEN))
        memcpy(r->commit, commit, sizeof r->commit);
    else if (status == ST_OK)
        status = error_set(err, ST_INVALID, "%s gave no commit for '%s'", r->endpoint, r->revision);
    json_decref(info);
    free(url);
    curl_free(revision);
    return status;
}

/* The URL in a header of the form `<URL>; rel="next"`, or NULL. */
static char *next_page(const char *link) {
    const char *end = strstr(link, ">; rel=\"next\"");
    const char *start = end ? memrchr(link, '<', (size_t)(end - link)) : NULL;
    return start ? xmemdup(start + 1, (size_t)(end - start - 1)) : NULL;
}

static enum status list_files(struct remote *r, struct error *err) {
    char *url = xasprintf("%s/api/models/%s/tree/%s", r->endpoint, r->name, r->commit);
    for (int pages = 0; url && pages < MAX_PAGES; pages++) {
        json_t *page, *entry;
        size_t i;
        enum status status = ask(r, url, &page, err);
        free(url);
        TRY(status);
        json_array_foreach(page, i, entry) {
            const char *path = json_string_value(json_object_get(entry, "path"));
            if (path)
                json_object_set(r->files, path, entry);
        }
        json_decref(page);
        url = next_page(http_header(r->http, "Link"));
    }
    if (!url)
        return ST_OK;
    free(url);
    return error_set(err, ST_TOO_LARGE, "its list of files is over %d pages long", MAX_PAGES);
}

enum status remote_open(struct remote *remote, const char *name, const char *revision,
                        struct error *err) {
    char *endpoint = read_endpoint(), *token = read_token();
    *remote = (struct remote){.name = name,
                              .revision = revision,
                              .endpoint = endpoint,
                              .http = http_new(endpoint, token, 0),
                              .has_token = token != NULL,
                              .files = json_object()};
    free(token);
    TRY(resolve(remote, err));
    return list_files(remote, err);
}

void remote_close(struct remote *remote) {
    json_decref(remote->files);
    http_free(remote->http);
    free(remote->endpoint);
}

bool remote_has(const struct remote *remote, const char *name) {
    return json_object_get(remote->files, name) != NULL;
}

enum status remote_find(const struct remote *remote, const char *name, struct remote_file *out,
                        struct error *err) {
    const json_t *entry = json_object_get(remote->files, name);
    const json_t *lfs = json_object_get(entry, "lfs");
    const json_t *content = json_is_object(lfs) ? lfs : entry;
    *out = (struct remote_file){
        .name = name,
        .checksum = json_string_value(json_object_get(content, "oid")),
        .size = (uint64_t)json_integer_value(json_object_get(content, "size")),
        .lfs = content == lfs,
    };
    if (!entry)
        return error_set(err, ST_NOT_FOUND, "it has no %s", name);
    if (out->checksum && out->checksum[0] == '*') /* masked for those without access */
        return explain_gate(remote, err);
    if (!out->checksum || !hub_is_hash(out->checksum, out->lfs ? 64 : 40))
        return error_set(err, ST_INVALID, "%s: the hub lists no checksum for it", name);
    return ST_OK;
}

enum status remote_read(struct remote *remote, const struct remote_file *file, uint64_t from,
                        http_sink sink, void *context, struct error *err) {
    char *name = curl_easy_escape(NULL, file->name, 0);
    char *url =
        xasprintf("%s/%s/resolve/%s/%s", remote->endpoint, remote->name, remote->commit, name);
    enum status status = http_get(remote->http, url, from, sink, context, err);
    free(url);
    curl_free(name);
    return status == ST_OK ? ST_OK : explain(remote, err);
}
