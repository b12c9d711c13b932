#include "proto/wire.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { LINGER_BYTES = 16 << 10, LOCAL_BUFFER_BYTES = 4 << 20 };

/* To nng, a connection with our TLS on it is plain TCP. */
static char *nng_url_of(struct address address) {
    if (address.transport == TRANSPORT_TLS)
        address.transport = TRANSPORT_TCP;
    return address_url(&address);
}

static int start_listening(nng_stream_listener *listener, struct address *address) {
    if (address->transport == TRANSPORT_IPC) {
        int code =
            nng_stream_listener_set_int(listener, NNG_OPT_IPC_PERMISSIONS, S_IRUSR | S_IWUSR);
        return code ? code : nng_stream_listener_listen(listener);
    }
    int port = address->port, code = nng_stream_listener_listen(listener);
    if (code == 0)
        code = nng_stream_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port);
    address->port = (uint16_t)port;
    return code;
}

nng_stream_listener *wire_listen(struct address *address, struct error *err) {
    /* nng would take any file for a stale socket, and delete it. */
    struct stat st;
    if (address->transport == TRANSPORT_IPC && lstat(address->host, &st) == 0 &&
        !S_ISSOCK(st.st_mode)) {
        error_set(err, ST_INVALID, "cannot listen on %s: another kind of file is there",
                  address->host);
        return NULL;
    }
    char *url = nng_url_of(*address);
    nng_stream_listener *listener = NULL;
    int code = nng_stream_listener_alloc(&listener, url);
    if (code == 0)
        code = start_listening(listener, address);
    if (code != 0) {
        nng_stream_listener_free(listener);
        listener = NULL;
        error_set(err, ST_IO, "cannot listen on %s: %s", url, nng_strerror(code));
    }
    free(url);
    return listener;
}

struct frame *wire_pack(const ProtobufCMessage *message) {
    size_t size = protobuf_c_message_get_packed_size(message);
    uint32_t length = htole32((uint32_t)size);
    struct frame *frame = malloc(sizeof *frame + WIRE_LENGTH_BYTES + size);
    if (!frame)
        return NULL;
    frame->next = NULL;
    frame->begun = false;
    frame->size = WIRE_LENGTH_BYTES + size;
    memcpy(frame->bytes, &length, WIRE_LENGTH_BYTES);
    protobuf_c_message_pack(message, frame->bytes + WIRE_LENGTH_BYTES);
    return frame;
}

struct wire *wire_new(uint64_t deadline_ns) {
    struct wire *w = xcalloc(1, sizeof *w);
    w->deadline_ns = deadline_ns;
    if (nng_aio_alloc(&w->in, NULL, NULL) != 0 || nng_aio_alloc(&w->out, NULL, NULL) != 0) {
        log_error("out of memory");
        abort();
    }
    return w;
}

void wire_interrupt(struct wire *w) {
    nng_aio_stop(w->in);
    nng_aio_stop(w->out);
}

void wire_free(struct wire *w) {
    if (!w)
        return;
    /* These go first, and the dialer no sooner than this: nng can still be cancelling an operation
     * that has finished, and then uses its stream or dialer. */
    nng_aio_free(w->in);
    nng_aio_free(w->out);
    if (w->stream) {
        nng_stream_close(w->stream);
        nng_stream_free(w->stream);
    }
    nng_stream_dialer_free(w->dialer);
    tls_free(w->tls);
    free(w);
}

/* False once the deadline has passed. */
static bool set_timeout(const struct wire *w, nng_aio *aio) {
    if (w->deadline_ns == WIRE_NO_DEADLINE) {
        nng_aio_set_timeout(aio, NNG_DURATION_INFINITE);
        return true;
    }
    uint64_t now = clock_ns(), left = w->deadline_ns - MIN(now, w->deadline_ns);
    nng_aio_set_timeout(aio, (nng_duration)(left / NS_PER_MS + 1));
    return left > 0;
}

/* Whether the descriptor is either end of a connection to this path. */
static bool is_local_socket(int fd, const char *path) {
    struct sockaddr_un ends[2] = {0};
    (void)getsockname(fd, (struct sockaddr *)&ends[0], &(socklen_t){sizeof *ends});
    (void)getpeername(fd, (struct sockaddr *)&ends[1], &(socklen_t){sizeof *ends});
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        found |= ends[i].sun_family == AF_UNIX &&
                 strncmp(ends[i].sun_path, path, sizeof ends[i].sun_path) == 0;
    return found;
}

/* A local socket's buffer does not grow as TCP's does, and each 200 KiB of a picture would cost
 * four threads a sleep. nng neither sets it nor gives out the descriptor. The kernel grants what
 * net.core.wmem_max allows, and without /proc it is only slower. */
static void widen_local_sockets(const char *path) {
    DIR *dir = opendir("/proc/self/fd");
    if (!dir)
        return;
    for (const struct dirent *entry; (entry = readdir(dir));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (is_local_socket(fd, path))
            setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){LOCAL_BUFFER_BYTES}, sizeof(int));
    }
    closedir(dir);
}

