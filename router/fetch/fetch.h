/* fetch.h: downloads the files that one request names by http(s) URL. It blocks, so it is for a
 * thread that has nothing else to do. Any number of threads at once, after curl_global_init. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

/* Set the first two fields. The caller frees all three. */
struct download {
    char *url;
    char *label; /* begins a message about it */
    struct buf file;
};

struct fetch_rules {
    /* Asked before every connection; NULL allows all. As reach_refusal. */
    const char *(*refusal)(const struct sockaddr *address);
    const char *hosts; /* as reach_lists_host takes them; NULL allows all */
    uint32_t max_redirects;
    uint64_t max_file_bytes, max_total_bytes;
    uint64_t deadline_ns;
    bool (*is_abandoned)(void *context);
    void *context;

    atomic_uint_fast64_t *bytes_in_flight; /* of all threads; as before, on return */
    uint64_t max_bytes_in_flight;
    /* Of all threads, and 0 at first. It rations the lookups that fetches leave running; past that,
     * a fetch waits for its own beyond the deadline. */
    atomic_uint_fast64_t *lookups_paid_at;
};

/* Whether the URL is well formed, http(s), and of one of the hosts. Resolves no name. */
enum status fetch_check_url(const char *url, const char *hosts, struct error *err);

/* Stops at the first failure: ST_TOO_LARGE past a limit of its own, ST_BUSY past the shared one,
 * and otherwise ST_INVALID. No message tells an address or anything that a server sent. */
enum status fetch_all(struct download *downloads, size_t count, const struct fetch_rules *rules,
                      struct error *err);
