/* workload.h: the requests of a run, numbered from 0 with the warm-ups first. Each depends only on
 * the settings, its number and the replies in its conversation, whose turns have consecutive
 * numbers. A warm-up is a conversation of one turn. Read-only once made. */
#pragma once

#include "loadtest/request.h"
#include "loadtest/settings.h"

struct workload;

/* Makes every large picture now, or reads the file to replay, so that little is done while requests
 * are timed. Borrows the settings. NULL, with ST_TOO_LARGE, past --max-image-memory. */
struct workload *workload_new(const struct settings *s, struct error *err);
void workload_free(struct workload *w); /* accepts NULL */

/* The requests to measure: --num-prompts, or else all of a replayed file. */
size_t workload_count(const struct workload *w);
/* Fills an empty request, which the caller frees, with the first turn of a conversation. */
void workload_request(const struct workload *w, size_t number, struct request *out);
/* The same for the turn after `last`, which `continues` and was answered with the UTF-8 `reply`. */
void workload_follow_up(const struct workload *w, size_t number, const struct request *last,
                        const struct buf *reply, struct request *out);
/* In an open loop, the seconds between the request before and this one. */
double workload_gap(const struct workload *w, size_t request);
