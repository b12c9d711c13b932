#include "proto/listener.h"

#include <inttypes.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/rep.h>
#include <nng/protocol/reqrep0/req.h>
#include <nng/supplemental/util/platform.h>
#include <pthread.h>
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

enum { MAX_LINKS = 1024, MAX_NAME_BYTES = 255, QUIET_MS = 1000 };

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
    nng_socket socket;
    nng_listener door;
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
    wire_send(l->socket, &welcome.base); /* a member that misses it asks again */
    free(control);
    free(bulk);
}

/* nng 1.5 stops accepting for good when a peer hangs up during the handshake, and tells nobody.
 * So after a quiet spell we knock with an empty message, and listen anew if nothing arrives. */
static int receive_after_knocking(struct listener *l, nng_msg **packed) {
    struct error err;
    nng_socket visitor;
    Pb__Hello knock = PB__HELLO__INIT;
    if (wire_open(nng_req0_open, WIRE_MAX_JOIN_BYTES, &visitor, &err) != ST_OK)
        return NNG_ETIMEDOUT;
    nng_socket_set_ms(visitor, NNG_OPT_SENDTIMEO, QUIET_MS);
    if (wire_dial(visitor, l->url, &err) == ST_OK)
        wire_send(visitor, &knock.base);
    int code = nng_recvmsg(l->socket, packed, 0);
    nng_close(visitor);
    if (code == NNG_ETIMEDOUT) {
        nng_listener_close(l->door);
        if (wire_listen(l->socket, l->url, &l->door, &err) != ST_OK)
            log_warning("no member can join: %s", err.text);
    }
    return code;
}

static void take_request(struct listener *l, nng_msg *packed) {
    if (nng_msg_len(packed) == 0) {
        nng_msg_free(packed);
        return;
    }
    Pb__Hello *hello = wire_unpack(&pb__hello__descriptor, packed);
    if (hello)
        answer(l, hello);
    else
        log_warning("something that is no member wrote to %s", l->url);
}

static void *run_listener(void *arg) {
    struct listener *l = arg;
    nng_socket_set_ms(l->socket, NNG_OPT_RECVTIMEO, QUIET_MS);
    for (int code = 0; code != NNG_ECLOSED;) {
        nng_msg *packed;
        code = nng_recvmsg(l->socket, &packed, 0);
        if (code == NNG_ETIMEDOUT)
            code = receive_after_knocking(l, &packed);
        if (code == 0)
            take_request(l, packed);
    }
    return NULL;
}

struct listener *listener_open(const struct listener_config *config, struct error *err) {
    char *url = wire_router_url(config->url, err);
    nng_socket socket = NNG_SOCKET_INITIALIZER;
    nng_listener door;
    if (!url || wire_open(nng_rep0_open, WIRE_MAX_JOIN_BYTES, &socket, err) != ST_OK ||
        wire_listen(socket, url, &door, err) != ST_OK) {
        nng_close(socket);
        free(url);
        return NULL;
    }
    struct listener *l = xcalloc(1, sizeof *l);
    l->config = *config;
    l->url = url;
    l->socket = socket;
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
    nng_close(l->socket);
    pthread_join(l->thread, NULL);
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
