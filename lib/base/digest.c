#include "lib/base/digest.h"

#include <stdio.h>
#include <stdlib.h>

/* Only a lack of memory fails, and a wrong name would hand one client another's picture. */
static void need(int succeeded) {
    if (!succeeded)
        abort();
}

void digest_hex(const void *data, size_t len, char hex[DIGEST_CHARS]) {
    struct digest digest;
    need(EVP_Digest(data, len, digest.bytes, NULL, EVP_sha256(), NULL));
    for (size_t i = 0; i < sizeof digest.bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest.bytes[i]);
}

EVP_MD_CTX *digest_begin(void) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    need(hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL));
    return hash;
}

void digest_add(EVP_MD_CTX *hash, const void *part, size_t len) {
    uint64_t length = len;
    need(EVP_DigestUpdate(hash, &length, sizeof length) && EVP_DigestUpdate(hash, part, len));
}

struct digest digest_end(EVP_MD_CTX *hash) {
    struct digest digest;
    need(EVP_DigestFinal_ex(hash, digest.bytes, NULL));
    EVP_MD_CTX_free(hash);
    return digest;
}
