#include "proto/link_setup.h"

#include <nng/nng.h>
#include <nng/protocol/pair1/pair.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "proto/wire.h"

/* Time is counted in beats that this process was awake for, so that a process which was itself
 * stopped does not blame its peer. The limit has two to spare: a pause can begin just before a
 * beat is due, and the two ends do not beat together. */
enum { BEATS_PER_TIMEOUT = 10, SILENT_BEATS_LIMIT = BEATS_PER_TIMEOUT + 2 };

static const size_t max_message_bytes[LANE_COUNT] = {LINK_MAX_CONTROL_BYTES, LINK_MAX_BULK_BYTES};

struct unsent {
    struct unsent *next;
    nng_msg *packed;
    size_t bytes;
};

struct channel {
    struct link *link;
    nng_socket socket;
    char *url;
    nng_aio *sending, *receiving;
    struct unsent *first, *last; /* the first is the one being sent */
    size_t queued_bytes;
    bool connected, peer_left;
};

enum phase { PHASE_CONNECTING, PHASE_OPEN, PHASE_LEAVING, PHASE_ENDED };

struct link {
    struct link_config config;
    void *owner;
    atomic_int references;
    pthread_mutex_t delivering; /* taken before `lock`, so that a handler may send */
    pthread_mutex_t lock;       /* guards the rest */
    pthread_cond_t changed;
    enum phase phase;
    struct error why; /* the first reason to close */
    uint32_t silent_beats;
    struct channel channels[LANE_COUNT];
};

/* Locked. Phases only advance. */
static void enter(struct link *link, enum phase phase, const char *reason) {
    if (link->why.code == ST_OK)
        error_set(&link->why, ST_UNAVAILABLE, "%s", reason);
    if (phase > link->phase)
        link->phase = phase;
    pthread_cond_signal(&link->changed);
}

static void deliver(struct link *link, enum link_event_kind kind, Pb__Message *message) {
    struct link_event *event = xmalloc(sizeof *event);
    *event = (struct link_event){.kind = kind,
                                 .link = link,
                                 .message = message,
                                 .reason = kind == LINK_CLOSED ? link->why.text : NULL};
    pthread_mutex_lock(&link->delivering);
    link->config.on_event(link->config.context, event);
    pthread_mutex_unlock(&link->delivering);
}

void link_event_free(struct link_event *event) {
    if (event->kind == LINK_CLOSED)
        link_release(event->link);
    if (event->message)
        pb__message__free_unpacked(event->message, NULL);
    free(event);
}

/* Locked. */
static void send_first(struct channel *c) {
    nng_aio_set_msg(c->sending, c->first->packed);
    nng_send_aio(c->socket, c->sending);
}

static void on_sent(void *arg) {
    struct channel *c = arg;
    if (nng_aio_result(c->sending) != 0)
        return; /* the link is ending, and the message is still the queue's */
    pthread_mutex_lock(&c->link->lock);
    struct unsent *sent = c->first;
    c->first = sent->next;
    c->queued_bytes -= sent->bytes;
    free(sent);
    if (c->first && c->link->phase != PHASE_ENDED)
        send_first(c);
    pthread_mutex_unlock(&c->link->lock);
}

/* Locked. Takes the message, which is NULL if it could not be packed. */
static void enqueue(struct channel *c, nng_msg *packed) {
    if (!packed)
        enter(c->link, PHASE_ENDED, "no memory for a message");
    else if (c->queued_bytes + nng_msg_len(packed) > LINK_MAX_QUEUED_BYTES)
        enter(c->link, PHASE_ENDED, "the peer does not read its messages");
    if (c->link->phase != PHASE_OPEN) {
        nng_msg_free(packed);
        return;
    }
    struct unsent *item = xmalloc(sizeof *item);
    *item = (struct unsent){.packed = packed, .bytes = nng_msg_len(packed)};
    c->queued_bytes += item->bytes;
    *(c->first ? &c->last->next : &c->first) = item;
    c->last = item;
    if (c->first == item)
        send_first(c);
}

enum status link_send(struct link *link, const Pb__Message *message, struct error *err) {
    enum lane lane = message_lane(message);
    size_t bytes = pb__message__get_packed_size(message);
    if (bytes > max_message_bytes[lane])
        return error_set(err, ST_TOO_LARGE, "a '%s' message of %zu bytes is over the limit of %zu",
                         message_name(message), bytes, max_message_bytes[lane]);
    nng_msg *packed = wire_pack(&message->base);
    pthread_mutex_lock(&link->lock);
    enqueue(&link->channels[lane], packed);
    pthread_mutex_unlock(&link->lock);
    return ST_OK;
}

