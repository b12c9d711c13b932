/* dispatch.h: sees each job through the cluster, whatever befalls the members.
 *
 * A state machine: events come in through these functions with the time, and what to do goes out
 * through the actions of job.h. It has no socket, clock or thread, so the same events always give
 * the same actions. One thread at a time. */
#pragma once

#include "router/dispatch/pool.h"

struct dispatch;
struct job;

struct dispatch *dispatch_new(const struct dispatch_config *config);
/* With no job and no cut left. Accepts NULL. */
void dispatch_free(struct dispatch *d);
const struct pool *dispatch_pool(const struct dispatch *d);
void dispatch_gauges(const struct dispatch *d, struct gauges *g);

/* Fails with ST_UNAVAILABLE if a pool that the job needs has nobody able to take it, and with
 * ST_TOO_LARGE if a picture is past a limit; there is then no job, and no action. Otherwise *out is
 * valid until the `end` action, which does not come from this call. */
enum status dispatch_submit(struct dispatch *d, const struct job_spec *spec, uint64_t now,
                            struct job **out, struct error *err);
void dispatch_cancel(struct dispatch *d, struct job *job, uint64_t now);
/* Holds or releases the job's sequence at its worker. A few more tokens may still come. */
void dispatch_pause(struct dispatch *d, struct job *job, bool paused);
/* Takes the pixels of those among a picture's first `n_whole` tiles that it has not been given. */
void dispatch_cut_part(struct dispatch *d, struct cut *cut, struct cut_tile *tiles,
                       uint32_t n_whole, uint64_t now);
/* Takes the other tiles' pixels. If cutting failed `tiles` is NULL, and the job fails with
 * `failure`. */
void dispatch_cut_done(struct dispatch *d, struct cut *cut, struct cut_tile *tiles,
                       const struct error *failure, uint64_t now);
void dispatch_fail_all(struct dispatch *d, const struct error *failure);

/* `link` is only ever handed to the `send` action. The member is valid until it leaves. */
struct member *dispatch_join(struct dispatch *d, const Pb__Hello *hello, void *link, uint64_t now);
/* May take bytes fields out of the message. */
void dispatch_receive(struct dispatch *d, struct member *from, Pb__Message *message, uint64_t now);
/* Unless it `died`, it left in good order, and no request is blamed. */
void dispatch_leave(struct dispatch *d, struct member *member, const char *reason, bool died,
                    uint64_t now);
/* Takes the live members with this id out of their pool at every router, or with `undo` asks them
 * back. Returns how many there are. */
uint32_t dispatch_drain(struct dispatch *d, const char *id, bool undo);

/* Call after each turn of the loop. Sends a few MiB of the rows that have been asked for,
 * so that copying them holds no stream up, and returns whether the loop has more to do at once. */
bool dispatch_send_rows(struct dispatch *d);
/* Call several times a second. Only retries and deadlines wait for it. */
void dispatch_tick(struct dispatch *d, uint64_t now);
