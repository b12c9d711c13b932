#include "deploy/router_client.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

struct router_client router_client_open(const char *url, const char *api_key, double timeout) {
    size_t len = strlen(url);
    while (len > 0 && url[len - 1] == '/')
        len--;
    /* OpenAI's clients put /v1 in the base URL. */
    char *base = xmemdup(url, len >= 3 && memcmp(url + len - 3, "/v1", 3) == 0 ? len - 3 : len);
    return (struct router_client){base, http_new(base, api_key, timeout)};
}

void router_client_close(struct router_client *client) {
    if (client->http)
        http_free(client->http);
    free(client->base);
    *client = (struct router_client){0};
}

enum status router_client_call(const struct router_client *client, const char *route,
                               const json_t *body, json_t **reply, struct error *err) {
    char *url = xasprintf("%s%s", client->base, route);
    enum status status = body ? http_post_json(client->http, url, body, reply, err)
                              : http_get_json(client->http, url, reply, err);
    if (status == ST_OK && http_status(client->http) != 200) {
        const char *message =
            json_string_value(json_object_get(json_object_get(*reply, "error"), "message"));
        message = message ? message : json_string_value(json_object_get(*reply, "detail"));
        status = error_set(err, ST_INVALID, "HTTP status %ld: %s", http_status(client->http),
                           message ? message : "no reason given");
    }
    if (status != ST_OK)
        error_prefix(err, "%s", url);
    free(url);
    return status;
}

json_t *router_client_decision_model(const struct router_client *client) {
    json_t *list = NULL;
    router_client_call(client, "/v1/systemone/models", NULL, &list, &(struct error){0});
    json_t *model = json_incref(json_array_get(json_object_get(list, "data"), 0));
    json_decref(list);
    return model;
}

bool json_says(const json_t *object, const char *key, const char *value) {
    const char *text = json_string_value(json_object_get(object, key));
    return text && strcmp(text, value) == 0;
}
