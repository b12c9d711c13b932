/* common.h: the flags that the router, encoders and workers share. The tables of lib/options
 * live outside their programs so that `tessera serve` can check, list and pass on every one. */
#pragma once

#include "lib/base/flags.h"
#include "lib/base/log.h"

struct common_options {
    const char *model; /* a folder or a Hugging Face name; NULL if not given */
    const char *revision;
    const char *router; /* where members join; NULL is this user's default local socket */
    double heartbeat_timeout;
    enum log_level log_level;
};

extern const struct flag common_flags[];
