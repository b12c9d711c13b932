/* remote.h: one commit of one model on the hub ($HF_ENDPOINT), read with $HF_TOKEN or the token
 * of a login. Errors tell the person what to do about a gated or unknown model. Main thread. */
#pragma once

#include "deploy/http.h"
#include "lib/checkpoint/hub.h"

struct remote {
    const char *name, *revision; /* borrowed */
    char *endpoint;
    struct http *http;
    bool has_token;
    char commit[HUB_COMMIT_LEN + 1];
    json_t *files; /* the top folder's entries, by name */
};

struct remote_file {
    const char *name;
    const char *checksum; /* hex */
    uint64_t size;
    bool lfs; /* the checksum is the content's SHA-256, and not git's SHA-1 */
};

/* Resolves the revision and lists the files. Close the remote whether or not this fails. */
enum status remote_open(struct remote *remote, const char *name, const char *revision,
                        struct error *err);
void remote_close(struct remote *remote);

bool remote_has(const struct remote *remote, const char *name);
/* The file borrows from the name and from the remote. */
enum status remote_find(const struct remote *remote, const char *name, struct remote_file *out,
                        struct error *err);
/* One attempt at the file from byte `from` on, with the statuses of http_get. */
enum status remote_read(struct remote *remote, const struct remote_file *file, uint64_t from,
                        http_sink sink, void *context, struct error *err);

/* Call after each failure that is worth another attempt, with how many there have been in a row.
 * Waits, longer each time, and returns false when it is time to give up. */
bool remote_pause(int failures, const struct error *err);
