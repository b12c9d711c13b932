#include "proto/member.h"

#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "lib/base/version.h"
#include "proto/link_setup.h"
#include "proto/wire.h"

enum {
    REDIAL_MS = 50,
    POLL_US = 10, /* the kernel adds its timer slack of 50 */
};

struct member {
    char *url, *made_id;
    char host[HOST_NAME_MAX + 1];
    Pb__Hello hello;
    struct mailbox *events;
    struct mail stop, turned_away; /* each is posted once */
    pthread_t dialer, signal_watcher;
    struct error refusal; /* the dialer's until it is joined */

    /* The caller's view, which follows the events it has taken. */
    struct link *open_link;
    bool draining;

    pthread_mutex_t lock; /* guards the dialer's view */
    struct link *dialed_link;
    bool leaving;
};

/* A signal handler may post a semaphore and little else; a thread does the rest. */
static sem_t signalled;

static void start_draining(int number) {
    (void)number;
    sem_post(&signalled);
}

static void exit_at_once(int number) {
    (void)number;
    _exit(0);
}

static void handle_signals(void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
}

static void *watch_signals(void *arg) {
    struct member *m = arg;
    while (sem_wait(&signalled) != 0 && errno == EINTR)
        continue;
    mailbox_post(m->events, &m->stop);
    return NULL;
}

static void post_event(void *context, struct link_event *event) {
    struct member *m = context;
    mailbox_post(m->events, &event->mail);
}

static Pb__Welcome *say_hello(const struct member *m, struct error *err) {
    struct wire wire;
    Pb__Welcome *welcome = NULL;
    wire_init(&wire, WIRE_JOIN_TIMEOUT_MS);
    if (wire_dial(&wire, m->url, err) == ST_OK && wire_send(&wire, &m->hello.base, err) == ST_OK)
        welcome = wire_receive(&wire, &pb__welcome__descriptor, WIRE_MAX_JOIN_BYTES, err);
    wire_fini(&wire);
    return welcome;
}

/* NULL on failure; ST_INVALID means that trying again is of no use. */
static struct link *join(struct member *m, struct error *err) {
    Pb__Welcome *welcome = say_hello(m, err);
    if (!welcome)
        return NULL;
    struct link *link = NULL;
    if (*welcome->refusal)
        error_set(err, ST_INVALID, "the router turned this member away: %s", welcome->refusal);
    else
        link = link_new(&(struct link_config){.peer = {.role = m->hello.role, .is_router = true},
                                              .urls = {welcome->control_url, welcome->bulk_url},
                                              .heartbeat_timeout_ms = welcome->heartbeat_timeout_ms,
                                              .on_event = post_event,
                                              .context = m},
                        err);
    pb__welcome__free_unpacked(welcome, NULL);
    return link;
}

/* Lets member_leave close the link. False once the member is leaving. */
static bool publish(struct member *m, struct link *link) {
    pthread_mutex_lock(&m->lock);
    m->dialed_link = link;
    bool staying = !m->leaving;
    pthread_mutex_unlock(&m->lock);
    return staying;
}

static void *dial(void *arg) {
    struct member *m = arg;
    bool told = false;
    do {
        struct error err;
        struct link *link = join(m, &err);
        if (link) {
            if (!publish(m, link))
                link_close(link, "the member is leaving");
            link_run(link);
            publish(m, NULL);
            link_release(link);
        } else if (err.code == ST_INVALID) {
            m->refusal = err;
            mailbox_post(m->events, &m->turned_away);
            break;
        } else if (!told) {
            log_info("waiting for the router: %s", err.text);
        }
        told = !link;
        if (publish(m, NULL))
            usleep(REDIAL_MS * 1000);
    } while (publish(m, NULL));
    return NULL;
}

