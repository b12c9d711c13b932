/* member.h: the flags that encoders and workers share. */
#pragma once

#include "lib/base/flags.h"

struct member_options {
    double drain_timeout;
    double progress_timeout; /* 0: from --heartbeat-timeout */
    const char *admin_host;
    int64_t admin_port; /* 0: none */
};

extern const struct flag member_flags[];
/* Also for struct member_options. Apart, because the members of one machine cannot share them. */
extern const struct flag admin_flags[];
