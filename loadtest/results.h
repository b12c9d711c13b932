/* results.h: what the requests of a run add up to. Starts as {0}. One thread. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "loadtest/reply.h"

enum latency {
    LATENCY_TTFT,
    LATENCY_FIRST_TEXT,
    LATENCY_ITL,
    LATENCY_TPOT,
    LATENCY_E2E,
    LATENCIES
};

/* Of requests that succeeded. */
struct tally {
    size_t completed;
    int64_t input_tokens, output_tokens;
    struct samples ms[LATENCIES];
};

struct results {
    struct tally all, text, image;
    size_t failed;
    json_t *errors, *error_messages; /* by cause: how many, and the first one's message */
    double seconds;
};

void results_add(struct results *r, const struct reply *reply, bool has_images);
/* The report of docs/loadtest.md, which the caller releases. */
json_t *results_json(struct results *r);
/* Prints that report for a person. */
void results_print(const json_t *report, FILE *out);
void results_free(struct results *r);
