/* downloads.h: the pictures that a request names by URL. Such a request is read twice: the first
 * reading asks for them, and the second takes them in the same order. It belongs to the request's
 * thread, and starts as {0}. */
#pragma once

#include "lib/options/router.h"
#include "router/fetch/fetch.h"
#include "router/image/image.h"

struct downloads {
    struct download *items;
    size_t count, capacity, n_taken;
    bool awaited; /* the first reading got as far as it can without them */
    bool fetched;
};

/* Takes over `label`. */
void downloads_ask(struct downloads *d, const char *url, char *label);
/* Blocks, for at most --image-fetch-timeout. Fails as fetch_all does, or with ST_BUSY if as long
 * has already passed since `asked_at`. */
enum status downloads_fetch(struct downloads *d, const struct router_options *options,
                            uint64_t asked_at, bool (*is_abandoned)(void *context), void *context,
                            struct error *err);
uint64_t downloads_bytes(const struct downloads *d);
/* Hands over the next file's bytes. False in the first reading. */
bool downloads_take(struct downloads *d, struct image_file *out);
void downloads_free(struct downloads *d);
