#include "proto/link_setup.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"

/* Time is counted in beats that this process was awake for, so that a process which was itself
 * stopped does not blame its peer. The limit has two to spare: a pause can begin just before a
 * beat is due, and the two ends do not beat together. */
enum { BEATS_PER_TIMEOUT = 10, SILENT_BEATS_LIMIT = BEATS_PER_TIMEOUT + 2 };

enum { SMALL_FRAME_BYTES = 16 << 10 };

static const size_t max_message_bytes[LANE_COUNT] = {LINK_MAX_CONTROL_BYTES, LINK_MAX_BULK_BYTES};

/* One lane, with a thread for each direction. */
struct channel {
    struct link *link;
    struct wire *wire;
    size_t max_message_bytes;
    pthread_t reader, writer;
    pthread_cond_t queued;
    struct frame *first, *last; /* the first is the one being sent */
    size_t queued_bytes;
    uint32_t silent_beats;
    bool peer_left;
};

enum phase { PHASE_OPEN, PHASE_LEAVING, PHASE_ENDED };

struct link {
    struct link_config config;
    void *owner;
    atomic_int references;
    pthread_mutex_t delivering; /* taken before `lock`, so that a handler may send */
    pthread_mutex_t lock;       /* guards the rest */
    pthread_cond_t changed;
    enum phase phase;
    struct error why; /* the first reason to close */
    bool orderly;
    struct channel channels[LANE_COUNT];
};

/* Locked. Phases only advance. */
static void enter(struct link *link, enum phase phase, const char *reason) {
    if (link->why.code == ST_OK)
        error_set(&link->why, ST_UNAVAILABLE, "%s", reason);
    if (phase > link->phase)
        link->phase = phase;
    pthread_cond_broadcast(&link->changed);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        pthread_cond_signal(&link->channels[lane].queued);
}

static void end(struct link *link, const char *reason) {
    pthread_mutex_lock(&link->lock);
    enter(link, PHASE_ENDED, reason);
    pthread_mutex_unlock(&link->lock);
}

static void deliver(struct link *link, enum link_event_kind kind, Pb__Message *message) {
    struct link_event *event = xmalloc(sizeof *event);
    *event = (struct link_event){.kind = kind,
                                 .link = link,
                                 .message = message,
                                 .reason = kind == LINK_CLOSED ? link->why.text : NULL,
                                 .orderly = kind == LINK_CLOSED && link->orderly};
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
static void dequeue(struct channel *c) {
    struct frame *frame = c->first;
    c->first = frame->next;
    c->queued_bytes -= frame->size;
    free(frame);
}

static void *write_lane(void *arg) {
    struct channel *c = arg;
    struct link *link = c->link;
    pthread_mutex_lock(&link->lock);
    while (link->phase != PHASE_ENDED || (c->first && c->first->begun)) {
        const struct frame *frame = c->first;
        if (!frame) {
            pthread_cond_wait(&c->queued, &link->lock);
            continue;
        }
        pthread_mutex_unlock(&link->lock);
        struct error err;
        if (wire_write(c->wire, frame, &err) != ST_OK)
            end(link, err.text);
        pthread_mutex_lock(&link->lock);
        dequeue(c);
    }
    while (c->first)
        dequeue(c);
    pthread_mutex_unlock(&link->lock);
    return NULL;
}

/* Locked. Takes the frame, which is NULL if it could not be packed. */
static void enqueue(struct channel *c, struct frame *frame) {
    if (!frame)
        enter(c->link, PHASE_ENDED, "no memory for a message");
    else if (c->queued_bytes + frame->size > LINK_MAX_QUEUED_BYTES)
        enter(c->link, PHASE_ENDED, "the peer does not read its messages");
    if (!frame || c->link->phase != PHASE_OPEN) {
        free(frame);
        return;
    }
    /* A request or a token need not wait for the writer to wake. */
    if (!c->first && frame->size <= SMALL_FRAME_BYTES)
        wire_begin(c->wire, frame);
    c->queued_bytes += frame->size;
    *(c->first ? &c->last->next : &c->first) = frame;
    c->last = frame;
    pthread_cond_signal(&c->queued);
}

enum status link_send(struct link *link, const Pb__Message *message, struct error *err) {
    enum lane lane = message_lane(message);
    size_t bytes = pb__message__get_packed_size(message);
    if (bytes > max_message_bytes[lane])
        return error_set(err, ST_TOO_LARGE, "a '%s' message of %zu bytes is over the limit of %zu",
                         message_name(message), bytes, max_message_bytes[lane]);
    struct frame *frame = wire_pack(&message->base);
    pthread_mutex_lock(&link->lock);
    enqueue(&link->channels[lane], frame);
    pthread_mutex_unlock(&link->lock);
    return ST_OK;
}

size_t link_queued_bytes(struct link *link, enum lane lane) {
    pthread_mutex_lock(&link->lock);
    size_t bytes = link->channels[lane].queued_bytes;
    pthread_mutex_unlock(&link->lock);
    return bytes;
}

/* Locked. */
static void close_for(struct link *link, enum phase phase, const Pb__Goodbye *goodbye) {
    if (link->why.code == ST_OK)
        link->orderly = !goodbye->failed;
    enter(link, phase, goodbye->reason);
}

static void say_goodbye(struct link *link, const char *reason, bool failed) {
    Pb__Goodbye goodbye = PB__GOODBYE__INIT;
    goodbye.reason = (char *)reason;
    goodbye.failed = failed;
    pthread_mutex_lock(&link->lock);
    for (int lane = 0; lane < LANE_COUNT && link->phase == PHASE_OPEN; lane++)
        enqueue(&link->channels[lane],
                wire_pack(&LINK_MESSAGE_OF(GOODBYE, goodbye, &goodbye)->base));
    close_for(link, PHASE_LEAVING, &goodbye);
    pthread_mutex_unlock(&link->lock);
}

void link_close(struct link *link, const char *reason) {
    say_goodbye(link, reason, false);
}

void link_fail(struct link *link, const char *reason) {
    say_goodbye(link, reason, true);
}

/* Locked. */
static void note_goodbye(struct channel *c, const Pb__Goodbye *goodbye) {
    struct link *link = c->link;
    c->peer_left = true;
    bool both = link->channels[LANE_CONTROL].peer_left && link->channels[LANE_BULK].peer_left;
    close_for(link, both ? PHASE_ENDED : link->phase, goodbye);
}

/* Does the link's own part, and says whether the message is one for the owner. */
static bool screen(struct channel *c, const Pb__Message *message) {
    struct link *link = c->link;
    struct error err;
    if (message_check(message, link->config.peer, &err) != ST_OK)
        link_fail(link, err.text);

    Pb__Message__BodyCase body = message->body_case;
    pthread_mutex_lock(&link->lock);
    bool open = link->phase == PHASE_OPEN;
    if (body == PB__MESSAGE__BODY_GOODBYE)
        note_goodbye(c, message->goodbye);
    pthread_mutex_unlock(&link->lock);
    return open && body != PB__MESSAGE__BODY__NOT_SET && body != PB__MESSAGE__BODY_HEARTBEAT &&
           body != PB__MESSAGE__BODY_GOODBYE;
}

static void *read_lane(void *arg) {
    struct channel *c = arg;
    for (bool open = true; open;) {
        struct error err;
        Pb__Message *message =
            wire_receive(c->wire, &pb__message__descriptor, c->max_message_bytes, &err);
        open = message || err.code == ST_INVALID;
        if (!message)
            (open ? link_fail : end)(c->link, err.text);
        else if (screen(c, message))
            deliver(c->link, LINK_MESSAGE, message);
        else
            pb__message__free_unpacked(message, NULL);
    }
    return NULL;
}

struct link *link_new(const struct link_config *config) {
    struct link *link = xcalloc(1, sizeof *link);
    link->config = *config;
    link->references = 1;
    pthread_mutex_init(&link->delivering, NULL);
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->changed, NULL);
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        struct channel *c = &link->channels[lane];
        c->link = link;
        c->max_message_bytes = max_message_bytes[lane];
        pthread_cond_init(&c->queued, NULL);
        c->wire = config->wires[lane];
        c->wire->deadline_ns = WIRE_NO_DEADLINE;
    }
    return link;
}