static int await_stream(struct wire *w) {
    nng_aio_wait(w->in);
    int code = nng_aio_result(w->in);
    if (code != 0)
        return code;
    w->stream = nng_aio_get_output(w->in, 0);
    nng_sockaddr peer = {0};
    nng_stream_get_addr(w->stream, NNG_OPT_REMADDR, &peer);
    if (peer.s_family == NNG_AF_IPC)
        widen_local_sockets(peer.s_ipc.sa_path);
    else
        nng_stream_set_bool(w->stream, NNG_OPT_TCP_NODELAY, true);
    return 0;
}

enum status wire_accept(struct wire *w, nng_stream_listener *listener, struct error *err) {
    set_timeout(w, w->in);
    nng_stream_listener_accept(listener, w->in);
    int code = await_stream(w);
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE, "cannot accept a member: %s", nng_strerror(code));
    return ST_OK;
}

enum status wire_dial(struct wire *w, const struct address *address, struct error *err) {
    char *url = nng_url_of(*address);
    int code = nng_stream_dialer_alloc(&w->dialer, url);
    free(url);
    if (code == 0) {
        set_timeout(w, w->in);
        nng_stream_dialer_dial(w->dialer, w->in);
        code = await_stream(w);
    }
    return code == 0 ? ST_OK : error_set(err, ST_UNAVAILABLE, "%s", nng_strerror(code));
}

/* Starts to read or write some of the bytes, by which of its two operations it is given. */
static bool start_transfer(struct wire *w, nng_aio *aio, void *data, size_t size) {
    if (!set_timeout(w, aio))
        return false;
    nng_aio_set_iov(aio, 1, &(nng_iov){data, size});
    (aio == w->in ? nng_stream_recv : nng_stream_send)(w->stream, aio);
    return true;
}

static enum status end_transfer(nng_aio *aio, bool started, size_t *size, struct error *err) {
    nng_aio_wait(aio);
    int code = started ? nng_aio_result(aio) : NNG_ETIMEDOUT;
    *size = nng_aio_count(aio);
    if (code != 0)
        return error_set(err, ST_UNAVAILABLE,
                         code == NNG_ETIMEDOUT ? "the peer is silent" : "the connection was lost");
    return ST_OK;
}

static enum status read_some(void *context, void *data, size_t *size, struct error *err) {
    struct wire *w = context;
    TRY(end_transfer(w->in, start_transfer(w, w->in, data, *size), size, err));
    w->heard = true;
    return ST_OK;
}

static enum status write_all(void *context, const void *data, size_t size, struct error *err) {
    struct wire *w = context;
    for (size_t done = 0, n; done < size; done += n) {
        bool started = start_transfer(w, w->out, (char *)data + done, size - done);
        TRY(end_transfer(w->out, started, &n, err));
    }
    return ST_OK;
}

enum status wire_start_tls(struct wire *w, SSL_CTX *settings, const char *host, struct error *err) {
    struct tls_stream stream = {read_some, write_all, w};
    w->tls = tls_start(settings, host, stream, w->binding, err);
    return w->tls ? ST_OK : err->code;
}

void wire_begin(struct wire *w, struct frame *frame) {
    frame->begun = !w->tls && start_transfer(w, w->out, frame->bytes, frame->size);
}

enum status wire_write(struct wire *w, const struct frame *frame, struct error *err) {
    size_t done = 0;
    if (frame->begun)
        TRY(end_transfer(w->out, true, &done, err));
    return w->tls ? tls_write_all(w->tls, frame->bytes, frame->size, err)
                  : write_all(w, frame->bytes + done, frame->size - done, err);
}

enum status wire_send(struct wire *w, const ProtobufCMessage *message, struct error *err) {
    struct frame *frame = wire_pack(message);
    enum status status =
        frame ? wire_write(w, frame, err) : error_set(err, ST_NO_MEMORY, "no memory for a message");
    free(frame);
    return status;
}

static enum status read_all(struct wire *w, void *data, size_t size, struct error *err) {
    for (size_t done = 0, n; done < size; done += n) {
        n = size - done;
        TRY(w->tls ? tls_read_some(w->tls, (char *)data + done, &n, err)
                   : read_some(w, (char *)data + done, &n, err));
    }
    return ST_OK;
}

void *wire_receive(struct wire *w, const ProtobufCMessageDescriptor *type, size_t max_bytes,
                   struct error *err) {
    uint32_t length = 0;
    if (read_all(w, &length, WIRE_LENGTH_BYTES, err) != ST_OK)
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
    else if (read_all(w, bytes, size, err) == ST_OK &&
             !(message = protobuf_c_message_unpack(type, NULL, size, bytes)))
        error_set(err, ST_INVALID, "a message could not be unpacked");
    free(bytes);
    return message;
}

void wire_linger(struct wire *w) {
    char dropped[LINGER_BYTES];
    struct error err;
    for (size_t left = sizeof dropped, n = left; left && read_some(w, dropped, &n, &err) == ST_OK;)
        n = left -= n;
}

char *wire_peer(const struct wire *w) {
    nng_sockaddr peer = {0};
    char text[INET6_ADDRSTRLEN] = "this machine";
    nng_stream_get_addr(w->stream, NNG_OPT_REMADDR, &peer);
    if (peer.s_family == NNG_AF_INET)
        inet_ntop(AF_INET, &peer.s_in.sa_addr, text, sizeof text);
    else if (peer.s_family == NNG_AF_INET6)
        inet_ntop(AF_INET6, peer.s_in6.sa_addr, text, sizeof text);
    return xstrdup(text);
}
