/* request.h: one request to send, and what to do about its answer. Starts as {0}. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/buf.h"

enum route { ROUTE_CHAT, ROUTE_COMPLETIONS };

/* When the client leaves, if the answer is not whole by then. */
enum hang_up { HANG_UP_NEVER, HANG_UP_AFTER_BYTES, HANG_UP_AFTER_MS, HANG_UP_AFTER_CHUNKS };

struct request {
    enum route route;
    struct buf body;
    bool has_images, unstreamed;
    size_t turn;       /* in its conversation, from 0 */
    bool continues;    /* another turn follows, which needs the reply's text */
    struct buf answer; /* the only right one; empty if any will do */
    int64_t answer_tokens;
    enum hang_up hang_up;
    size_t hang_up_after; /* bytes sent, milliseconds waited or chunks read */
};

static inline void request_free(struct request *r) {
    buf_free(&r->body);
    buf_free(&r->answer);
}
