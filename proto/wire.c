#include "proto/wire.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/base/log.h"
#include "lib/base/mem.h"

static const char scheme[] = "ipc://";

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

nng_stream_listener *wire_listen(const char *url, struct error *err) {
    /* nng would take any file for a stale socket, and delete it. */
    struct stat st;
    if (lstat(wire_path(url), &st) == 0 && !S_ISSOCK(st.st_mode)) {
        error_set(err, ST_INVALID, "cannot listen on %s: another kind of file is there", url);
        return NULL;
    }
    nng_stream_listener *listener = NULL;
    int code = nng_stream_listener_alloc(&listener, url);
    if (code == 0)
        code = nng_stream_listener_set_int(listener, NNG_OPT_IPC_PERMISSIONS, S_IRUSR | S_IWUSR);
    if (code == 0)
        code = nng_stream_listener_listen(listener);
    if (code == 0)
        return listener;
    nng_stream_listener_free(listener);
    error_set(err, ST_IO, "cannot listen on %s: %s", url, nng_strerror(code));
    return NULL;
}

struct frame *wire_pack(const ProtobufCMessage *message) {
    size_t size = protobuf_c_message_get_packed_size(message);
    uint32_t length = htole32((uint32_t)size);
    struct frame *frame = malloc(sizeof *frame + sizeof length + size);
    if (!frame)
        return NULL;
    frame->next = NULL;
    frame->size = sizeof length + size;
    memcpy(frame->bytes, &length, sizeof length);
    protobuf_c_message_pack(message, frame->bytes + sizeof length);
    return frame;
}

void wire_init(struct wire *w, nng_duration timeout) {
    *w = (struct wire){.timeout = timeout};
    if (nng_aio_alloc(&w->in, NULL, NULL) != 0 || nng_aio_alloc(&w->out, NULL, NULL) != 0) {
        log_error("out of memory");
        abort();
    }
}

void wire_interrupt(struct wire *w) {
    nng_aio_stop(w->in);
    nng_aio_stop(w->out);
}

void wire_hang_up(struct wire *w) {
    if (!w->stream)
        return;
    nng_stream_close(w->stream);
    nng_stream_free(w->stream);
    w->stream = NULL;
}

void wire_fini(struct wire *w) {
    wire_hang_up(w);
    nng_aio_free(w->in);
    nng_aio_free(w->out);
}

static int await_stream(struct wire *w) {
    nng_aio_wait(w->in);
    int code = nng_aio_result(w->in);
    if (code == 0)
        w->stream = nng_aio_get_output(w->in, 0);
    return code;
}

enum status wire_accept(struct wire *w, nng_stream_listener *listener, struct error *err) {
    nng_aio_set_timeout(w->in, NNG_DURATION_INFINITE);
    nng_stream_listener_accept(listener, w->in);
    int code = await_stream(w);
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE, "cannot accept a member: %s", nng_strerror(code));
    return ST_OK;
}

enum status wire_dial(struct wire *w, const char *url, struct error *err) {
    TRY(check_url(url, 0, err));
    nng_stream_dialer *dialer;
    int code = nng_stream_dialer_alloc(&dialer, url);
    if (code == 0) {
        nng_aio_set_timeout(w->in, WIRE_JOIN_TIMEOUT_MS);
        nng_stream_dialer_dial(dialer, w->in);
        code = await_stream(w);
        nng_stream_dialer_free(dialer);
    }
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE, "cannot reach %s: %s", url, nng_strerror(code));
    return ST_OK;
}

/* Reads or writes all the bytes, by which of its two operations it is given. */
static enum status transfer(struct wire *w, nng_aio *aio, void *data, size_t size,
                            struct error *err) {
    nng_aio_set_timeout(aio, w->timeout);
    for (size_t done = 0; done < size; done += nng_aio_count(aio)) {
        nng_aio_set_iov(aio, 1, &(nng_iov){(char *)data + done, size - done});
        (aio == w->in ? nng_stream_recv : nng_stream_send)(w->stream, aio);
        nng_aio_wait(aio);
        int code = nng_aio_result(aio);
        if (code != 0)
            return error_set(err, ST_UNAVAILABLE,
                             code == NNG_ETIMEDOUT ? "the peer is silent"
                                                   : "the connection was lost");
    }
    return ST_OK;
}

enum status wire_write(struct wire *w, const struct frame *frame, struct error *err) {
    return transfer(w, w->out, (void *)frame->bytes, frame->size, err);
}

enum status wire_send(struct wire *w, const ProtobufCMessage *message, struct error *err) {
    struct frame *frame = wire_pack(message);
    enum status status =
        frame ? wire_write(w, frame, err) : error_set(err, ST_NO_MEMORY, "no memory for a message");
    free(frame);
    return status;
}

void *wire_receive(struct wire *w, const ProtobufCMessageDescriptor *type, size_t max_bytes,
                   struct error *err) {
    uint32_t length = 0;
    if (transfer(w, w->in, &length, sizeof length, err) != ST_OK)
        return NULL;
    size_t size = le32toh(length);
    if (size > max_bytes) {
        error_set(err, ST_TOO_LARGE, "a message of %zu bytes is over the limit of %zu", size,
                  max_bytes);
        return NULL;
    }
    uint8_t *bytes = malloc(size + 1);
    void *message = NULL;
    if (!bytes)
        error_set(err, ST_NO_MEMORY, "no memory for a message");
    else if (transfer(w, w->in, bytes, size, err) == ST_OK &&
             !(message = protobuf_c_message_unpack(type, NULL, size, bytes)))
        error_set(err, ST_INVALID, "a message could not be unpacked");
    free(bytes);
    return message;
}
