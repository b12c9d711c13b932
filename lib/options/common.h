/* common.h: the flags that the router, encoders and workers share. The tables of lib/options
 * live outside their programs so that `tessera serve` can check, list and pass on every one. */
#pragma once

#include "lib/base/flags.h"
#include "lib/base/log.h"

/* What joining over TCP needs. Each is NULL if not given. */
struct join_options {
    const char *secret, *secret_file;
    const char *tls_cert, *tls_key, *tls_ca;
};

struct common_options {
    const char *model; /* a folder or a Hugging Face name; NULL if not given */
    const char *revision;
    const char *lora;   /* a PEFT adapter's folder, or NULL */
    const char *router; /* addresses, with commas between; NULL is this user's local socket */
    struct join_options join;
    bool enable_prefix_caching;
    double heartbeat_timeout;
    enum log_level log_level;
};

extern const struct flag common_flags[];
