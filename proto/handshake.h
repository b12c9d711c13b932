/* handshake.h: how every connection begins: TLS if its address asks for it, then a Challenge, a
 * Hello and a Welcome, with which each end proves that it has the secret. One thread. */
#pragma once

#include "proto/credentials.h"
#include "proto/wire.h"

enum {
    PROTOCOL_NEWEST = 1,
    PROTOCOL_OLDEST = 1,
    HANDSHAKE_MAX_BYTES = 16 << 10, /* each message */
    HANDSHAKE_TIMEOUT_MS = 5000,    /* for both lanes of a link */
    NONCE_BYTES = 32,
};

/* The caller fills in the first three. */
struct handshake {
    struct wire *wire;
    const struct credentials *credentials;
    const struct address *address; /* as --router has it */
    uint8_t router_nonce[NONCE_BYTES], member_nonce[NONCE_BYTES];
};

/* The router's half. The caller frees the Hello. Returns NULL on failure, which is ST_INVALID if
 * the caller is a member with another secret, and has been told. */
Pb__Hello *handshake_challenge(struct handshake *h, uint64_t incarnation, struct error *err);
enum status handshake_answer(struct handshake *h, const Pb__Welcome *welcome, struct error *err);

/* The member's half. ST_INVALID means that this router will not have it, for a reason that lasts.
 * The incarnation is only a claim until the Welcome repeats it. */
enum status handshake_await(struct handshake *h, uint64_t *incarnation, struct error *err);
/* NULL on failure or refusal. The caller frees the Welcome. */
Pb__Welcome *handshake_ask(struct handshake *h, const Pb__Hello *hello, struct error *err);

/* Fills `out` with bytes that nobody can predict. */
void handshake_random(void *out, size_t size);
