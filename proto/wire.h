/* wire.h: addresses, sockets and packed messages, for the rest of proto/. Any thread. */
#pragma once

#include <nng/nng.h>

#include "lib/base/error.h"
#include "proto/tessera.pb-c.h"

enum {
    PROTOCOL_NEWEST = 1,
    PROTOCOL_OLDEST = 1,
    WIRE_MAX_JOIN_BYTES = 16 << 10, /* a Hello or a Welcome */
    WIRE_LANE_SUFFIX_LEN = 10,      /* a lane's address is the router's and this many bytes */
};

/* Checks a router's address, or makes this user's default for NULL. The caller frees it. */
char *wire_router_url(const char *given, struct error *err);
/* The file of an address that has been checked. */
const char *wire_path(const char *url);

/* `open` is one of nng's protocols. A longer message than max_bytes drops the connection. */
enum status wire_open(int (*open)(nng_socket *), size_t max_bytes, nng_socket *out,
                      struct error *err);
/* Only this user can connect. Takes the place of a socket file that nobody listens on. */
enum status wire_listen(nng_socket socket, const char *url, nng_listener *out, struct error *err);
/* Tries once and waits for the outcome. ST_UNAVAILABLE if nobody is there. */
enum status wire_dial(nng_socket socket, const char *url, struct error *err);

/* NULL without memory. */
nng_msg *wire_pack(const ProtobufCMessage *message);
/* Frees `packed`. NULL if it is malformed. */
void *wire_unpack(const ProtobufCMessageDescriptor *type, nng_msg *packed);
/* For the join sockets: waits until the message is taken. Returns nng's code. */
int wire_send(nng_socket socket, const ProtobufCMessage *message);
