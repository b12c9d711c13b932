/* results.h: what the requests of a run add up to. Starts as {0}. One thread. */
#pragma once

#include <jansson.h>

#include "loadtest/reply.h"
#include "loadtest/report.h"
#include "loadtest/timeline.h"

/* Of requests that succeeded. */
struct tally {
    size_t completed;
    int64_t input_tokens, cached_tokens, output_tokens;
    struct samples ms[LATENCIES];
};

struct results {
    struct tally all, text, image;
    struct tally first_turns, later_turns; /* of conversations */
    size_t failed, wrong, hung_up;
    json_t *wrong_answers;           /* the first few, described */
    json_t *errors, *error_messages; /* by cause: how many, and the first one's message */
    struct timeline *timeline;
    uint64_t start_ns;
    double seconds;
};

void results_add(struct results *r, const struct reply *reply, size_t number);
/* The report of docs/loadtest.md, which the caller releases. */
json_t *results_json(struct results *r);
void results_free(struct results *r);
