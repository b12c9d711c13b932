#include <openssl/err.h>

#include "router/http/internal.h"

/* For TLS 1.2; every suite of 1.3 is like these. */
#define CIPHERS "ECDHE+AESGCM:ECDHE+CHACHA20"

/* After a client's close_notify, h2o buffers whatever follows and never reads it. */
static void hang_up_after_alert(const SSL *ssl, int where, int alert) {
    (void)alert;
    if ((where & SSL_CB_READ_ALERT) == SSL_CB_READ_ALERT)
        shutdown(h2o_socket_get_fd(BIO_get_data(SSL_get_rbio(ssl))), SHUT_RDWR);
}

/* Or OpenSSL would ask at the terminal. */
static int no_passphrase(char *out, int size, int writing, void *context) {
    (void)size, (void)writing, (void)context;
    *out = '\0';
    return -1;
}

static enum status explain(const char *flag, const char *path, struct error *err) {
    unsigned long code = ERR_peek_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    ERR_clear_error();
    return error_set(err, ST_INVALID, "%s %s: %s", flag, path, reason ? reason : "unreadable");
}

static enum status load(SSL_CTX *tls, const char *chain, const char *key, struct error *err) {
    if (SSL_CTX_use_certificate_chain_file(tls, chain) != 1)
        return explain("cannot use the PEM certificate of --ssl-certfile", chain, err);
    if (SSL_CTX_use_PrivateKey_file(tls, key, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(tls) != 1)
        return explain("cannot use the certificate with the unencrypted PEM key of --ssl-keyfile",
                       key, err);
    return ST_OK;
}

enum status tls_open(const struct http_config *config, SSL_CTX **out, struct error *err) {
    /* With no h2 among them, h2o never starts its HTTP/2. */
    static const h2o_iovec_t protocols[] = {{H2O_STRLIT("http/1.1")}, {NULL, 0}};
    *out = NULL;
    if (!config->tls_chain)
        return config->tls_key ? error_set(err, ST_INVALID, "--ssl-keyfile needs --ssl-certfile")
                               : ST_OK;
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    if (!tls)
        return explain("cannot start TLS for --ssl-certfile", config->tls_chain, err);
    SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION);
    SSL_CTX_set_cipher_list(tls, CIPHERS);
    SSL_CTX_set_options(tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_COMPRESSION);
    SSL_CTX_set_mode(tls, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_default_passwd_cb(tls, no_passphrase);
    SSL_CTX_set_info_callback(tls, hang_up_after_alert);
    h2o_ssl_register_alpn_protocols(tls, protocols);
    enum status status =
        load(tls, config->tls_chain, config->tls_key ? config->tls_key : config->tls_chain, err);
    if (status == ST_OK)
        *out = tls;
    else
        SSL_CTX_free(tls);
    return status;
}
