/* dialer.h: keeps a member linked to every router that --router leads to, once each. Every name and
 * every address has a thread, so that one which hangs delays no other. */
#pragma once

#include "proto/credentials.h"
#include "proto/link.h"

/* All that it points to must outlive the dialer. */
struct dialer_config {
    const struct addresses *names;
    const struct credentials *credentials;
    const Pb__Hello *hello;
    link_handler *on_event;
    /* No router is left that might have the member. Runs on the dialer's threads, maybe twice. */
    void (*on_refusal)(void *context, const struct error *why);
    void *context;
};

struct dialer;

struct dialer *dialer_start(const struct dialer_config *config);
/* Dials no more and closes every link, without waiting. Any thread, but not from a callback. */
void dialer_stop(struct dialer *d, const char *reason, bool orderly);
/* After dialer_stop. Waits for every link's LINK_CLOSED. */
void dialer_free(struct dialer *d);
