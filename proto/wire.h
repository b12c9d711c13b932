/* wire.h: connections that carry one message after another: its length in four bytes, lowest
 * first, and then its bytes. For the rest of proto/.
 *
 * These are nng's streams and not its pair and request sockets. In nng 1.5 those can hang the
 * whole process when a peer dies in the middle of a large message, and stop accepting for good
 * when one dies during their handshake. */
#pragma once

#include <nng/nng.h>
#include <stdatomic.h>

#include "proto/address.h"
#include "proto/tessera.pb-c.h"
#include "proto/tls.h"

enum { WIRE_LENGTH_BYTES = 4 };
#define WIRE_NO_DEADLINE UINT64_MAX

/* Fills in the port that was taken for a 0. A local socket admits only this user, and takes the
 * place of a socket file that nobody listens on; nng_stream_listener_free removes the file. NULL
 * on failure. */
nng_stream_listener *wire_listen(struct address *address, struct error *err);

/* A message with its length before it. Released with free. */
struct frame {
    struct frame *next; /* for whoever queues it */
    size_t size;
    bool begun;
    uint8_t bytes[];
};

/* NULL without memory. */
struct frame *wire_pack(const ProtobufCMessage *message);

/* One connection. Every call waits for its outcome, and one thread may read while another writes.
 */
struct wire {
    nng_stream *stream;        /* NULL until connected */
    nng_stream_dialer *dialer; /* NULL at the router */
    nng_aio *in, *out;
    struct tls *tls;
    uint8_t binding[TLS_BINDING_BYTES]; /* zeros without TLS */
    uint64_t deadline_ns;               /* after which every call fails */
    atomic_bool heard;                  /* set whenever bytes arrive */
};

struct wire *wire_new(uint64_t deadline_ns);
/* From any thread: fails the calls that wait, and all later ones. */
void wire_interrupt(struct wire *w);
/* Accepts NULL. The peer may lose what it has not read yet. */
void wire_free(struct wire *w);

/* A missing, lost or silent peer is ST_UNAVAILABLE, and a failure of TLS is ST_IO. */
enum status wire_accept(struct wire *w, nng_stream_listener *listener, struct error *err);
enum status wire_dial(struct wire *w, const struct address *address, struct error *err);
/* See tls_start. */
enum status wire_start_tls(struct wire *w, SSL_CTX *settings, const char *host, struct error *err);
/* The one call that does not wait: while nothing else is being written, it may put the frame on its
 * way. If the frame is then `begun`, wire_write must follow before it is freed. */
void wire_begin(struct wire *w, struct frame *frame);
enum status wire_write(struct wire *w, const struct frame *frame, struct error *err);
enum status wire_send(struct wire *w, const ProtobufCMessage *message, struct error *err);
/* NULL on failure. Only after ST_INVALID, a malformed message, can the next one be read. */
void *wire_receive(struct wire *w, const ProtobufCMessageDescriptor *type, size_t max_bytes,
                   struct error *err);
/* Drops a few KiB at most while it waits for the peer to hang up, so that the peer gets to read
 * what was sent. */
void wire_linger(struct wire *w);
/* The peer's IP address, or "this machine". The caller frees it. */
char *wire_peer(const struct wire *w);
