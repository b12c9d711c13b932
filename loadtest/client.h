/* client.h: many chat requests at once to one server, over libcurl. Connections are kept between
 * requests. One thread, after curl_global_init. */
#pragma once

#include "loadtest/reply.h"
#include "loadtest/settings.h"

struct client;

/* The caller fills in `request`, and in `reply` what reply.h asks for. */
struct exchange {
    size_t number;
    struct request request;
    struct reply reply;
};

struct client *client_new(const struct settings *s); /* borrows the settings */
void client_free(struct client *c);                  /* with nothing in flight */

/* Asks /v1/models, and waits. The caller frees the name; NULL on failure. */
char *client_first_model(struct client *c, struct error *err);
/* Asks /metrics, and waits. The caller frees the text; NULL if the server has none. */
char *client_metrics(struct client *c);

/* Starts a request. The exchange is borrowed until client_finished returns it. */
void client_send(struct client *c, struct exchange *e);
/* Waits up to that long for the network, then moves every request along. */
void client_work(struct client *c, int wait_ms);
/* An exchange that has ended, well or badly; NULL if there is none. */
struct exchange *client_finished(struct client *c);
