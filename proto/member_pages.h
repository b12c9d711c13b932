/* member_pages.h: what a member's --admin-port shows. Pure functions. */
#pragma once

#include <stdbool.h>

#include "proto/admin.h"
#include "proto/tessera.pb-c.h"

struct member_status {
    bool loaded;
    bool drained; /* by a router, which can undo it */
    bool leaving;
    size_t routers;
    Pb__Load load;
};

/* "healthy" if the member takes work, or else one word for why it does not. */
const char *member_condition(const struct member_status *status);
void member_page(const struct member_status *status, const char *path, struct admin_page *page);
