#include "proto/dialer.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "proto/handshake.h"
#include "proto/link_setup.h"

enum { REDIAL_MS = 50, LONGEST_TCP_REDIAL_MS = 400, REFUSED_REDIAL_MS = 5000, RESOLVE_MS = 2000 };

/* One IP address or socket file of a name. */
struct target {
    LIST_ENTRY(target) entry;
    struct name *name;
    struct address address;
    char *url;
    pthread_t thread;
    struct wire *wires[LANE_COUNT]; /* until the link has them */
    struct link *link;
    uint64_t incarnation; /* of the router that it has claimed, or 0 */
    bool refused;         /* at its last try */
    bool retired;         /* the name no longer has it; a link that is open stays so */
    bool finished;
};

/* One entry of --router. */
struct name {
    struct dialer *dialer;
    const struct address *address;
    pthread_t thread;
    LIST_HEAD(, target) targets;
};

struct dialer {
    struct dialer_config config;
    pthread_mutex_t lock; /* guards the rest, with the targets */
    pthread_cond_t changed;
    bool stopping;
    struct name names[MAX_ADDRESSES];
};

/* Locked. */
static void rest(struct dialer *d, uint64_t ms) {
    struct timespec until = clock_timespec(clock_ns() + ms * NS_PER_MS);
    while (!d->stopping &&
           pthread_cond_clockwait(&d->changed, &d->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
}

/* ---- One address ---- */

/* Locked. Whether a target has this router, or any router for 0. */
static bool is_claimed(const struct dialer *d, uint64_t incarnation) {
    for (size_t i = 0; i < d->config.names->count; i++) {
        const struct target *t;
        LIST_FOREACH(t, &d->names[i].targets, entry) {
            if (t->incarnation && (!incarnation || t->incarnation == incarnation))
                return true;
        }
    }
    return false;
}

/* One try at a link. */
struct attempt {
    struct target *target;
    uint64_t incarnation;
    bool is_duplicate; /* another address has led to the same router */
    uint32_t heartbeat_timeout_ms;
};

static enum status check_new(struct attempt *a, bool claim, struct error *err) {
    struct dialer *d = a->target->name->dialer;
    pthread_mutex_lock(&d->lock);
    a->is_duplicate = a->incarnation && is_claimed(d, a->incarnation);
    if (claim && !a->is_duplicate)
        a->target->incarnation = a->incarnation;
    pthread_mutex_unlock(&d->lock);
    return a->is_duplicate ? error_set(err, ST_BUSY, "it is joined at another address") : ST_OK;
}

static Pb__Welcome *open_lane(struct attempt *a, enum lane lane, const Pb__Hello *hello,
                              struct error *err) {
    const struct target *t = a->target;
    struct handshake h = {.wire = t->wires[lane],
                          .credentials = t->name->dialer->config.credentials,
                          .address = t->name->address};
    if (wire_dial(h.wire, &t->address, err) != ST_OK ||
        handshake_await(&h, &a->incarnation, err) != ST_OK ||
        (lane == LANE_CONTROL && check_new(a, false, err) != ST_OK))
        return NULL;
    return handshake_ask(&h, hello, err);
}

static enum status open_lanes(struct attempt *a, struct error *err) {
    Pb__Hello hello = *a->target->name->dialer->config.hello;
    Pb__Welcome *first = open_lane(a, LANE_CONTROL, &hello, err), *second = NULL;
    if (!first)
        return err->code;
    a->incarnation = first->incarnation;
    a->heartbeat_timeout_ms = first->heartbeat_timeout_ms;
    hello.ticket = first->ticket;
    if (check_new(a, true, err) == ST_OK)
        second = open_lane(a, LANE_BULK, &hello, err);
    pb__welcome__free_unpacked(first, NULL);
    if (!second)
        return err->code;
    pb__welcome__free_unpacked(second, NULL);
    return ST_OK;
}

/* Locked, but for the link's life. */
static void run_link(const struct attempt *a) {
    struct target *t = a->target;
    struct dialer *d = t->name->dialer;
    t->refused = false;
    t->link =
        link_new(&(struct link_config){.peer = {.role = d->config.hello->role, .is_router = true},
                                       .wires = {t->wires[LANE_CONTROL], t->wires[LANE_BULK]},
                                       .heartbeat_timeout_ms = a->heartbeat_timeout_ms,
                                       .on_event = d->config.on_event,
                                       .context = d->config.context});
    t->wires[LANE_CONTROL] = t->wires[LANE_BULK] = NULL;
    pthread_mutex_unlock(&d->lock);
    log_info("joined %s as %s", t->url, d->config.hello->id);
    const char *reason = link_run(t->link);
    log_info("left %s: %s", t->url, reason);
    pthread_mutex_lock(&d->lock);
    link_release(t->link);
    t->link = NULL;
}

/* Locked, but while it waits. ST_OK once a link has come and gone. */
static enum status try_link(struct attempt *a, struct error *err) {
    struct target *t = a->target;
    struct dialer *d = t->name->dialer;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        t->wires[lane] = wire_new(clock_ns() + HANDSHAKE_TIMEOUT_MS * NS_PER_MS);
    pthread_mutex_unlock(&d->lock);
    enum status status = open_lanes(a, err);
    pthread_mutex_lock(&d->lock);
    if (status == ST_OK && !d->stopping)
        run_link(a);
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        wire_free(t->wires[lane]);
        t->wires[lane] = NULL;
    }
    if (t->incarnation)
        pthread_cond_broadcast(&d->changed);
    t->incarnation = 0;
    t->refused = status == ST_INVALID;
    return status;
}

/* Locked. Routers often listen on only one of IPv4 and IPv6, so either can speak for a name. */
static bool name_refuses(const struct name *name) {
    size_t all[2] = {0}, refused[2] = {0};
    const struct target *t;
    LIST_FOREACH(t, &name->targets, entry) {
        bool is_v6 = strchr(t->address.host, ':');
        all[is_v6] += !t->retired;
        refused[is_v6] += !t->retired && t->refused;
    }
    return (all[0] && refused[0] == all[0]) || (all[1] && refused[1] == all[1]);
}

/* Locked. */
static bool all_refuse(const struct dialer *d) {
    for (size_t i = 0; i < d->config.names->count; i++)
        if (!name_refuses(&d->names[i]))
            return false;
    return !is_claimed(d, 0);
}

/* Locked. A reason is logged when it is new. */
static void report(const struct target *t, struct error *why, struct error *last) {
    const struct dialer *d = t->name->dialer;
    error_prefix(why, t->refused ? "turned away by %s" : "waiting for the router at %s", t->url);
    if (t->refused && all_refuse(d))
        d->config.on_refusal(d->config.context, why);
    else if (strcmp(why->text, last->text) != 0)
        log_write(t->refused ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO, "%s", why->text);
    *last = *why;
}

static void *run_target(void *arg) {
    struct target *t = arg;
    struct dialer *d = t->name->dialer;
    uint64_t longest = t->address.transport == TRANSPORT_IPC ? REDIAL_MS : LONGEST_TCP_REDIAL_MS;
    uint64_t delay = REDIAL_MS;
    struct error last = {0};
    pthread_mutex_lock(&d->lock);
    while (!d->stopping && !t->retired) {
        struct attempt a = {.target = t};
        struct error err;
        if (try_link(&a, &err) == ST_OK) {
            last = (struct error){0};
            delay = REDIAL_MS;
        } else if (!a.is_duplicate && !d->stopping) {
            report(t, &err, &last);
        }
        while (a.is_duplicate && is_claimed(d, a.incarnation) && !d->stopping && !t->retired)
            pthread_cond_wait(&d->changed, &d->lock);
        rest(d, t->refused ? REFUSED_REDIAL_MS : delay);
        delay = MIN(2 * delay, longest);
    }
    t->finished = true;
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

/* ---- One name ---- */

/* Locked. */
static void remove_finished(struct name *name) {
    for (struct target *t = LIST_FIRST(&name->targets), *next; t; t = next) {
        next = LIST_NEXT(t, entry);
        if (!t->finished)
            continue;
        pthread_join(t->thread, NULL);
        LIST_REMOVE(t, entry);
        free(t->url);
        free(t);
    }
}

/* Locked. */
static void follow(struct name *name, const struct addresses *found) {
    struct target *t;
    LIST_FOREACH(t, &name->targets, entry) {
        t->retired = true;
    }
    for (const struct address *a = found->items; a < found->items + found->count; a++) {
        t = LIST_FIRST(&name->targets);
        while (t && strcmp(t->address.host, a->host) != 0)
            t = LIST_NEXT(t, entry);
        if (!t) {
            t = xmalloc(sizeof *t);
            *t = (struct target){.name = name, .address = *a, .url = address_url(a)};
            LIST_INSERT_HEAD(&name->targets, t, entry);
            t->thread = thread_start(run_target, t);
        }
        t->retired = false;
    }
    pthread_cond_broadcast(&name->dialer->changed);
}

/* While a name cannot be resolved, it keeps the addresses that it had. */
static void *run_name(void *arg) {
    struct name *name = arg;
    struct dialer *d = name->dialer;
    bool told = false;
    pthread_mutex_lock(&d->lock);
    while (!d->stopping) {
        pthread_mutex_unlock(&d->lock);
        struct addresses found;
        struct error err;
        bool resolved = address_resolve(name->address, &found, &err) == ST_OK;
        if (!resolved && !told)
            log_warning("%s", err.text);
        told = !resolved;
        pthread_mutex_lock(&d->lock);
        remove_finished(name);
        if (resolved)
            follow(name, &found);
        rest(d, RESOLVE_MS);
    }
    for (remove_finished(name); !LIST_EMPTY(&name->targets); remove_finished(name))
        pthread_cond_wait(&d->changed, &d->lock);
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

struct dialer *dialer_start(const struct dialer_config *config) {
    struct dialer *d = xcalloc(1, sizeof *d);
    d->config = *config;
    pthread_mutex_init(&d->lock, NULL);
    pthread_cond_init(&d->changed, NULL);
    for (size_t i = 0; i < config->names->count; i++) {
        d->names[i].dialer = d;
        d->names[i].address = &config->names->items[i];
        d->names[i].thread = thread_start(run_name, &d->names[i]);
    }
    return d;
}

void dialer_stop(struct dialer *d, const char *reason, bool orderly) {
    pthread_mutex_lock(&d->lock);
    d->stopping = true;
    for (size_t i = 0; i < d->config.names->count; i++) {
        struct target *t;
        LIST_FOREACH(t, &d->names[i].targets, entry) {
            if (t->link)
                (orderly ? link_close : link_fail)(t->link, reason);
            for (int lane = 0; lane < LANE_COUNT; lane++)
                if (t->wires[lane])
                    wire_interrupt(t->wires[lane]);
        }
    }
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
}

void dialer_free(struct dialer *d) {
    for (size_t i = 0; i < d->config.names->count; i++)
        pthread_join(d->names[i].thread, NULL);
    pthread_cond_destroy(&d->changed);
    pthread_mutex_destroy(&d->lock);
    free(d);
}
