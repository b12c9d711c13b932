#include "proto/address.h"

#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { SCHEME_LEN = 6 };
static const char *const schemes[] = {"ipc://", "tcp://", "tls://"};

static enum status parse_path(const char *path, struct address *out, struct error *err) {
    size_t longest = sizeof((struct sockaddr_un){0}).sun_path - 1;
    if (*path != '/' || strlen(path) > longest)
        return error_set(err, ST_INVALID,
                         "a socket's path starts with / and has at most %zu bytes, unlike '%s'",
                         longest, path);
    *out = (struct address){.transport = TRANSPORT_IPC};
    snprintf(out->host, sizeof out->host, "%s", path);
    return ST_OK;
}

/* Anyone could have made the folder first in /tmp, so it has to prove to be ours. */
static enum status make_private(const char *dir, struct error *err) {
    struct stat st;
    if ((mkdir(dir, S_IRWXU) != 0 && errno != EEXIST) || lstat(dir, &st) != 0)
        return error_set(err, ST_IO, "cannot make %s: %s", dir, strerror(errno));
    if (!S_ISDIR(st.st_mode) || st.st_uid != geteuid() || (st.st_mode & (S_IRWXG | S_IRWXO)))
        return error_set(err, ST_INVALID, "%s is not a folder that only you can use", dir);
    return ST_OK;
}

static enum status make_local(struct address *out, struct error *err) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    char *dir = runtime && *runtime ? xasprintf("%s/tessera", runtime)
                                    : xasprintf("/tmp/tessera-%u", (unsigned)geteuid());
    char *path = xasprintf("%s/router", dir);
    enum status status = make_private(dir, err) == ST_OK ? parse_path(path, out, err) : err->code;
    free(path);
    free(dir);
    return status;
}

static bool parse_host_and_port(const char *text, struct address *out) {
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    size_t len = strcspn(host, bracketed ? "]" : ":/ ");
    const char *colon = host + len + (bracketed && host[len]);
    if (len == 0 || len >= sizeof out->host || *colon != ':' || !isdigit((unsigned char)colon[1]))
        return false;
    char *end;
    unsigned long port = strtoul(colon + 1, &end, 10);
    snprintf(out->host, sizeof out->host, "%.*s", (int)len, host);
    out->port = (uint16_t)port;
    return !*end && port <= UINT16_MAX;
}

static enum status parse(const char *url, bool is_router, struct address *out, struct error *err) {
    if (strcmp(url, "local") == 0)
        return make_local(out, err);
    size_t scheme = 0;
    while (scheme < COUNT_OF(schemes) && strncmp(url, schemes[scheme], SCHEME_LEN) != 0)
        scheme++;
    if (scheme == TRANSPORT_IPC)
        return parse_path(url + SCHEME_LEN, out, err);
    *out = (struct address){.transport = (enum transport)scheme};
    if (scheme == COUNT_OF(schemes) || !parse_host_and_port(url + SCHEME_LEN, out))
        return error_set(err, ST_INVALID,
                         "'%s' is not tcp://HOST:PORT, tls://HOST:PORT, ipc:///PATH or local", url);
    if (out->port == 0 && !is_router)
        return error_set(err, ST_INVALID, "a member cannot dial port 0 in '%s'", url);
    return ST_OK;
}

enum status addresses_parse(const char *list, bool is_router, struct addresses *out,
                            struct error *err) {
    char *copy = xstrdup(list ? list : "local"), *rest = copy;
    enum status status = ST_OK;
    for (out->count = 0; rest && status == ST_OK;) {
        const char *url = strsep(&rest, ",");
        status = out->count == MAX_ADDRESSES
                     ? error_set(err, ST_INVALID, "there are over %d addresses", MAX_ADDRESSES)
                     : parse(url + strspn(url, " "), is_router, &out->items[out->count++], err);
    }
    free(copy);
    return status == ST_OK ? ST_OK : error_prefix(err, "--router");
}

bool addresses_use(const struct addresses *list, enum transport transport) {
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].transport == transport)
            return true;
    return false;
}

char *address_url(const struct address *address) {
    const char *scheme = schemes[address->transport];
    if (address->transport == TRANSPORT_IPC)
        return xasprintf("%s%s", scheme, address->host);
    return xasprintf(strchr(address->host, ':') ? "%s[%s]:%u" : "%s%s:%u", scheme, address->host,
                     address->port);
}

enum status address_resolve(const struct address *name, struct addresses *out, struct error *err) {
    out->count = 0;
    if (name->transport == TRANSPORT_IPC) {
        out->items[out->count++] = *name;
        return ST_OK;
    }
    struct addrinfo *found;
    int code =
        getaddrinfo(name->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE, "cannot resolve %s: %s", name->host,
                         gai_strerror(code));
    for (const struct addrinfo *a = found; a && out->count < MAX_ADDRESSES; a = a->ai_next) {
        struct address *next = &out->items[out->count];
        *next = *name;
        out->count += getnameinfo(a->ai_addr, a->ai_addrlen, next->host, sizeof next->host, NULL, 0,
                                  NI_NUMERICHOST) == 0;
    }
    freeaddrinfo(found);
    return ST_OK;
}
