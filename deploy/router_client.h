/* router_client.h: JSON calls to a router that the user named by URL. Main thread. */
#pragma once

#include <stdbool.h>

#include "deploy/http.h"

struct router_client {
    char *base;
    struct http *http;
};

/* The URL may end in a slash or in /v1. `api_key` may be NULL. */
struct router_client router_client_open(const char *url, const char *api_key, double timeout);
void router_client_close(struct router_client *client);
/* A POST, or with no body a GET. A refusal fails with the router's own words. The caller releases
 * *reply, after a failure too. */
enum status router_client_call(const struct router_client *client, const char *route,
                               const json_t *body, json_t **reply, struct error *err);
/* Its entry in /v1/systemone/models, which the caller releases; NULL if there is none. */
json_t *router_client_decision_model(const struct router_client *client);

/* Whether the object has this string under this key. */
bool json_says(const json_t *object, const char *key, const char *value);
