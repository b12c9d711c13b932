/* wire.h: addresses, and connections that carry one message after another: its length in four
 * bytes, lowest first, and then its bytes. For the rest of proto/.
 *
 * These are nng's streams and not its pair and request sockets. In nng 1.5 those can hang the
 * whole process when a peer dies in the middle of a large message, and stop accepting for good
 * when one dies during their handshake. */
#pragma once

#include <nng/nng.h>

#include "lib/base/error.h"
#include "proto/tessera.pb-c.h"

enum {
    PROTOCOL_NEWEST = 1,
    PROTOCOL_OLDEST = 1,
    WIRE_MAX_JOIN_BYTES = 16 << 10, /* a Hello or a Welcome */
    WIRE_JOIN_TIMEOUT_MS = 2000,
    WIRE_LANE_SUFFIX_LEN = 10, /* a lane's address is the router's and this many bytes */
};

/* Checks a router's address, or makes this user's default for NULL. The caller frees it. */
char *wire_router_url(const char *given, struct error *err);
/* The file of an address that has been checked. */
const char *wire_path(const char *url);
/* Only this user can connect. Takes the place of a socket file that nobody listens on, and
 * nng_stream_listener_free removes the file. NULL on failure. */
nng_stream_listener *wire_listen(const char *url, struct error *err);

/* A message with its length before it. Released with free. */
struct frame {
    struct frame *next; /* for whoever queues it */
    size_t size;
    uint8_t bytes[];
};

/* NULL without memory. */
struct frame *wire_pack(const ProtobufCMessage *message);

/* Every call waits for its outcome. One thread may connect and read while another writes. */
struct wire {
    nng_stream *stream; /* NULL unless connected */
    nng_aio *in, *out;
    nng_duration timeout; /* of silence in a read or a write */
};

void wire_init(struct wire *w, nng_duration timeout);
/* From any thread: fails the calls that wait, and all later ones. */
void wire_interrupt(struct wire *w);
/* The peer may lose what it has not read yet. The wire can be connected again. */
void wire_hang_up(struct wire *w);
void wire_fini(struct wire *w);

/* A missing, lost or silent peer is ST_UNAVAILABLE. */
enum status wire_accept(struct wire *w, nng_stream_listener *listener, struct error *err);
enum status wire_dial(struct wire *w, const char *url, struct error *err);
enum status wire_write(struct wire *w, const struct frame *frame, struct error *err);
enum status wire_send(struct wire *w, const ProtobufCMessage *message, struct error *err);
/* NULL on failure. Only after ST_INVALID, a malformed message, can the next one be read. */
void *wire_receive(struct wire *w, const ProtobufCMessageDescriptor *type, size_t max_bytes,
                   struct error *err);
