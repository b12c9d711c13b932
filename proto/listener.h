/* listener.h: the router's address, where members say Hello and are given a link. */
#pragma once

#include "lib/options/common.h"
#include "proto/link.h"

struct listener_config {
    const char *url;          /* as --router has them */
    double heartbeat_timeout; /* seconds */
    /* Runs on the listener's threads, one call at a time, for a Hello of a known role and protocol.
     * An error turns the member away with its text. A member that is admitted and then never dials
     * causes no event, so start to count it at LINK_OPENED. */
    enum status (*admit)(void *context, const Pb__Hello *hello, struct error *err);
    link_handler *on_event;
    void *context;
    struct join_options join; /* for tcp:// and tls:// */
};

struct listener;

/* Callbacks may run before this returns. NULL on failure, as when another router is there. */
struct listener *listener_open(const struct listener_config *config, struct error *err);
/* With commas between, and with the port that was taken in place of a 0. */
const char *listener_url(const struct listener *l);
/* Closes every link, waits until each has reported LINK_CLOSED and removes the socket files. No
 * callback runs afterwards; the caller still frees the events it was given. Accepts NULL. Not
 * from a callback. */
void listener_close(struct listener *l);
