/* credentials.h: the secret and the certificates with which a program joins over TCP. Read once, at
 * start; any thread may use them after that. */
#pragma once

#include <openssl/types.h>

#include "lib/options/common.h"
#include "proto/address.h"

enum { MIN_SECRET_BYTES = 16, MAX_SECRET_BYTES = 1024 };

struct credentials {
    char secret[MAX_SECRET_BYTES + 1];
    size_t secret_len;
    SSL_CTX *tls; /* NULL unless an address is tls:// */
};

/* Reads what the addresses need, and names the flag that is missing or wrong. Whatever the
 * outcome, the caller calls credentials_fini. */
enum status credentials_load(struct credentials *c, const struct join_options *options,
                             const struct addresses *addresses, bool is_router, struct error *err);
void credentials_fini(struct credentials *c);
