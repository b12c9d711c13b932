/* search.h: the search for the highest request rate within latency limits. It only decides; the
 * caller runs each trial. Starts as {0} but for the first rate. One thread. */
#pragma once

#include <stdio.h>

#include "loadtest/settings.h"

struct search {
    double rate;           /* of the next trial; 0 when the search is over */
    double passed, failed; /* the highest and the lowest such rates; 0 until there is one */
    int trials;
};

/* Judges the report of a trial at search->rate and moves on. Returns the trial's row in the
 * `search.trials` of docs/loadtest.md, which the caller releases. */
json_t *search_record(struct search *search, const struct settings *s, const json_t *report);
/* One line for a person; NULL prints the heading. */
void search_print_trial(const json_t *trial, const struct settings *s, FILE *out);
