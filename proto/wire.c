#include "proto/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/base/mem.h"

static const char scheme[] = "ipc://";

/* nng counts its own few bytes of header against the receive limit. */
enum { HEADER_ALLOWANCE = 64 };

const char *wire_path(const char *url) {
    return url + strlen(scheme);
}

static enum status check_url(const char *url, size_t spare, struct error *err) {
    size_t longest = sizeof((struct sockaddr_un){0}).sun_path - 1 - spare;
    if (strncmp(url, scheme, strlen(scheme)) != 0 || *wire_path(url) != '/')
        return error_set(err, ST_INVALID,
                         "'%s' is not ipc:///path; this release has no TCP or other transport",
                         url);
    if (strlen(wire_path(url)) > longest)
        return error_set(err, ST_INVALID, "a socket's path has at most %zu bytes, unlike '%s'",
                         longest, url);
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

static char *default_url(struct error *err) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    char *dir = runtime && *runtime ? xasprintf("%s/tessera", runtime)
                                    : xasprintf("/tmp/tessera-%u", (unsigned)geteuid());
    char *url = make_private(dir, err) == ST_OK ? xasprintf("%s%s/router", scheme, dir) : NULL;
    free(dir);
    return url;
}

char *wire_router_url(const char *given, struct error *err) {
    char *url = given ? xstrdup(given) : default_url(err);
    if (url && check_url(url, WIRE_LANE_SUFFIX_LEN, err) == ST_OK)
        return url;
    free(url);
    error_prefix(err, "--router");
    return NULL;
}

enum status wire_open(int (*open)(nng_socket *), size_t max_bytes, nng_socket *out,
                      struct error *err) {
    int code = open(out);
    if (code != 0)
        return error_set(err, ST_IO, "cannot open a socket: %s", nng_strerror(code));
    nng_socket_set_size(*out, NNG_OPT_RECVMAXSZ, max_bytes + HEADER_ALLOWANCE);
    return ST_OK;
}

enum status wire_listen(nng_socket socket, const char *url, nng_listener *out, struct error *err) {
    /* nng would take any file for a stale socket, and delete it. */
    struct stat st;
    if (lstat(wire_path(url), &st) == 0 && !S_ISSOCK(st.st_mode))
        return error_set(err, ST_INVALID, "cannot listen on %s: another kind of file is there",
                         url);
    int code = nng_listener_create(out, socket, url);
    if (code == 0)
        code = nng_listener_set_int(*out, NNG_OPT_IPC_PERMISSIONS, S_IRUSR | S_IWUSR);
    if (code == 0)
        code = nng_listener_start(*out, 0);
    if (code != 0)
        return error_set(err, ST_IO, "cannot listen on %s: %s", url, nng_strerror(code));
    return ST_OK;
}

enum status wire_dial(nng_socket socket, const char *url, struct error *err) {
    TRY(check_url(url, 0, err));
    int code = nng_dial(socket, url, NULL, 0);
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE, "cannot reach %s: %s", url, nng_strerror(code));
    return ST_OK;
}

nng_msg *wire_pack(const ProtobufCMessage *message) {
    nng_msg *packed;
    if (nng_msg_alloc(&packed, protobuf_c_message_get_packed_size(message)) != 0)
        return NULL;
    protobuf_c_message_pack(message, nng_msg_body(packed));
    return packed;
}

void *wire_unpack(const ProtobufCMessageDescriptor *type, nng_msg *packed) {
    void *message =
        protobuf_c_message_unpack(type, NULL, nng_msg_len(packed), nng_msg_body(packed));
    nng_msg_free(packed);
    return message;
}

int wire_send(nng_socket socket, const ProtobufCMessage *message) {
    nng_msg *packed = wire_pack(message);
    int code = packed ? nng_sendmsg(socket, packed, 0) : NNG_ENOMEM;
    if (packed && code != 0)
        nng_msg_free(packed);
    return code;
}
