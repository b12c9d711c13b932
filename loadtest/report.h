/* report.h: reading and printing the JSON report of docs/loadtest.md. Any thread. */
#pragma once

#include <jansson.h>
#include <stdio.h>

enum latency {
    LATENCY_TTFT,
    LATENCY_FIRST_TEXT,
    LATENCY_ITL,
    LATENCY_TPOT,
    LATENCY_E2E,
    LATENCIES
};

enum { PERCENTILES = 4 };

extern const struct latency_name { const char *key, *title; } report_latencies[LATENCIES];

extern const struct percentile {
    const char *key;
    double percent;
} report_percentiles[PERCENTILES];

/* A figure of the report, or of a part of it; 0 if there is none. */
double report_number(const json_t *json, const char *key);
/* Prints a whole report, as measure.h returns it, for a person. */
void report_print(const json_t *report, FILE *out);
