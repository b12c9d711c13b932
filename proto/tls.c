#include "proto/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { CHUNK_BYTES = 256 << 10, RECORD_OVERHEADS = 1 << 10 };

struct tls {
    struct tls_stream stream;
    pthread_mutex_t lock; /* guards ssl and its two buffers, and is never held for the stream */
    SSL *ssl;
    uint8_t incoming[CHUNK_BYTES], outgoing[CHUNK_BYTES + RECORD_OVERHEADS];
};

const char *tls_last_error(void) {
    unsigned long code = ERR_get_error();
    ERR_clear_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return reason ? reason : "the peer ended it";
}

/* Locked. */
static enum status fail(const struct tls *t, struct error *err) {
    long verdict = SSL_get_verify_result(t->ssl);
    const char *reason = tls_last_error();
    if (verdict != X509_V_OK)
        return error_set(err, ST_IO, "the peer's certificate is not trusted: %s",
                         X509_verify_cert_error_string(verdict));
    return error_set(err, ST_IO, "TLS failed: %s", reason);
}

static enum status pull(struct tls *t, struct error *err) {
    size_t size = sizeof t->incoming;
    TRY(t->stream.read_some(t->stream.context, t->incoming, &size, err));
    pthread_mutex_lock(&t->lock);
    bool kept = BIO_write(SSL_get_rbio(t->ssl), t->incoming, (int)size) > 0;
    pthread_mutex_unlock(&t->lock);
    return kept ? ST_OK : error_set(err, ST_NO_MEMORY, "no memory for a message");
}

/* Only the writing thread does this, which keeps the records in order. */
static enum status push(struct tls *t, struct error *err) {
    for (;;) {
        pthread_mutex_lock(&t->lock);
        int size = BIO_read(SSL_get_wbio(t->ssl), t->outgoing, sizeof t->outgoing);
        pthread_mutex_unlock(&t->lock);
        if (size <= 0)
            return ST_OK;
        TRY(t->stream.write_all(t->stream.context, t->outgoing, (size_t)size, err));
    }
}

static enum status shake_hands(struct tls *t, struct error *err) {
    for (;;) {
        int outcome = SSL_get_error(t->ssl, SSL_do_handshake(t->ssl));
        if (outcome != SSL_ERROR_NONE && outcome != SSL_ERROR_WANT_READ) {
            enum status status = fail(t, err);
            push(t, &(struct error){0}); /* the alert, which tells the peer why */
            return status;
        }
        TRY(push(t, err));
        if (outcome == SSL_ERROR_NONE)
            return ST_OK;
        TRY(pull(t, err));
    }
}

static enum status start(struct tls *t, const char *host, uint8_t *binding, struct error *err) {
    static const char label[] = "EXPORTER-tessera-join";
    if (!t->ssl)
        return error_set(err, ST_NO_MEMORY, "no memory for TLS");
    SSL_set_bio(t->ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    (host ? SSL_set_connect_state : SSL_set_accept_state)(t->ssl);
    if (host && SSL_set1_host(t->ssl, host) != 1) /* it takes an IP address too */
        return fail(t, err);
    TRY(shake_hands(t, err));
    if (SSL_export_keying_material(t->ssl, binding, TLS_BINDING_BYTES, label, strlen(label), NULL,
                                   0, 0) != 1)
        return fail(t, err);
    return ST_OK;
}

struct tls *tls_start(SSL_CTX *settings, const char *host, struct tls_stream stream,
                      uint8_t binding[TLS_BINDING_BYTES], struct error *err) {
    struct tls *t = xmalloc(sizeof *t);
    t->stream = stream;
    pthread_mutex_init(&t->lock, NULL);
    ERR_clear_error();
    t->ssl = SSL_new(settings);
    if (start(t, host, binding, err) == ST_OK)
        return t;
    tls_free(t);
    return NULL;
}

void tls_free(struct tls *t) {
    if (!t)
        return;
    SSL_free(t->ssl);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

enum status tls_read_some(struct tls *t, void *data, size_t *size, struct error *err) {
    for (size_t room = *size;;) {
        pthread_mutex_lock(&t->lock);
        int outcome = SSL_get_error(t->ssl, SSL_read_ex(t->ssl, data, room, size));
        enum status status =
            outcome == SSL_ERROR_NONE || outcome == SSL_ERROR_WANT_READ ? ST_OK : fail(t, err);
        pthread_mutex_unlock(&t->lock);
        if (outcome != SSL_ERROR_WANT_READ)
            return status;
        TRY(pull(t, err));
    }
}

enum status tls_write_all(struct tls *t, const void *data, size_t size, struct error *err) {
    for (size_t done = 0; done < size; done += CHUNK_BYTES) {
        pthread_mutex_lock(&t->lock);
        int n = SSL_write(t->ssl, (const char *)data + done, (int)MIN(size - done, CHUNK_BYTES));
        enum status status = n > 0 ? ST_OK : fail(t, err);
        pthread_mutex_unlock(&t->lock);
        TRY(status);
        TRY(push(t, err));
    }
    return ST_OK;
}
