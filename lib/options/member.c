#include "lib/options/member.h"

#define AT(field) offsetof(struct member_options, field)

const struct flag member_flags[] = {
    {"drain-timeout", FLAG_REAL, AT(drain_timeout), "SECONDS", "30",
     .help = "how long a member goes on after SIGTERM; what is left then moves to another",
     .max = 86400},
    {"progress-timeout", FLAG_REAL, AT(progress_timeout), "SECONDS",
     .help = "a member whose engine stands still for this long exits (default: twice "
             "--heartbeat-timeout, and at least 5)",
     .min = 0.1, .max = 86400},
    {0},
};

const struct flag admin_flags[] = {
    {"admin-port", FLAG_INT, AT(admin_port), "PORT",
     .help = "serve /live, /health and /metrics on this port", .min = 1, .max = 65535},
    {"admin-host", FLAG_STRING, AT(admin_host), "ADDRESS", "127.0.0.1",
     .help = "where to listen for those"},
    {0},
};
