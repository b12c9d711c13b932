#include "router/runtime/members.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "proto/listener.h"
#include "router/runtime/inbox.h"

struct members {
    struct dispatch *dispatch;
    struct metrics *metrics;
    const char *fingerprint;
    char *weights;      /* the first member's; only admit uses it */
    bool deterministic; /* likewise */
    uint32_t row_width;
    struct inbox *events;
    struct listener *listener;
};

/* They hold for the router's life, since its cache outlives the members that filled it. */
static enum status agree_on_weights(struct members *m, const Pb__Hello *hello, struct error *err) {
    if (!m->weights) {
        m->weights = xstrdup(hello->weights);
        m->deterministic = hello->deterministic;
    }
    if ((bool)hello->deterministic != m->deterministic)
        return error_set(err, ST_INVALID,
                         "this %s runs %s --deterministic, unlike the router's first member; to "
                         "change that, restart the router",
                         pool_role_name(hello->role), hello->deterministic ? "with" : "without");
    if (strcmp(hello->weights, m->weights) == 0)
        return ST_OK;
    return error_set(err, ST_INVALID,
                     "this %s's weights, --load-format or image processor settings differ from "
                     "those of the router's first member; to change them, restart the router",
                     pool_role_name(hello->role));
}

static enum status admit(void *context, const Pb__Hello *hello, struct error *err) {
    struct members *m = context;
    enum status status = pool_check_hello(hello, m->fingerprint, m->row_width, err);
    if (status == ST_OK)
        status = agree_on_weights(m, hello, err);
    m->metrics->members_refused += status != ST_OK;
    return status;
}

static void post(void *context, struct link_event *event) {
    const struct members *m = context;
    inbox_post(m->events, &event->mail);
}

static void receive(void *context, struct mail *mail) {
    const struct members *m = context;
    struct link_event *event = (struct link_event *)mail;
    struct link *link = event->link;
    const Pb__Hello *hello = link_hello(link);
    struct member *member = link_owner(link);
    switch (event->kind) {
    case LINK_OPENED:
        log_info("%s %s joined: pid %u on %s, %s", pool_role_name(hello->role), hello->id,
                 hello->pid, hello->host, hello->device);
        link_set_owner(link, dispatch_join(m->dispatch, hello, link, clock_ns()));
        break;
    case LINK_MESSAGE:
        dispatch_receive(m->dispatch, member, event->message, clock_ns());
        break;
    case LINK_CLOSED:
        log_write(event->orderly ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING, "%s %s left: %s",
                  pool_role_name(hello->role), hello->id, event->reason);
        dispatch_leave(m->dispatch, member, event->reason, !event->orderly, clock_ns());
        break;
    }
    link_event_free(event);
}

struct members *members_open(struct http_server *loop, struct dispatch *dispatch,
                             const struct common_options *options, const char *fingerprint,
                             uint32_t row_width, struct error *err) {
    struct members *m = xmalloc(sizeof *m);
    *m = (struct members){.dispatch = dispatch,
                          .metrics = dispatch_pool(dispatch)->metrics,
                          .fingerprint = fingerprint,
                          .row_width = row_width};
    m->events = inbox_new(loop, receive, m);
    struct listener_config config = {.url = options->router,
                                     .heartbeat_timeout = options->heartbeat_timeout,
                                     .admit = admit,
                                     .on_event = post,
                                     .context = m,
                                     .join = options->join};
    m->listener = listener_open(&config, err);
    if (m->listener)
        return m;
    members_close(m);
    return NULL;
}

const char *members_url(const struct members *m) {
    return listener_url(m->listener);
}

void members_close(struct members *m) {
    if (!m)
        return;
    listener_close(m->listener);
    inbox_free(m->events);
    free(m->weights);
    free(m);
}

void members_send(void *link, const Pb__Message *message) {
    struct error err;
    if (link_send(link, message, &err) != ST_OK)
        link_close(link, err.text);
}
