/* api_keys.h: the keys of --api-key and --api-key-file. Read-only once loaded, so any thread. */
#pragma once

#include "lib/options/router.h"

enum { API_KEY_DIGEST_BYTES = 32 };

struct api_keys {
    char *first; /* for a client of ours to send; NULL if no key is needed */
    unsigned char (*digests)[API_KEY_DIGEST_BYTES];
    size_t count;
};

/* A flag that gives no key is an error, since it would leave the server open. Free the keys after
 * a failure too. */
enum status api_keys_load(struct api_keys *keys, const struct router_options *options,
                          struct error *err);
void api_keys_free(struct api_keys *keys);

/* Whether a request with this Authorization header may pass: always, if there are no keys. The
 * time taken says nothing of any key's length or bytes, nor of which one matched. */
bool api_keys_admit(const struct api_keys *keys, const char *authorization);
