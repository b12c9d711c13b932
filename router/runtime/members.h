/* members.h: carries the dispatcher's messages over real links. Loop thread only. */
#pragma once

#include "lib/options/common.h"
#include "router/dispatch/dispatch.h"
#include "router/http/server.h"

struct members;

/* Listens for members of the model with this fingerprint and hidden size. The arguments must
 * outlive the result. NULL on failure. */
struct members *members_open(struct http_server *loop, struct dispatch *dispatch,
                             const struct common_options *options, const char *fingerprint,
                             uint32_t row_width, struct error *err);
const char *members_url(const struct members *m);
/* Once the loop has stopped, with no job left. Accepts NULL. */
void members_close(struct members *m);

/* The dispatcher's `send` action. */
void members_send(void *link, const Pb__Message *message);
