#include "proto/listener.h"

#include <inttypes.h>
#include <nng/nng.h>
#include <nng/supplemental/util/platform.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "lib/base/utf8.h"
#include "proto/link_setup.h"
#include "proto/wire.h"

enum { MAX_LINKS = 1024, MAX_NAME_BYTES = 255, ACCEPT_RETRY_MS = 100 };

/* A link and the thread that runs it. */
struct guest {
    LIST_ENTRY(guest) entry;
    struct listener *listener;
    struct link *link;
};

struct listener {
    struct listener_config config;
    char *url;
    uint64_t incarnation;
    uint32_t next_lane;
    nng_stream_listener *door;
    struct wire caller;
    atomic_bool closing;
    pthread_t thread;
    pthread_mutex_t lock; /* guards the guests */
    pthread_cond_t guest_left;
    LIST_HEAD(, guest) guests;
    size_t n_guests;
};

static void add_guest(struct listener *l, struct guest *guest) {
    pthread_mutex_lock(&l->lock);
    LIST_INSERT_HEAD(&l->guests, guest, entry);
    l->n_guests++;
    pthread_mutex_unlock(&l->lock);
}

static void *run_guest(void *arg) {
    struct guest *guest = arg;
    struct listener *l = guest->listener;
    link_run(guest->link);
    pthread_mutex_lock(&l->lock);
    LIST_REMOVE(guest, entry);
    l->n_guests--;
    link_release(guest->link);
    free(guest);
    pthread_cond_signal(&l->guest_left);
    pthread_mutex_unlock(&l->lock);
    return NULL;
}

static enum status check_hello(struct listener *l, const Pb__Hello *hello, struct error *err) {
    if (hello->protocol < PROTOCOL_OLDEST || hello->oldest_protocol > PROTOCOL_NEWEST)
        return error_set(err, ST_INVALID,
                         "the member speaks protocols %" PRIu32 " to %" PRIu32
                         " and the router %d to %d",
                         hello->oldest_protocol, hello->protocol, PROTOCOL_OLDEST, PROTOCOL_NEWEST);
    if (hello->role != PB__ROLE__ROLE_ENCODER && hello->role != PB__ROLE__ROLE_WORKER)
        return error_set(err, ST_INVALID, "the router knows no role %d", (int)hello->role);
    const char *names[] = {hello->id, hello->host, hello->version, hello->device};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        size_t len = strlen(names[i]);
        if (len > MAX_NAME_BYTES || utf8_valid_prefix(names[i], len) != len)
            return error_set(
                err, ST_INVALID,
                "a member's id, host, version and device are UTF-8 of at most %d bytes",
                MAX_NAME_BYTES);
    }
    pthread_mutex_lock(&l->lock);
    bool full = l->n_guests == MAX_LINKS;
    pthread_mutex_unlock(&l->lock);
    if (full)
        return error_set(err, ST_BUSY, "the router already has %d members", MAX_LINKS);
    return l->config.admit(l->config.context, hello, err);
}

/* On success the link has taken the Hello. */
static enum status start_link(struct listener *l, Pb__Hello *hello, const Pb__Welcome *welcome,
                              struct error *err) {
    struct link_config config = {.peer = {.role = hello->role},
                                 .urls = {welcome->control_url, welcome->bulk_url},
                                 .heartbeat_timeout_ms = welcome->heartbeat_timeout_ms,
                                 .hello = hello,
                                 .on_event = l->config.on_event,
                                 .context = l->config.context};
    struct link *link = link_new(&config, err);
    if (!link)
        return err->code;
    struct guest *guest = xmalloc(sizeof *guest);
    *guest = (struct guest){.listener = l, .link = link};
    add_guest(l, guest);
    pthread_detach(thread_start(run_guest, guest));
    return ST_OK;
}

static void answer(struct listener *l, Pb__Hello *hello) {
    char *control = xasprintf("%s.%08" PRIx32 "c", l->url, l->next_lane);
    char *bulk = xasprintf("%s.%08" PRIx32 "b", l->url, l->next_lane++);
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.protocol = MIN(hello->protocol, PROTOCOL_NEWEST);
    welcome.control_url = control;
    welcome.bulk_url = bulk;
    welcome.incarnation = l->incarnation;
    welcome.heartbeat_timeout_ms = (uint32_t)(l->config.heartbeat_timeout * 1000);

    struct error err;
    if (check_hello(l, hello, &err) != ST_OK || start_link(l, hello, &welcome, &err) != ST_OK) {
        log_warning("turned away %s: %s", hello->id, err.text);
        pb__hello__free_unpacked(hello, NULL);
        pb__welcome__init(&welcome);
        welcome.refusal = err.text;
    }
    struct error missed;
    wire_send(&l->caller, &welcome.base, &missed); /* a member that misses it asks again */
    free(control);
    free(bulk);
}

/* Ends when the caller hangs up, since it could lose the answer if we did so first. */
static void serve_caller(struct listener *l) {
    struct error err;
    Pb__Hello *hello;
    while ((hello = wire_receive(&l->caller, &pb__hello__descriptor, WIRE_MAX_JOIN_BYTES, &err)))
        answer(l, hello);
    if (err.code != ST_UNAVAILABLE)
        log_warning("something that is no member wrote to %s: %s", l->url, err.text);
    wire_hang_up(&l->caller);
}

static void *run_listener(void *arg) {
    struct listener *l = arg;
    while (!l->closing) {
        struct error err;
        if (wire_accept(&l->caller, l->door, &err) == ST_OK) {
            serve_caller(l);
        } else if (!l->closing) {
            log_warning("%s", err.text);
            nng_msleep(ACCEPT_RETRY_MS);
        }
    }
    return NULL;
}

struct listener *listener_open(const struct listener_config *config, struct error *err) {
    char *url = wire_router_url(config->url, err);
    nng_stream_listener *door = url ? wire_listen(url, err) : NULL;
    if (!door) {
        free(url);
        return NULL;
    }
    struct listener *l = xcalloc(1, sizeof *l);
    l->config = *config;
    l->url = url;
    wire_init(&l->caller, WIRE_JOIN_TIMEOUT_MS / 2);
    l->door = door;
    l->incarnation = (uint64_t)nng_random() << 32 | nng_random();
    /* So that a member with the Welcome of an earlier router cannot dial another's lanes. */
    l->next_lane = nng_random();
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->guest_left, NULL);
    l->thread = thread_start(run_listener, l);
    return l;
}

const char *listener_url(const struct listener *l) {
    return l->url;
}

void listener_close(struct listener *l) {
    if (!l)
        return;
    l->closing = true;
    wire_interrupt(&l->caller);
    pthread_join(l->thread, NULL);
    wire_fini(&l->caller);
    nng_stream_listener_free(l->door);
    pthread_mutex_lock(&l->lock);
    for (struct guest *guest = LIST_FIRST(&l->guests); guest; guest = LIST_NEXT(guest, entry))
        link_close(guest->link, "the router is stopping");
    while (l->n_guests)
        pthread_cond_wait(&l->guest_left, &l->lock);
    pthread_mutex_unlock(&l->lock);
    pthread_cond_destroy(&l->guest_left);
    pthread_mutex_destroy(&l->lock);
    free(l->url);
    free(l);
}
