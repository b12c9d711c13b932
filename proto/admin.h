/* admin.h: a member's --admin-port: a thread that answers GET and HEAD with a small page, one
 * request to a connection. Callers are bounded in number, bytes and time. */
#pragma once

#include <stdint.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

struct admin_page {
    int status; /* 200, 404 or 503; starts as 404 */
    const char *type;
    struct buf body;
};

/* Runs on the admin's thread. The path has no query. */
typedef void admin_handler(void *context, const char *path, struct admin_page *page);

struct admin;

/* NULL on failure. */
struct admin *admin_open(const char *host, uint16_t port, admin_handler *handler, void *context,
                         struct error *err);
void admin_close(struct admin *a); /* accepts NULL */
