/* member.h: an encoder's or a worker's side of the cluster. Waits for the router, joins, joins
 * again when the link is lost, and turns SIGTERM and SIGINT into draining.
 * One in a process, used by one thread. */
#pragma once

#include <stdbool.h>

#include "proto/link.h"

struct member;

/* Sets the process up, before a model is loaded: fails for a --router that can never work, and
 * until member_start has the two signals exit with status 0, since there is nothing to drain. */
enum status member_prepare(const char *url, struct error *err);

/* `url` is NULL for this user's default. `hello` says what only the caller knows, and its strings
 * must outlive the member; the protocol, host, pid, version and a NULL id are filled in here.
 * NULL on failure. */
struct member *member_start(const char *url, const Pb__Hello *hello, struct error *err);

/* The next event, which the caller frees. NULL at the deadline (see mailbox_take), and when
 * member_draining turns true. */
struct link_event *member_next(struct member *m, uint64_t deadline_ns);
/* The same for a caller whose device is at work: also NULL as soon as `done`, which is asked
 * every few tens of microseconds, says so. With a NULL `done` it only waits. */
struct link_event *member_next_unless(struct member *m, uint64_t deadline_ns, bool (*done)(void *),
                                      void *context);
/* Whether to refuse new work, and to leave when the rest is done. */
bool member_draining(const struct member *m);
/* To every router that is joined. */
void member_send_load(struct member *m, const Pb__Load *load);

/* Delivers what is queued, and frees the member and its links. `outcome` is how the work ended;
 * the routers are told a failure's text, from err. Returns it, or a router's refusal. */
enum status member_leave(struct member *m, enum status outcome, struct error *err);
