/* pools.h: how busy a Tessera cluster's pools were, from its /metrics before and after a run.
 * Pure functions. */
#pragma once

#include <jansson.h>

/* The `pools` of docs/loadtest.md, which the caller releases. JSON's null if either text is NULL or
 * is not Tessera's. */
json_t *pools_json(const char *before, const char *after, double seconds);
