#include <inttypes.h>

#include "lib/base/version.h"
#include "router/api/api.h"
#include "router/output/json_out.h"

int status_live(struct api *api, struct buf *out) {
    (void)api;
    buf_puts(out, "{\"status\":\"live\"}\n");
    return 200;
}

static int write_health(struct buf *out, int status, const char *word, const char *reason) {
    buf_printf(out, "{\"status\":\"%s\",\"reason\":\"%s\"}\n", word, reason);
    return status;
}

int status_health(struct api *api, struct buf *out) {
    const struct pool *pool = dispatch_pool(api->dispatch);
    bool needs_encoder = api->service.model->takes_pictures;
    if (api->stopping)
        return write_health(out, 503, "draining", "the router is shutting down");
    if (!pool_count_ready(pool, PB__ROLE__ROLE_WORKER))
        return write_health(out, 503, "unavailable", "no worker is ready");
    if (needs_encoder && !pool->row_width)
        return write_health(out, 503, "unavailable", "no encoder has joined yet");
    if (needs_encoder && !pool_count_ready(pool, PB__ROLE__ROLE_ENCODER))
        return write_health(out, 200, "degraded", "no encoder is ready, so only text is served");
    buf_puts(out, "{\"status\":\"healthy\"}\n");
    return 200;
}

uint32_t status_max_model_len(const struct api *api) {
    uint32_t of_workers = dispatch_pool(api->dispatch)->max_model_len;
    return of_workers ? of_workers : api->service.model->max_context;
}

int status_models(struct api *api, struct buf *out) {
    bool dummy = false;
    const struct member *member;
    TAILQ_FOREACH(member, &dispatch_pool(api->dispatch)->members, entry)
        dummy |= member->state != MEMBER_GONE && member->hello->dummy_weights;
    buf_puts(out, "{\"object\":\"list\",\"data\":[{\"id\":");
    json_out_string(out, api->service.name);
    buf_puts(out, ",\"root\":");
    json_out_string(out, api->service.root);
    buf_printf(out,
               ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"tessera\","
               "\"max_model_len\":%u,\"input_modalities\":[\"text\"%s],\"dummy_weights\":%s}]}\n",
               api->started, status_max_model_len(api),
               api->service.model->takes_pictures ? ",\"image\"" : "", dummy ? "true" : "false");
    return 200;
}

int status_metrics(struct api *api, struct buf *out) {
    struct gauges gauges = {.requests_open = api->n_calls,
                            .connections = http_server_connections(api->server),
                            .body_bytes = api->body_bytes + http_server_unsent_bytes(api->server)};
    dispatch_gauges(api->dispatch, &gauges);
    metrics_write(&api->metrics, &gauges, out);
    return 200;
}

int status_version(struct api *api, struct buf *out) {
    (void)api;
    buf_puts(out, "{\"version\":\"" TESSERA_VERSION "\"}\n");
    return 200;
}

int status_playground(struct api *api, struct buf *out) {
    buf_puts(out, api->web.page);
    return 200;
}

int status_openapi(struct api *api, struct buf *out) {
    buf_puts(out, api->web.openapi);
    return 200;
}
