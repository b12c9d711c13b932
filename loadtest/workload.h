/* workload.h: the requests of a run, numbered from 0 with the warm-ups first. Each depends only on
 * the settings and its number. Read-only once made. */
#pragma once

#include "loadtest/settings.h"

struct workload;

/* Makes every picture now, so that none is made while requests are timed. Borrows the settings.
 * NULL, with ST_TOO_LARGE, if the pictures would pass --max-image-memory. */
struct workload *workload_new(const struct settings *s, struct error *err);
void workload_free(struct workload *w); /* accepts NULL */

bool workload_has_images(const struct workload *w, size_t request);
/* Appends the JSON body for /v1/chat/completions. */
void workload_body(const struct workload *w, size_t request, struct buf *body);
/* In an open loop, the seconds between the request before and this one. */
double workload_gap(const struct workload *w, size_t request);