size_t link_queued_bytes(struct link *link, enum lane lane) {
    pthread_mutex_lock(&link->lock);
    size_t bytes = link->channels[lane].queued_bytes;
    pthread_mutex_unlock(&link->lock);
    return bytes;
}

void link_close(struct link *link, const char *reason) {
    Pb__Goodbye goodbye = PB__GOODBYE__INIT;
    goodbye.reason = (char *)reason;
    pthread_mutex_lock(&link->lock);
    for (int lane = 0; lane < LANE_COUNT && link->phase == PHASE_OPEN; lane++)
        enqueue(&link->channels[lane],
                wire_pack(&LINK_MESSAGE_OF(GOODBYE, goodbye, &goodbye)->base));
    enter(link, link->phase == PHASE_CONNECTING ? PHASE_ENDED : PHASE_LEAVING, reason);
    pthread_mutex_unlock(&link->lock);
}

/* Locked. */
static void note_goodbye(struct channel *c, const char *reason) {
    struct link *link = c->link;
    c->peer_left = true;
    bool both = link->channels[LANE_CONTROL].peer_left && link->channels[LANE_BULK].peer_left;
    enter(link, both ? PHASE_ENDED : link->phase, reason);
}

/* Does the link's own part, and says whether the message is one for the owner. */
static bool screen(struct channel *c, const Pb__Message *message) {
    struct link *link = c->link;
    struct error err;
    if (!message)
        link_close(link, "a message could not be unpacked");
    else if (message_check(message, link->config.peer, &err) != ST_OK)
        link_close(link, err.text);

    Pb__Message__BodyCase body = message ? message->body_case : PB__MESSAGE__BODY__NOT_SET;
    pthread_mutex_lock(&link->lock);
    bool open = link->phase == PHASE_OPEN;
    if (open)
        link->silent_beats = 0;
    if (body == PB__MESSAGE__BODY_GOODBYE)
        note_goodbye(c, message->goodbye->reason);
    pthread_mutex_unlock(&link->lock);
    return open && body != PB__MESSAGE__BODY__NOT_SET && body != PB__MESSAGE__BODY_HEARTBEAT &&
           body != PB__MESSAGE__BODY_GOODBYE;
}

static void on_received(void *arg) {
    struct channel *c = arg;
    if (nng_aio_result(c->receiving) != 0)
        return;
    Pb__Message *message = wire_unpack(&pb__message__descriptor, nng_aio_get_msg(c->receiving));
    if (screen(c, message))
        deliver(c->link, LINK_MESSAGE, message);
    else if (message)
        pb__message__free_unpacked(message, NULL);

    pthread_mutex_lock(&c->link->lock);
    if (c->link->phase != PHASE_ENDED)
        nng_recv_aio(c->socket, c->receiving);
    pthread_mutex_unlock(&c->link->lock);
}

static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *arg) {
    (void)pipe;
    struct channel *c = arg;
    /* A lane serves one connection. Without its file no second peer can come, and a router that
     * is killed leaves nothing behind. */
    if (event == NNG_PIPE_EV_ADD_POST && !c->link->config.peer.is_router)
        unlink(wire_path(c->url));
    pthread_mutex_lock(&c->link->lock);
    if (event == NNG_PIPE_EV_ADD_POST)
        c->connected = true;
    else
        enter(c->link, PHASE_ENDED, "the connection was lost");
    pthread_cond_signal(&c->link->changed);
    pthread_mutex_unlock(&c->link->lock);
}

static enum status open_channel(struct link *link, enum lane lane, struct error *err) {
    struct channel *c = &link->channels[lane];
    c->link = link;
    c->url = xstrdup(link->config.urls[lane]);
    if (nng_aio_alloc(&c->sending, on_sent, c) != 0 ||
        nng_aio_alloc(&c->receiving, on_received, c) != 0)
        return error_set(err, ST_NO_MEMORY, "no memory for a link");
    TRY(wire_open(nng_pair1_open, max_message_bytes[lane], &c->socket, err));
    nng_pipe_notify(c->socket, NNG_PIPE_EV_ADD_POST, on_pipe, c);
    nng_pipe_notify(c->socket, NNG_PIPE_EV_REM_POST, on_pipe, c);
    nng_listener listener;
    return link->config.peer.is_router ? wire_dial(c->socket, c->url, err)
                                       : wire_listen(c->socket, c->url, &listener, err);
}

