#include "proto/credentials.h"

#include <ctype.h>
#include <errno.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <string.h>

#include "proto/tls.h"

static enum status read_secret_file(struct credentials *c, const char *path, struct error *err) {
    FILE *file = fopen(path, "rbe");
    if (file)
        c->secret_len = fread(c->secret, 1, sizeof c->secret, file);
    enum status status = ST_OK;
    if (!file || ferror(file))
        status = error_set(err, ST_IO, "--join-secret-file %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    return status;
}

static enum status load_secret(struct credentials *c, const struct join_options *o,
                               struct error *err) {
    if (!o->secret == !o->secret_file)
        return error_set(err, ST_INVALID,
                         "joining over TCP needs a shared secret: give either --join-secret-file "
                         "or TESSERA_JOIN_SECRET (`openssl rand -hex 32` makes one)");
    if (o->secret_file) {
        TRY(read_secret_file(c, o->secret_file, err));
    } else {
        c->secret_len = strnlen(o->secret, sizeof c->secret);
        memcpy(c->secret, o->secret, c->secret_len);
    }
    bool too_long = c->secret_len > MAX_SECRET_BYTES;
    while (c->secret_len && isspace((unsigned char)c->secret[c->secret_len - 1]))
        c->secret_len--;
    /* Whoever sees a join can try guesses against it at leisure. */
    if (too_long || c->secret_len < MIN_SECRET_BYTES)
        return error_set(err, ST_INVALID, "the join secret must have %d to %d bytes",
                         MIN_SECRET_BYTES, MAX_SECRET_BYTES);
    return ST_OK;
}

static enum status bad_file(const char *flag, const char *path, struct error *err) {
    return error_set(err, ST_INVALID, "--%s %s: %s", flag, path, tls_last_error());
}

static enum status load_tls(struct credentials *c, const struct join_options *o, bool is_router,
                            struct error *err) {
    if (!(is_router ? o->tls_cert : o->tls_ca))
        return error_set(err, ST_INVALID, "tls:// needs --join-tls-%s", is_router ? "cert" : "ca");
    c->tls = SSL_CTX_new(TLS_method());
    if (!c->tls)
        return error_set(err, ST_INTERNAL, "cannot set TLS up: %s", tls_last_error());
    SSL_CTX_set_min_proto_version(c->tls, TLS1_3_VERSION);
    SSL_CTX_set_num_tickets(c->tls, 0);
    /* So that an encrypted key is an error, and not a prompt. */
    SSL_CTX_set_default_passwd_cb_userdata(c->tls, "");
    const char *key = o->tls_key ? o->tls_key : o->tls_cert;
    if (o->tls_cert && SSL_CTX_use_certificate_chain_file(c->tls, o->tls_cert) != 1)
        return bad_file("join-tls-cert", o->tls_cert, err);
    if (key && (SSL_CTX_use_PrivateKey_file(c->tls, key, SSL_FILETYPE_PEM) != 1 ||
                SSL_CTX_check_private_key(c->tls) != 1))
        return bad_file("join-tls-key", key, err);
    if (o->tls_ca && SSL_CTX_load_verify_file(c->tls, o->tls_ca) != 1)
        return bad_file("join-tls-ca", o->tls_ca, err);
    if (o->tls_ca)
        SSL_CTX_set_verify(c->tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    return ST_OK;
}

enum status credentials_load(struct credentials *c, const struct join_options *options,
                             const struct addresses *addresses, bool is_router, struct error *err) {
    *c = (struct credentials){0};
    bool tls = addresses_use(addresses, TRANSPORT_TLS);
    if (!tls && !addresses_use(addresses, TRANSPORT_TCP))
        return ST_OK;
    TRY(load_secret(c, options, err));
    if (tls)
        return load_tls(c, options, is_router, err);
    if (options->tls_cert || options->tls_key || options->tls_ca)
        return error_set(err, ST_INVALID,
                         "a --join-tls flag is given, but --router has tcp:// and no tls://");
    return ST_OK;
}

void credentials_fini(struct credentials *c) {
    SSL_CTX_free(c->tls);
    OPENSSL_cleanse(c, sizeof *c);
}
