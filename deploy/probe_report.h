/* probe_report.h: what `tessera probe` prints on standard output, a labelled line for each fact.
 * It borrows the router's replies, and prints a dash for whatever they lack. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "lib/base/error.h"

/* From the reply of /tokenize. */
void probe_report_plan(const json_t *plan);
/* From a chat completion and its Server-Timing header. */
void probe_report_answer(const json_t *completion, const char *timing, double total_ms);
/* The same from a reply of /v1/systemone, and its answer of yes or no. */
void probe_report_decision(const json_t *reply, const json_t *answer, const char *timing,
                           double total_ms);

/* Reads token ids, apart by commas or white space and perhaps in brackets, into a new array. */
enum status probe_read_ids(const char *path, json_t **ids, struct error *err);
/* Whether `expected` is the prompt's ids, followed by none, some or all of the answer's. */
bool probe_report_ids(const json_t *expected, const json_t *completion);