/* No callback runs afterwards. Takes a channel that was only partly opened. */
static void close_channel(struct link *link, struct channel *c) {
    nng_close(c->socket);
    if (c->receiving) {
        nng_aio_stop(c->receiving);
        nng_aio_stop(c->sending);
    }
    nng_aio_free(c->receiving);
    nng_aio_free(c->sending);
    free(c->url);
    pthread_mutex_lock(&link->lock);
    while (c->first) {
        struct unsent *item = c->first;
        c->first = item->next;
        nng_msg_free(item->packed);
        free(item);
    }
    c->queued_bytes = 0;
    pthread_mutex_unlock(&link->lock);
}

static void close_channels(struct link *link) {
    for (int lane = 0; lane < LANE_COUNT; lane++)
        close_channel(link, &link->channels[lane]);
}

struct link *link_new(const struct link_config *config, struct error *err) {
    struct link *link = xcalloc(1, sizeof *link);
    link->config = *config;
    link->references = 1;
    pthread_mutex_init(&link->delivering, NULL);
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->changed, NULL);
    if (open_channel(link, LANE_CONTROL, err) == ST_OK &&
        open_channel(link, LANE_BULK, err) == ST_OK)
        return link;
    close_channels(link);
    link->config.hello = NULL;
    link_release(link);
    return NULL;
}

void link_release(struct link *link) {
    if (atomic_fetch_sub(&link->references, 1) > 1)
        return;
    if (link->config.hello)
        pb__hello__free_unpacked(link->config.hello, NULL);
    pthread_cond_destroy(&link->changed);
    pthread_mutex_destroy(&link->lock);
    pthread_mutex_destroy(&link->delivering);
    free(link);
}

static bool ready_to_open(const struct link *link) {
    return link->phase == PHASE_CONNECTING && link->channels[LANE_CONTROL].connected &&
           link->channels[LANE_BULK].connected;
}

/* Locked. Waits for one beat, or until the link can open or has ended. */
static void beat(struct link *link) {
    uint64_t interval = link->config.heartbeat_timeout_ms * NS_PER_MS / BEATS_PER_TIMEOUT;
    struct timespec until = clock_timespec(clock_ns() + interval);
    do {
        if (link->phase == PHASE_ENDED || ready_to_open(link))
            return;
    } while (pthread_cond_clockwait(&link->changed, &link->lock, CLOCK_MONOTONIC, &until) == 0);

    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    if (++link->silent_beats > SILENT_BEATS_LIMIT)
        enter(link, PHASE_ENDED, "no heartbeat within --heartbeat-timeout");
    else if (link->phase == PHASE_OPEN)
        enqueue(&link->channels[LANE_CONTROL],
                wire_pack(&LINK_MESSAGE_OF(HEARTBEAT, heartbeat, &heartbeat)->base));
}

static bool wait_for_peer(struct link *link) {
    pthread_mutex_lock(&link->lock);
    while (link->phase != PHASE_ENDED && !ready_to_open(link))
        beat(link);
    bool opened = link->phase != PHASE_ENDED;
    if (opened)
        link->phase = PHASE_OPEN;
    link->silent_beats = 0;
    pthread_mutex_unlock(&link->lock);
    return opened;
}

void link_run(struct link *link) {
    if (!wait_for_peer(link)) {
        close_channels(link);
        return;
    }
    deliver(link, LINK_OPENED, NULL);
    pthread_mutex_lock(&link->lock);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        nng_recv_aio(link->channels[lane].socket, link->channels[lane].receiving);
    while (link->phase != PHASE_ENDED)
        beat(link);
    pthread_mutex_unlock(&link->lock);
    close_channels(link);
    link->references++; /* the event's */
    deliver(link, LINK_CLOSED, NULL);
}

const Pb__Hello *link_hello(const struct link *link) {
    return link->config.hello;
}

void link_set_owner(struct link *link, void *owner) {
    link->owner = owner;
}

void *link_owner(const struct link *link) {
    return link->owner;
}
