#include "lib/options/common.h"

#define AT(field) offsetof(struct common_options, field)

const struct flag common_flags[] = {
    {"model", FLAG_STRING, AT(model), "MODEL",
     .help = "a checkpoint folder or a Hugging Face name"},
    {"revision", FLAG_STRING, AT(revision), "REV", "main",
     .help = "the branch, tag or commit of a Hugging Face name"},
    {"lora", FLAG_STRING, AT(lora), "DIR",
     .help = "a PEFT LoRA adapter to merge into the weights as they are loaded"},
    {"router", FLAG_STRING, AT(router), "URLS",
     .help = "where the router listens and members join, with commas between: tcp://HOST:PORT, "
             "tls://HOST:PORT, ipc:///PATH or local (default: local, a socket private to you)"},
    {"join-secret-file", FLAG_STRING, AT(join.secret_file), "FILE",
     .help = "holds the secret, of 16 bytes or more, that tcp:// and tls:// need at both ends"},
    {"join-secret", FLAG_STRING, AT(join.secret), "SECRET",
     .help = "the secret itself; give it in the environment, since others can read a command line"},
    {"join-tls-cert", FLAG_STRING, AT(join.tls_cert), "FILE",
     .help = "for tls://: this program's certificate chain, as PEM; a router needs one"},
    {"join-tls-key", FLAG_STRING, AT(join.tls_key), "FILE",
     .help = "its private key (default: in the certificate's file)"},
    {"join-tls-ca", FLAG_STRING, AT(join.tls_ca), "FILE",
     .help = "for tls://: the authorities to trust; a member needs them, and a router that has "
             "them asks members for certificates"},
    {"enable-prefix-caching", FLAG_BOOL, AT(enable_prefix_caching), NULL, "true",
     .help = "let workers reuse what they computed for an earlier prompt with the same start"},
    {"heartbeat-timeout", FLAG_REAL, AT(heartbeat_timeout), "SECONDS", "5",
     .help = "silence after which a peer counts as lost", .min = 0.1, .max = 3600},
    {"log-level", FLAG_CHOICE, AT(log_level), LOG_LEVEL_NAMES, "info",
     .help = "the least severe messages to print"},
    {0},
};
