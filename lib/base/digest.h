/* digest.h: SHA-256, which names checkpoints and everything that is cached. Any thread. */
#pragma once

#include <openssl/evp.h>
#include <stdint.h>

struct digest {
    uint8_t bytes[32];
};

enum { DIGEST_CHARS = 65 }; /* in hex, with the NUL */

/* Of these bytes alone, as sha256sum prints it. */
void digest_hex(const void *data, size_t len, char hex[DIGEST_CHARS]);

/* digest_end frees it. */
EVP_MD_CTX *digest_begin(void);
/* The length goes in too, so different lists of parts never run together into the same bytes. */
void digest_add(EVP_MD_CTX *hash, const void *part, size_t len);
struct digest digest_end(EVP_MD_CTX *hash);
