/* reply.h: reads one completion, notes when its parts came and checks its answer. It does no I/O
 * and has no clock of its own. Set `request` and `start_ns` and leave the rest zero. One thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"
#include "loadtest/request.h"
#include "loadtest/samples.h"

struct reply {
    const struct request *request;
    uint64_t start_ns, end_ns;
    uint64_t first_ns, last_ns; /* of chunks with any choices; 0 if none came */
    uint64_t first_text_ns, last_token_ns;
    struct samples gaps_ms;              /* between chunks that bring tokens */
    int64_t input_tokens, output_tokens; /* from usage; without it, 0 and the number of chunks */
    int64_t cached_tokens;
    struct buf text; /* up to about 1 MiB of it, if the request continues */
    bool finished, counted;
    bool hung_up; /* the client left, as planned, before the end */

    size_t matched;     /* bytes of the request's answer that have come */
    struct error wrong; /* how the answer is wrong; ST_OK if it is right so far */

    char cause[24]; /* of the first failure, such as "http_429"; empty if there is none */
    struct error failure;
    struct buf pending;
};

/* Takes bytes of the body, cut anywhere. Returns false once there is no use in reading on. */
bool reply_read(struct reply *r, long status, const char *bytes, size_t len, uint64_t now_ns);
/* Records a failure, unless there already is one. */
void reply_fail(struct reply *r, const char *cause, const char *message);
/* The transfer is over; `status` is 0 if no header came. */
void reply_end(struct reply *r, long status, uint64_t now_ns);
void reply_free(struct reply *r);
