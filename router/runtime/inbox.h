/* inbox.h: a mailbox that the event loop reads. Any thread may post. */
#pragma once

#include "lib/base/mailbox.h"
#include "router/http/server.h"

struct inbox;

/* `receive` runs on the server's loop, and owns the mail. */
struct inbox *inbox_new(struct http_server *loop, void (*receive)(void *context, struct mail *mail),
                        void *context);
void inbox_post(struct inbox *in, struct mail *mail);
/* Once the loop has stopped and nobody posts: delivers what is left, then frees the inbox. */
void inbox_free(struct inbox *in);
