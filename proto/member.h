/* member.h: an encoder's or a worker's side of the cluster. Keeps it joined to its routers, turns
 * SIGTERM, SIGINT and a router's Drain into draining, ends the process if its engine stands still,
 * and reports to systemd and on --admin-port. One in a process, used by one thread. */
#pragma once

#include <stdbool.h>

#include "lib/options/common.h"
#include "lib/options/member.h"
#include "proto/link.h"

struct member;

/* Sets the process up, before a model is loaded: fails, with NULL, for flags that can never work,
 * and opens the admin port. Until member_join the two signals exit with status 0, since there is
 * nothing to drain. */
struct member *member_open(const struct common_options *common,
                           const struct member_options *options, struct error *err);

/* A count that changes in the course of a long launch. Called from another thread. */
typedef uint32_t member_progress(const void *device);

/* Starts to dial. `hello` says what only the caller knows, and its strings must outlive the member;
 * the protocol, host, pid, version and a NULL id are filled in here.
 *
 * Unless `progress` is NULL, the process from now on exits with status 1 if --progress-timeout
 * passes in which that count stands still, the caller notes no progress, and it never waits in
 * member_next_unless with an idle device. */
void member_join(struct member *m, const Pb__Hello *hello, member_progress *progress,
                 const void *device);
/* A launch has been collected. */
void member_note_progress(struct member *m);

/* The next event, which the caller frees. NULL at the deadline (see mailbox_take), and when
 * member_draining or member_leaving may have changed. */
struct link_event *member_next(struct member *m, uint64_t deadline_ns);
/* The same for an engine's loop: also NULL as soon as `done`, which is asked every few tens of
 * microseconds, says that the device has finished. A NULL `done` says that it is idle. */
struct link_event *member_next_unless(struct member *m, uint64_t deadline_ns, bool (*done)(void *),
                                      void *context);
/* Whether to refuse new work. */
bool member_draining(const struct member *m);
/* Whether to leave when the rest is done. At --drain-timeout every link closes. */
bool member_leaving(const struct member *m);
/* To every router, and first of all to any that is joined later. */
void member_send_load(struct member *m, const Pb__Load *load);
/* For a load that some routers have had in a Step. The others hear of it if it matters. */
void member_note_load(struct member *m, const Pb__Load *load);

/* Delivers what is queued, and frees the member and its links. `outcome` is how loading or the work
 * ended; the routers are told a failure's text, from err. Returns it, or the routers' refusal.
 * Accepts NULL. */
enum status member_leave(struct member *m, enum status outcome, struct error *err);
