#include "proto/listener.h"

#include <inttypes.h>
#include <openssl/crypto.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "lib/base/buf.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "lib/base/utf8.h"
#include "proto/handshake.h"
#include "proto/link_setup.h"

enum {
    MAX_LINKS = 1024,
    MAX_STRANGERS = 64, /* at each address */
    MAX_NAME_BYTES = 255,
    ACCEPT_RETRY_MS = 100,
    COMPLAINTS_PER_SECOND = 5,
};

/* One address, and the thread that accepts there. */
struct door {
    struct listener *listener;
    const struct address *address;
    nng_stream_listener *socket;
    struct wire *next; /* the connection that it waits for */
    pthread_t thread;
    size_t n_strangers;
};

/* A connection and its thread. It is a stranger until it is admitted. A control lane then waits
 * for the bulk lane that shows its ticket, and runs their link. */
struct caller {
    TAILQ_ENTRY(caller) entry;
    struct door *door;
    struct wire *wires[LANE_COUNT]; /* its own first */
    bool admitted;
    uint8_t ticket[NONCE_BYTES];
    struct link *link;
};

struct listener {
    struct listener_config config;
    struct addresses addresses;
    struct credentials credentials;
    char *url;
    uint64_t incarnation;
    struct door doors[MAX_ADDRESSES];
    size_t n_doors;
    pthread_mutex_t admitting; /* one call of config.admit at a time; taken before `lock` */
    pthread_mutex_t lock;      /* guards the rest, the callers, and the doors' last fields */
    pthread_cond_t changed;
    TAILQ_HEAD(, caller) callers; /* oldest first */
    size_t n_links;
    uint64_t complaints, complaints_second;
    bool closing;
};

/* Anyone who can reach the port can cause these, so they must not fill the log. */
static void complain(struct listener *l, const struct wire *wire, const struct error *err) {
    uint64_t second = clock_ns() / NS_PER_S;
    pthread_mutex_lock(&l->lock);
    l->complaints = second == l->complaints_second ? l->complaints + 1 : 1;
    l->complaints_second = second;
    bool allowed = l->complaints <= COMPLAINTS_PER_SECOND;
    pthread_mutex_unlock(&l->lock);
    char *peer = wire_peer(wire);
    /* One that says nothing is a port check, or a member that already knows this router. */
    log_write(allowed && wire->heard ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG,
              "turned away a caller from %s: %s", peer, err->text);
    free(peer);
}

static enum status check_hello(const Pb__Hello *hello, struct error *err) {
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
    return ST_OK;
}

static enum status admit(struct caller *c, const Pb__Hello *hello, struct error *err) {
    struct listener *l = c->door->listener;
    TRY(check_hello(hello, err));
    pthread_mutex_lock(&l->admitting);
    enum status status = l->config.admit(l->config.context, hello, err);
    pthread_mutex_unlock(&l->admitting);
    TRY(status);

    pthread_mutex_lock(&l->lock);
    c->admitted = l->n_links < MAX_LINKS;
    if (c->admitted) {
        handshake_random(c->ticket, sizeof c->ticket);
        c->door->n_strangers--;
        l->n_links++;
        pthread_cond_broadcast(&l->changed);
    }
    pthread_mutex_unlock(&l->lock);
    return c->admitted ? ST_OK
                       : error_set(err, ST_BUSY, "the router already has %d members", MAX_LINKS);
}

static Pb__Welcome welcome_for(const struct listener *l, const Pb__Hello *hello) {
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.protocol = MIN(hello->protocol, PROTOCOL_NEWEST);
    welcome.incarnation = l->incarnation;
    welcome.heartbeat_timeout_ms = (uint32_t)(l->config.heartbeat_timeout * 1000);
    return welcome;
}

static void refuse(struct handshake *h, const Pb__Hello *hello, struct error *why) {
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.refusal = why->text;
    welcome.retry = why->code == ST_BUSY;
    log_warning("turned away %s: %s", hello->id, why->text);
    handshake_answer(h, &welcome, &(struct error){0}); /* a member that misses it asks again */
    wire_linger(h->wire);
}

