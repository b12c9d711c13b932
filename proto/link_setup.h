/* link_setup.h: how listener.c and member.c make a link and give it a thread. */
#pragma once

#include "proto/messages.h"

struct link_config {
    struct party peer;
    const char *urls[LANE_COUNT]; /* the router listens on them and the member dials */
    uint32_t heartbeat_timeout_ms;
    Pb__Hello *hello; /* at the router; the link's from now on, unless it cannot be made */
    link_handler *on_event;
    void *context;
};

/* NULL on failure. The caller must run the link and then release it. */
struct link *link_new(const struct link_config *config, struct error *err);
/* Lives the link's whole life on the calling thread. A link whose peer never connects, or that
 * is closed before then, reports no event. */
void link_run(struct link *link);
void link_release(struct link *link);
