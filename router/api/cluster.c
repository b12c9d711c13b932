/* The routes under /v1/cluster: who the members are, and taking one out of its pool. */
#include <string.h>

#include "lib/base/log.h"
#include "router/api/api.h"
#include "router/output/json_out.h"

enum { MAX_ORDER_BYTES = 4096 }; /* it is parsed on the loop */

static const char *state_name(const struct member *member) {
    if (member->state == MEMBER_SET_ASIDE && pool_is_idle(member))
        return "drained";
    if (member->state == MEMBER_GONE)
        return "gone";
    return member->state == MEMBER_READY ? "ready" : "draining";
}

static void write_text_field(struct buf *out, const char *key, const char *text) {
    buf_printf(out, ",\"%s\":", key);
    json_out_string(out, text);
}

/* Those with this id, or with NULL all. */
static int write_members(const struct api *api, const char *id, struct buf *out) {
    buf_puts(out, "{\"members\":[");
    const struct member *member;
    TAILQ_FOREACH(member, &dispatch_pool(api->dispatch)->members, entry) {
        const Pb__Hello *hello = member->hello;
        if (id && (member->state == MEMBER_GONE || strcmp(hello->id, id) != 0))
            continue;
        json_out_comma(out);
        buf_printf(out, "{\"role\":\"%s\"", pool_role_name(hello->role));
        write_text_field(out, "id", hello->id);
        write_text_field(out, "host", hello->host);
        buf_printf(out, ",\"pid\":%u,\"state\":\"%s\",\"running\":%u", hello->pid,
                   state_name(member), member->running);
        write_text_field(out, "version", hello->version);
        write_text_field(out, "device", hello->device);
        write_text_field(out, "last_exit_reason", member->last_exit);
        buf_putc(out, '}');
    }
    buf_puts(out, "]}\n");
    return 200;
}

int cluster_list(struct api *api, struct buf *out) {
    return write_members(api, NULL, out);
}

static enum status obey(struct api *api, const json_t *order, bool undo, struct buf *out,
                        struct error *err) {
    struct fields f = {.object = order, .err = err};
    fields_require(&f, "id");
    const char *id = fields_string(&f, "id", "");
    TRY(err->code);
    if (!dispatch_drain(api->dispatch, id, undo))
        return error_set(err, ST_NOT_FOUND, "no member has the id '%.200s'", id);
    log_info("%s was told to %s", id, undo ? "resume" : "drain");
    write_members(api, id, out);
    return ST_OK;
}

static enum status read_and_obey(struct api *api, const struct http_request *http, bool undo,
                                 struct buf *out, struct error *err) {
    if (http->body_len > MAX_ORDER_BYTES)
        return error_set(err, ST_TOO_LARGE, "the request body is larger than %d bytes",
                         MAX_ORDER_BYTES);
    const struct router_options *o = api->service.options;
    json_t *order;
    TRY(json_body_parse("the request body", http->body, http->body_len,
                        (struct json_limits){o->max_json_depth, o->max_json_values}, &order, err));
    enum status status = obey(api, order, undo, out, err);
    json_decref(order);
    return status;
}

enum status cluster_drain(struct api *api, const struct http_request *http, struct buf *out,
                          struct error *err) {
    return read_and_obey(api, http, false, out, err);
}

enum status cluster_resume(struct api *api, const struct http_request *http, struct buf *out,
                           struct error *err) {
    return read_and_obey(api, http, true, out, err);
}