/* Takes the Hello if it returns a link. */
static struct link *await_bulk_lane(struct caller *c, Pb__Hello *hello, uint32_t heartbeat_ms) {
    struct listener *l = c->door->listener;
    struct timespec until = clock_timespec(c->wires[LANE_CONTROL]->deadline_ns);
    pthread_mutex_lock(&l->lock);
    while (!c->wires[LANE_BULK] && !l->closing &&
           pthread_cond_clockwait(&l->changed, &l->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
    if (c->wires[LANE_BULK] && !l->closing) {
        c->link = link_new(&(struct link_config){.peer = {.role = hello->role},
                                                 .wires = {c->wires[0], c->wires[1]},
                                                 .heartbeat_timeout_ms = heartbeat_ms,
                                                 .hello = hello,
                                                 .on_event = l->config.on_event,
                                                 .context = l->config.context});
        c->wires[LANE_CONTROL] = c->wires[LANE_BULK] = NULL;
    }
    pthread_mutex_unlock(&l->lock);
    return c->link;
}

static void serve_control_lane(struct caller *c, struct handshake *h, Pb__Hello *hello) {
    Pb__Welcome welcome = welcome_for(c->door->listener, hello);
    welcome.ticket = (ProtobufCBinaryData){sizeof c->ticket, c->ticket};
    struct error err;
    if (admit(c, hello, &err) != ST_OK)
        refuse(h, hello, &err);
    else if (handshake_answer(h, &welcome, &err) == ST_OK &&
             await_bulk_lane(c, hello, welcome.heartbeat_timeout_ms))
        link_run(c->link);
}

/* Locked. A ticket is good once, and only at the address where it was given. */
static struct caller *ticket_holder(const struct door *door, ProtobufCBinaryData ticket) {
    struct caller *c;
    TAILQ_FOREACH(c, &door->listener->callers, entry) {
        if (c->door == door && c->admitted && !c->link && !c->wires[LANE_BULK] &&
            ticket.len == sizeof c->ticket &&
            CRYPTO_memcmp(ticket.data, c->ticket, ticket.len) == 0)
            return c;
    }
    return NULL;
}

static void serve_bulk_lane(struct caller *c, struct handshake *h, const Pb__Hello *hello) {
    struct listener *l = c->door->listener;
    Pb__Welcome welcome = welcome_for(l, hello);
    struct error err;
    pthread_mutex_lock(&l->lock);
    bool known = ticket_holder(c->door, hello->ticket);
    pthread_mutex_unlock(&l->lock);
    if (!known) {
        error_set(&err, ST_BUSY, "the ticket is old, used or from another router");
        refuse(h, hello, &err);
    } else if (handshake_answer(h, &welcome, &err) == ST_OK) {
        pthread_mutex_lock(&l->lock);
        struct caller *holder = ticket_holder(c->door, hello->ticket); /* it may have gone */
        if (holder) {
            holder->wires[LANE_BULK] = h->wire;
            c->wires[LANE_CONTROL] = NULL;
            pthread_cond_broadcast(&l->changed);
        }
        pthread_mutex_unlock(&l->lock);
    }
}

static void dismiss(struct caller *c) {
    struct listener *l = c->door->listener;
    pthread_mutex_lock(&l->lock);
    TAILQ_REMOVE(&l->callers, c, entry);
    *(c->admitted ? &l->n_links : &c->door->n_strangers) -= 1;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        wire_free(c->wires[lane]);
    if (c->link)
        link_release(c->link);
    free(c);
    pthread_cond_broadcast(&l->changed);
    pthread_mutex_unlock(&l->lock);
}

static void *run_caller(void *arg) {
    struct caller *c = arg;
    struct listener *l = c->door->listener;
    struct handshake h = {.wire = c->wires[LANE_CONTROL],
                          .credentials = &l->credentials,
                          .address = c->door->address};
    struct error err;
    Pb__Hello *hello = handshake_challenge(&h, l->incarnation, &err);
    if (!hello) {
        complain(l, h.wire, &err);
        if (err.code != ST_UNAVAILABLE)
            wire_linger(h.wire);
    } else if (hello->ticket.len) {
        serve_bulk_lane(c, &h, hello);
    } else {
        serve_control_lane(c, &h, hello);
    }
    if (hello && !c->link)
        pb__hello__free_unpacked(hello, NULL);
    OPENSSL_thread_stop(); /* nobody joins this thread, and the process may end before it does */
    dismiss(c);
    return NULL;
}

/* Locked. The oldest stranger gives way, so that idle connections keep no member out. */
static void make_room(struct door *door) {
    struct listener *l = door->listener;
    while (door->n_strangers == MAX_STRANGERS) {
        struct caller *c = TAILQ_FIRST(&l->callers);
        while (c->door != door || c->admitted)
            c = TAILQ_NEXT(c, entry);
        if (c->wires[LANE_CONTROL])
            wire_interrupt(c->wires[LANE_CONTROL]);
        pthread_cond_wait(&l->changed, &l->lock);
    }
}

/* Locked. */
static void start_caller(struct door *door, struct wire *wire) {
    make_room(door);
    wire->deadline_ns = clock_ns() + HANDSHAKE_TIMEOUT_MS * NS_PER_MS;
    struct caller *c = xmalloc(sizeof *c);
    *c = (struct caller){.door = door, .wires = {wire}};
    TAILQ_INSERT_TAIL(&door->listener->callers, c, entry);
    door->n_strangers++;
    pthread_detach(thread_start(run_caller, c));
}

static void *run_door(void *arg) {
    struct door *door = arg;
    struct listener *l = door->listener;
    pthread_mutex_lock(&l->lock);
    while (!l->closing) {
        struct wire *wire = door->next = wire_new(WIRE_NO_DEADLINE);
        pthread_mutex_unlock(&l->lock);
        struct error err;
        enum status status = wire_accept(wire, door->socket, &err);
        pthread_mutex_lock(&l->lock);
        door->next = NULL;
        if (status == ST_OK) {
            start_caller(door, wire);
            continue;
        }
        wire_free(wire);
        if (l->closing)
            break;
        log_warning("%s", err.text);
        struct timespec until = clock_timespec(clock_ns() + ACCEPT_RETRY_MS * NS_PER_MS);
        pthread_cond_clockwait(&l->changed, &l->lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&l->lock);
    return NULL;
}

static enum status open_doors(struct listener *l, struct error *err) {
    TRY(addresses_parse(l->config.url, true, &l->addresses, err));
    TRY(credentials_load(&l->credentials, &l->config.join, &l->addresses, true, err));
    for (; l->n_doors < l->addresses.count; l->n_doors++) {
        struct address *address = &l->addresses.items[l->n_doors];
        struct door *door = &l->doors[l->n_doors];
        *door =
            (struct door){.listener = l, .address = address, .socket = wire_listen(address, err)};
        if (!door->socket)
            return err->code;
    }
    return ST_OK;
}

static void listener_free(struct listener *l) {
    for (size_t i = 0; i < l->n_doors; i++)
        nng_stream_listener_free(l->doors[i].socket);
    credentials_fini(&l->credentials);
    pthread_cond_destroy(&l->changed);
    pthread_mutex_destroy(&l->lock);
    pthread_mutex_destroy(&l->admitting);
    free(l->url);
    free(l);
}

struct listener *listener_open(const struct listener_config *config, struct error *err) {
    struct listener *l = xcalloc(1, sizeof *l);
    l->config = *config;
    handshake_random(&l->incarnation, sizeof l->incarnation);
    pthread_mutex_init(&l->admitting, NULL);
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->changed, NULL);
    TAILQ_INIT(&l->callers);
    if (open_doors(l, err) != ST_OK) {
        listener_free(l);
        return NULL;
    }
    struct buf urls = {0};
    for (size_t i = 0; i < l->n_doors; i++) {
        char *url = address_url(l->doors[i].address);
        buf_printf(&urls, "%s%s", i ? "," : "", url);
        free(url);
        l->doors[i].thread = thread_start(run_door, &l->doors[i]);
    }
    l->url = buf_take(&urls);
    return l;
}

const char *listener_url(const struct listener *l) {
    return l->url;
}

/* The addresses are given up first, so that the next router can take them meanwhile. */
static void close_doors(struct listener *l) {
    pthread_mutex_lock(&l->lock);
    l->closing = true;
    for (size_t i = 0; i < l->n_doors; i++)
        if (l->doors[i].next)
            wire_interrupt(l->doors[i].next);
    pthread_cond_broadcast(&l->changed);
    pthread_mutex_unlock(&l->lock);
    for (size_t i = 0; i < l->n_doors; i++) {
        pthread_join(l->doors[i].thread, NULL);
        nng_stream_listener_free(l->doors[i].socket);
        l->doors[i].socket = NULL;
    }
}

void listener_close(struct listener *l) {
    if (!l)
        return;
    close_doors(l);
    pthread_mutex_lock(&l->lock);
    struct caller *c;
    TAILQ_FOREACH(c, &l->callers, entry) {
        if (c->link)
            link_close(c->link, "the router is stopping");
        else if (c->wires[LANE_CONTROL])
            wire_interrupt(c->wires[LANE_CONTROL]);
    }
    while (!TAILQ_EMPTY(&l->callers))
        pthread_cond_wait(&l->changed, &l->lock);
    pthread_mutex_unlock(&l->lock);
    listener_free(l);
}
