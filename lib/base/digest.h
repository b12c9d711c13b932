/* digest.h: SHA-256, which names everything that is cached. Any thread. */
#pragma once

#include <openssl/evp.h>
#include <stdint.h>

struct digest {
    uint8_t bytes[32];
};

/* digest_end frees it. */
EVP_MD_CTX *digest_begin(void);
/* The length goes in too, so different lists of parts never run together into the same bytes. */
void digest_add(EVP_MD_CTX *hash, const void *part, size_t len);
struct digest digest_end(EVP_MD_CTX *hash);
