#include "lib/options/common.h"

#define AT(field) offsetof(struct common_options, field)

const struct flag common_flags[] = {
    {"model", FLAG_STRING, AT(model), "MODEL",
     .help = "a checkpoint folder or a Hugging Face name"},
    {"revision", FLAG_STRING, AT(revision), "REV", "main",
     .help = "the branch, tag or commit of a Hugging Face name"},
    {"router", FLAG_STRING, AT(router), "URL",
     .help = "where members join the router, as ipc:///path (default: a socket private to you)"},
    {"heartbeat-timeout", FLAG_REAL, AT(heartbeat_timeout), "SECONDS", "5",
     .help = "silence after which a peer counts as lost", .min = 0.1, .max = 3600},
    {"log-level", FLAG_CHOICE, AT(log_level), LOG_LEVEL_NAMES, "info",
     .help = "the least severe messages to print"},
    {0},
};
