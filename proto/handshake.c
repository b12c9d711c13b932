#include "proto/handshake.h"

#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/buf.h"
#include "lib/base/log.h"

/* Each end has its own, so that a proof cannot be sent back as the other's. */
static const char by_member[] = "tessera member", by_router[] = "tessera router";

static void need(bool done) {
    if (done)
        return;
    log_error("OpenSSL failed: %s", tls_last_error());
    abort();
}

void handshake_random(void *out, size_t size) {
    need(RAND_bytes(out, (int)size) == 1);
}

static void prove(const struct handshake *h, const char *sender, ProtobufCBinaryData body,
                  uint8_t proof[SHA256_DIGEST_LENGTH]) {
    struct buf text = {0};
    buf_puts(&text, sender);
    buf_append(&text, h->router_nonce, NONCE_BYTES);
    buf_append(&text, h->member_nonce, NONCE_BYTES);
    buf_append(&text, h->wire->binding, TLS_BINDING_BYTES);
    if (body.len)
        buf_append(&text, body.data, body.len);
    /* A local socket is guarded by its permissions, and its secret is empty. */
    size_t key_len = h->address->transport == TRANSPORT_IPC ? 0 : h->credentials->secret_len;
    need(HMAC(EVP_sha256(), h->credentials->secret, (int)key_len, (const uint8_t *)text.data,
              text.len, proof, NULL));
    buf_free(&text);
}

static enum status send_sealed(struct handshake *h, const char *sender,
                               const ProtobufCMessage *message, struct error *err) {
    struct frame *body = wire_pack(message);
    if (!body)
        return error_set(err, ST_NO_MEMORY, "no memory for a message");
    uint8_t proof[SHA256_DIGEST_LENGTH];
    Pb__Sealed sealed = PB__SEALED__INIT;
    sealed.body =
        (ProtobufCBinaryData){body->size - WIRE_LENGTH_BYTES, body->bytes + WIRE_LENGTH_BYTES};
    if (sender == by_member)
        sealed.nonce = (ProtobufCBinaryData){NONCE_BYTES, h->member_nonce};
    prove(h, sender, sealed.body, proof);
    sealed.proof = (ProtobufCBinaryData){sizeof proof, proof};
    enum status status = wire_send(h->wire, &sealed.base, err);
    free(body);
    return status;
}

/* Whatever else listens or calls is no peer at all, and not one that refuses. */
static void *no_peer(struct error *err) {
    error_set(err, ST_UNAVAILABLE, "the peer does not speak Tessera's protocol");
    return NULL;
}

static void *receive(struct handshake *h, const ProtobufCMessageDescriptor *type,
                     struct error *err) {
    void *message = wire_receive(h->wire, type, HANDSHAKE_MAX_BYTES, err);
    return message || (err->code != ST_INVALID && err->code != ST_TOO_LARGE) ? message
                                                                             : no_peer(err);
}

static void *unseal(struct handshake *h, const char *sender, const Pb__Sealed *sealed,
                    const ProtobufCMessageDescriptor *type, struct error *err) {
    uint8_t proof[SHA256_DIGEST_LENGTH];
    if (sealed->proof.len != sizeof proof ||
        (sender == by_member && sealed->nonce.len != NONCE_BYTES))
        return no_peer(err);
    if (sender == by_member)
        memcpy(h->member_nonce, sealed->nonce.data, NONCE_BYTES);
    prove(h, sender, sealed->body, proof);
    if (CRYPTO_memcmp(proof, sealed->proof.data, sizeof proof) != 0) {
        error_set(err, ST_INVALID, "the member and the router have different join secrets");
        return NULL;
    }
    void *message = protobuf_c_message_unpack(type, NULL, sealed->body.len, sealed->body.data);
    return message ? message : no_peer(err);
}

static void *receive_sealed(struct handshake *h, const char *sender,
                            const ProtobufCMessageDescriptor *type, struct error *err) {
    Pb__Sealed *sealed = receive(h, &pb__sealed__descriptor, err);
    if (!sealed)
        return NULL;
    void *message = unseal(h, sender, sealed, type, err);
    pb__sealed__free_unpacked(sealed, NULL);
    return message;
}

static enum status secure(struct handshake *h, const char *host, struct error *err) {
    if (h->address->transport != TRANSPORT_TLS)
        return ST_OK;
    return wire_start_tls(h->wire, h->credentials->tls, host, err);
}

Pb__Hello *handshake_challenge(struct handshake *h, uint64_t incarnation, struct error *err) {
    handshake_random(h->router_nonce, NONCE_BYTES);
    Pb__Challenge challenge = PB__CHALLENGE__INIT;
    challenge.nonce = (ProtobufCBinaryData){NONCE_BYTES, h->router_nonce};
    challenge.incarnation = incarnation;
    if (secure(h, NULL, err) != ST_OK || wire_send(h->wire, &challenge.base, err) != ST_OK)
        return NULL;
    Pb__Hello *hello = receive_sealed(h, by_member, &pb__hello__descriptor, err);
    if (!hello && err->code == ST_INVALID) {
        /* A stranger gets no proof to try guesses against: any wrong one tells it why. */
        uint8_t zeros[SHA256_DIGEST_LENGTH] = {0};
        Pb__Sealed sealed = PB__SEALED__INIT;
        sealed.proof = (ProtobufCBinaryData){sizeof zeros, zeros};
        wire_send(h->wire, &sealed.base, &(struct error){0});
    }
    return hello;
}

enum status handshake_answer(struct handshake *h, const Pb__Welcome *welcome, struct error *err) {
    return send_sealed(h, by_router, &welcome->base, err);
}

enum status handshake_await(struct handshake *h, uint64_t *incarnation, struct error *err) {
    Pb__Challenge *challenge = NULL;
    if (secure(h, h->address->host, err) == ST_OK)
        challenge = receive(h, &pb__challenge__descriptor, err);
    if (!challenge) {
        if (err->code == ST_IO) /* one end does not accept the other's certificate */
            err->code = ST_INVALID;
        return err->code;
    }
    bool whole = challenge->nonce.len == NONCE_BYTES;
    if (whole)
        memcpy(h->router_nonce, challenge->nonce.data, NONCE_BYTES);
    else
        no_peer(err);
    *incarnation = challenge->incarnation;
    pb__challenge__free_unpacked(challenge, NULL);
    return whole ? ST_OK : err->code;
}

static enum status check_welcome(const Pb__Welcome *welcome, struct error *err) {
    if (*welcome->refusal)
        return error_set(err, welcome->retry ? ST_BUSY : ST_INVALID, "%s", welcome->refusal);
    if (welcome->protocol < PROTOCOL_OLDEST || welcome->protocol > PROTOCOL_NEWEST)
        return error_set(err, ST_INVALID,
                         "the router chose protocol %" PRIu32 " and the member speaks %d to %d",
                         welcome->protocol, PROTOCOL_OLDEST, PROTOCOL_NEWEST);
    return ST_OK;
}

Pb__Welcome *handshake_ask(struct handshake *h, const Pb__Hello *hello, struct error *err) {
    handshake_random(h->member_nonce, NONCE_BYTES);
    if (send_sealed(h, by_member, &hello->base, err) != ST_OK)
        return NULL;
    Pb__Welcome *welcome = receive_sealed(h, by_router, &pb__welcome__descriptor, err);
    if (!welcome || check_welcome(welcome, err) == ST_OK)
        return welcome;
    pb__welcome__free_unpacked(welcome, NULL);
    return NULL;
}