enum status member_prepare(const char *url, struct error *err) {
    handle_signals(exit_at_once);
    /* Left alone, malloc hands the buffers of tiles and rows back to the kernel, and faulting
     * them in again costs as much as the transfer. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    char *checked = wire_router_url(url, err);
    enum status status = checked ? ST_OK : err->code;
    free(checked);
    return status;
}

static void complete_hello(struct member *m) {
    Pb__Hello *hello = &m->hello;
    gethostname(m->host, sizeof m->host - 1);
    hello->protocol = PROTOCOL_NEWEST;
    hello->oldest_protocol = PROTOCOL_OLDEST;
    hello->host = m->host;
    hello->pid = (uint32_t)getpid();
    hello->version = TESSERA_VERSION;
    if (!hello->id)
        hello->id = m->made_id =
            xasprintf("%s-%s-%d", hello->role == PB__ROLE__ROLE_ENCODER ? "encoder" : "worker",
                      m->host, getpid());
}

struct member *member_start(const char *url, const Pb__Hello *hello, struct error *err) {
    char *checked = wire_router_url(url, err);
    if (!checked)
        return NULL;
    struct member *m = xcalloc(1, sizeof *m);
    m->url = checked;
    m->hello = *hello;
    complete_hello(m);
    m->events = mailbox_new();
    pthread_mutex_init(&m->lock, NULL);

    sem_init(&signalled, 0, 0);
    handle_signals(start_draining);
    m->signal_watcher = thread_start(watch_signals, m);
    m->dialer = thread_start(dial, m);
    return m;
}

static void send_to_routers(struct member *m, const Pb__Message *message) {
    struct error err;
    if (m->open_link)
        link_send(m->open_link, message, &err); /* far below the size limit */
}

static void announce_draining(struct member *m) {
    Pb__Draining draining = PB__DRAINING__INIT;
    send_to_routers(m, LINK_MESSAGE_OF(DRAINING, draining, &draining));
}

static bool is_event(const struct member *m, const struct mail *mail) {
    return mail != &m->stop && mail != &m->turned_away;
}

struct link_event *member_next(struct member *m, uint64_t deadline_ns) {
    struct mail *mail = mailbox_take(m->events, deadline_ns);
    if (!mail)
        return NULL;
    if (!is_event(m, mail)) {
        if (mail == &m->stop)
            log_info("draining");
        m->draining = true;
        announce_draining(m);
        return NULL;
    }
    struct link_event *event = (struct link_event *)mail;
    if (event->kind == LINK_OPENED) {
        log_info("joined %s as %s", m->url, m->hello.id);
        m->open_link = event->link;
        if (m->draining)
            announce_draining(m);
    } else if (event->kind == LINK_CLOSED) {
        log_warning("lost the router: %s", event->reason);
        m->open_link = NULL;
    }
    return event;
}

struct link_event *member_next_unless(struct member *m, uint64_t deadline_ns, bool (*done)(void *),
                                      void *context) {
    if (!done)
        return member_next(m, deadline_ns);
    for (uint64_t now; (now = clock_ns()) < deadline_ns && !done(context);) {
        struct link_event *event = member_next(m, MIN(deadline_ns, now + POLL_US * NS_PER_US));
        if (event)
            return event;
    }
    return member_next(m, 0);
}

bool member_draining(const struct member *m) {
    return m->draining;
}

void member_send_load(struct member *m, const Pb__Load *load) {
    send_to_routers(m, LINK_MESSAGE_OF(LOAD, load, (Pb__Load *)load));
}

enum status member_leave(struct member *m, enum status outcome, struct error *err) {
    pthread_mutex_lock(&m->lock);
    m->leaving = true;
    if (m->dialed_link)
        link_close(m->dialed_link, outcome == ST_OK ? "drained" : err->text);
    pthread_mutex_unlock(&m->lock);
    sem_post(&signalled);
    pthread_join(m->signal_watcher, NULL);
    pthread_join(m->dialer, NULL);

    for (struct mail *mail; (mail = mailbox_take(m->events, 0));)
        if (is_event(m, mail))
            link_event_free((struct link_event *)mail);
    if (outcome == ST_OK && m->refusal.code != ST_OK)
        outcome = error_set(err, m->refusal.code, "%s", m->refusal.text);
    mailbox_free(m->events);
    pthread_mutex_destroy(&m->lock);
    free(m->made_id);
    free(m->url);
    free(m);
    return outcome;
}
