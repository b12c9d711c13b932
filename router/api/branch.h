/* branch.h: one job of a request: a choice among its `n`, or one of its questions. A request's
 * branches share its pictures. It belongs to the request's thread. */
#pragma once

#include "router/dispatch/job.h"
#include "router/output/answer.h"

struct branch {
    bool owns_prompt; /* or else it borrows the request's */
    struct prompt prompt;
    Pb__Submit settings; /* a shallow copy of the request's */
    Pb__Sampling sampling;

    struct answer answer;
    uint32_t cached_tokens, cached_tiles;
    bool begun;         /* a piece of it has been streamed */
    size_t text_offset; /* characters in the tokens written so far */
};