void link_release(struct link *link) {
    if (atomic_fetch_sub(&link->references, 1) > 1)
        return;
    if (link->config.hello)
        pb__hello__free_unpacked(link->config.hello, NULL);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        pthread_cond_destroy(&link->channels[lane].queued);
    pthread_cond_destroy(&link->changed);
    pthread_mutex_destroy(&link->lock);
    pthread_mutex_destroy(&link->delivering);
    free(link);
}

/* Locked. Each lane has its own heartbeats, since a firewall can forget an idle one, and any byte
 * counts as one, since a large message can take long. */
static void beat(struct channel *c) {
    struct link *link = c->link;
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    if (atomic_exchange(&c->wire->heard, false) && link->phase == PHASE_OPEN)
        c->silent_beats = 0;
    if (++c->silent_beats > SILENT_BEATS_LIMIT)
        enter(link, PHASE_ENDED, "no heartbeat within --heartbeat-timeout");
    else if (link->phase == PHASE_OPEN && !c->first)
        enqueue(c, wire_pack(&LINK_MESSAGE_OF(HEARTBEAT, heartbeat, &heartbeat)->base));
}

static void beat_until_ended(struct link *link) {
    uint64_t interval = MAX(link->config.heartbeat_timeout_ms, 1) * NS_PER_MS / BEATS_PER_TIMEOUT;
    pthread_mutex_lock(&link->lock);
    while (link->phase != PHASE_ENDED) {
        struct timespec until = clock_timespec(clock_ns() + interval);
        while (link->phase != PHASE_ENDED &&
               pthread_cond_clockwait(&link->changed, &link->lock, CLOCK_MONOTONIC, &until) == 0)
            continue;
        for (int lane = 0; lane < LANE_COUNT; lane++)
            beat(&link->channels[lane]);
    }
    pthread_mutex_unlock(&link->lock);
}

const char *link_run(struct link *link) {
    deliver(link, LINK_OPENED, NULL);
    for (struct channel *c = link->channels; c < link->channels + LANE_COUNT; c++) {
        c->reader = thread_start(read_lane, c);
        c->writer = thread_start(write_lane, c);
    }
    beat_until_ended(link);
    for (struct channel *c = link->channels; c < link->channels + LANE_COUNT; c++) {
        wire_interrupt(c->wire);
        pthread_join(c->reader, NULL);
        pthread_join(c->writer, NULL);
        wire_free(c->wire);
    }
    link->references++; /* the event's */
    deliver(link, LINK_CLOSED, NULL);
    return link->why.text;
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
