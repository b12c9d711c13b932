/* replay.h: a user's own requests, from a file with one JSON object a line. Read-only once made. */
#pragma once

#include "lib/base/error.h"
#include "loadtest/request.h"

struct replay;

/* Reads and checks the whole file. Each request is made a streamed one for `model`. NULL on
 * failure, with the line in the message; ST_TOO_LARGE if the file is past `max_bytes`. */
struct replay *replay_read(const char *path, const char *model, size_t max_bytes,
                           struct error *err);
void replay_free(struct replay *r); /* accepts NULL */

size_t replay_count(const struct replay *r); /* at least 1 */
/* Past the last request, numbers start again from the first. */
void replay_request(const struct replay *r, size_t number, struct request *out);
