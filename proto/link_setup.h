/* link_setup.h: how the rest of proto/ makes a link and gives it a thread. */
#pragma once

#include "proto/messages.h"
#include "proto/wire.h"

/* The link takes the wires and the Hello. */
struct link_config {
    struct party peer;
    struct wire *wires[LANE_COUNT]; /* past their handshakes */
    uint32_t heartbeat_timeout_ms;
    Pb__Hello *hello; /* at the router */
    link_handler *on_event;
    void *context;
};

/* The caller must run the link and then release it. */
struct link *link_new(const struct link_config *config);
/* Lives the link's whole life on the calling thread, and returns why it closed. */
const char *link_run(struct link *link);
void link_release(struct link *link);
/* As link_close, for an end that is not orderly. */
void link_fail(struct link *link, const char *reason);
