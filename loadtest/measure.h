/* measure.h: a whole load test, from the warm-up to the report of docs/loadtest.md. Both functions
 * return the report, which the caller releases, or NULL if nothing could be measured. One thread.
 */
#pragma once

#include <stdio.h>

#include "loadtest/client.h"

json_t *measure_once(const struct settings *s, struct client *client, struct error *err);
/* Prints each trial to `table`, unless that is NULL. The report is the best trial's, or the last
 * one's if none was within the limits, with `search` added. */
json_t *measure_max_rate(const struct settings *s, struct client *client, FILE *table,
                         struct error *err);
