/* tls.h: TLS 1.3 from OpenSSL over any stream of bytes. nng's own TLS is Mbed TLS 2, which has no
 * 1.3 and is too slow for embeddings. After the handshake, one thread may read while another
 * writes. A failure of TLS itself is ST_IO; the stream's own failures pass through. */
#pragma once

#include <openssl/types.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { TLS_BINDING_BYTES = 32 };

struct tls_stream {
    /* Waits for 1 to *size bytes, and sets *size to their number. */
    enum status (*read_some)(void *context, void *data, size_t *size, struct error *err);
    enum status (*write_all)(void *context, const void *data, size_t size, struct error *err);
    void *context;
};

struct tls;

/* Shakes hands as the client of `host`, which the certificate must name, or as the server if it is
 * NULL. `binding` gets bytes that the two ends share with nobody else. NULL on failure. */
struct tls *tls_start(SSL_CTX *settings, const char *host, struct tls_stream stream,
                      uint8_t binding[TLS_BINDING_BYTES], struct error *err);
void tls_free(struct tls *t); /* accepts NULL */
enum status tls_read_some(struct tls *t, void *data, size_t *size, struct error *err);
enum status tls_write_all(struct tls *t, const void *data, size_t size, struct error *err);
/* Why this thread's last call of OpenSSL failed. */
const char *tls_last_error(void);
