/* messages.h: who may send each message, on which lane, and what it must hold. Pure functions. */
#pragma once

#include <stdbool.h>

#include "proto/link.h"

/* One end of a link: the member's, or the router's. */
struct party {
    Pb__Role role; /* the member's, at both ends */
    bool is_router;
};

enum lane message_lane(const Pb__Message *message);
/* The body's name in tessera.proto. */
const char *message_name(const Pb__Message *message);
/* For a message with a known body. ST_INVALID if the sender has broken the protocol. */
enum status message_check(const Pb__Message *message, struct party sender, struct error *err);
