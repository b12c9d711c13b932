#include "router/api/downloads.h"

#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "router/fetch/reach.h"

void downloads_ask(struct downloads *d, const char *url, char *label) {
    d->items = xgrow(d->items, &d->capacity, d->count + 1, sizeof *d->items);
    struct download *item = &d->items[d->count++];
    *item = (struct download){.url = xstrdup(url)};
    item->label = label;
}

enum status downloads_fetch(struct downloads *d, const struct router_options *options,
                            uint64_t asked_at, bool (*is_abandoned)(void *context), void *context,
                            struct error *err) {
    static atomic_uint_fast64_t bytes_in_flight, lookups_paid_at;
    uint64_t allowed = (uint64_t)(options->image_fetch_timeout * (double)NS_PER_S);
    d->awaited = false;
    if (clock_ns() - asked_at > allowed)
        return error_set(err, ST_BUSY, "too many requests are fetching pictures");
    struct fetch_rules rules = {
        .refusal = options->allow_private_image_urls ? NULL : reach_refusal,
        .hosts = options->allowed_media_domains,
        .max_redirects = (uint32_t)options->max_image_redirects,
        .max_file_bytes = (uint64_t)options->max_image_bytes,
        .max_total_bytes = (uint64_t)options->max_body_bytes,
        .deadline_ns = clock_ns() + allowed,
        .is_abandoned = is_abandoned,
        .context = context,
        .bytes_in_flight = &bytes_in_flight,
        .max_bytes_in_flight = (uint64_t)options->body_memory,
        .lookups_paid_at = &lookups_paid_at,
    };
    TRY(fetch_all(d->items, d->count, &rules, err));
    d->fetched = true;
    return ST_OK;
}

uint64_t downloads_bytes(const struct downloads *d) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < d->count; i++)
        bytes += d->items[i].file.len;
    return bytes;
}

bool downloads_take(struct downloads *d, struct image_file *out) {
    if (!d->fetched || d->n_taken == d->count)
        return false;
    struct buf *file = &d->items[d->n_taken++].file;
    out->len = file->len;
    out->data = (const uint8_t *)buf_take(file);
    return true;
}

void downloads_free(struct downloads *d) {
    for (size_t i = 0; i < d->count; i++) {
        free(d->items[i].url);
        free(d->items[i].label);
        buf_free(&d->items[i].file);
    }
    free(d->items);
}
