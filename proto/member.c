#include "proto/member.h"

#include <limits.h>
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/notify.h"
#include "lib/base/thread.h"
#include "lib/base/version.h"
#include "proto/dialer.h"
#include "proto/handshake.h"
#include "proto/member_pages.h"

enum {
    POLL_US = 25,
    TICK_MS = 100,
    LOAD_EVERY_MS = 50, /* for a router that has no part in the steps */
    LEAST_DEFAULT_PATIENCE_S = 5,
    LAST_WORDS_S = 2,
};

struct member {
    struct addresses names;
    struct credentials credentials;
    uint64_t drain_ns, patience_ns, tick_ns;
    char *made_id, *made_weights, host[HOST_NAME_MAX + 1];
    Pb__Hello hello;
    struct admin *admin;
    struct dialer *dialer; /* NULL until it joins */
    struct mailbox *events;

    pthread_t watcher;
    member_progress *progress;
    const void *device;
    atomic_uint turns;
    atomic_bool closing;

    /* The caller's view, which follows the events it has taken. */
    bool draining, leaving;

    /* Links and the watcher change these, so that a long step delays no news of them. */
    pthread_mutex_t lock;
    struct member_status status;
    struct link **links; /* status.routers of them */
    size_t links_capacity;
    const struct link *holder;
    uint64_t load_sent_at;
    struct error refusal;
};

/* ---- Telling the routers. All but the handlers run locked. ---- */

static void broadcast(const struct member *m, const Pb__Message *message) {
    struct error err;
    for (size_t i = 0; i < m->status.routers; i++)
        link_send(m->links[i], message, &err); /* far below the size limit */
}

static void send_load(const struct member *m, struct link *link) {
    Pb__Load load = m->status.load;
    if (m->holder)
        load.hold = m->holder == link ? PB__HOLDER__HOLD_YOURS : PB__HOLDER__HOLD_OTHERS;
    struct error err;
    link_send(link, LINK_MESSAGE_OF(LOAD, load, &load), &err);
}

static void announce_load(struct member *m) {
    for (size_t i = 0; i < m->status.routers; i++)
        send_load(m, m->links[i]);
    m->load_sent_at = clock_ns();
}

static void announce_draining(const struct member *m) {
    Pb__Draining draining = PB__DRAINING__INIT;
    draining.staying = !m->status.leaving;
    broadcast(m, LINK_MESSAGE_OF(DRAINING, draining, &draining));
}

static void announce_change(struct member *m) {
    /* An event with no link. It goes first, to be ahead of the work that Resumed brings. */
    mailbox_post(m->events, xcalloc(1, sizeof(struct link_event)));
    Pb__Resumed resumed = PB__RESUMED__INIT;
    if (m->status.leaving || m->status.drained)
        announce_draining(m);
    else
        broadcast(m, LINK_MESSAGE_OF(RESUMED, resumed, &resumed));
}

static void add_link(struct member *m, struct link *link) {
    m->links = xgrow((void *)m->links, &m->links_capacity, m->status.routers + 1, sizeof *m->links);
    m->links[m->status.routers++] = link;
    send_load(m, link);
    if (m->status.leaving || m->status.drained)
        announce_draining(m);
}

static void hold(struct member *m, const struct link *link, bool held) {
    if (!m->holder || m->holder == link)
        m->holder = held ? link : NULL;
    announce_load(m);
}

static void remove_link(struct member *m, const struct link *link) {
    size_t at = 0;
    while (m->links[at] != link)
        at++;
    m->links[at] = m->links[--m->status.routers];
    if (m->holder == link)
        hold(m, link, false);
}

/* False for a message that is the engine's. */
static bool obey(struct member *m, const struct link *link, const Pb__Message *message) {
    if (message->body_case == PB__MESSAGE__BODY_HOLD) {
        hold(m, link, message->hold->held);
    } else if (message->body_case == PB__MESSAGE__BODY_DRAIN) {
        m->status.drained = !message->drain->undo;
        announce_change(m);
    } else {
        return false;
    }
    return true;
}

static void on_event(void *context, struct link_event *event) {
    struct member *m = context;
    pthread_mutex_lock(&m->lock);
    if (event->kind == LINK_OPENED)
        add_link(m, event->link);
    if (event->kind == LINK_CLOSED)
        remove_link(m, event->link);
    if (event->message && obey(m, event->link, event->message))
        link_event_free(event);
    else
        mailbox_post(m->events, &event->mail);
    pthread_mutex_unlock(&m->lock);
}

static void on_refusal(void *context, const struct error *why) {
    struct member *m = context;
    pthread_mutex_lock(&m->lock);
    m->refusal = *why;
    m->status.leaving = true;
    announce_change(m);
    pthread_mutex_unlock(&m->lock);
}

static struct member_status status_of(struct member *m) {
    pthread_mutex_lock(&m->lock);
    struct member_status status = m->status;
    pthread_mutex_unlock(&m->lock);
    return status;
}

static void on_page(void *context, const char *path, struct admin_page *page) {
    struct member_status status = status_of(context);
    member_page(&status, path, page);
}

static void take_load(struct member *m, const Pb__Load *load, bool must_send) {
    pthread_mutex_lock(&m->lock);
    const Pb__Load *last = &m->status.load;
    bool matters = load->running != last->running || load->waiting != last->waiting ||
                   clock_ns() - m->load_sent_at >= LOAD_EVERY_MS * NS_PER_MS;
    m->status.load = *load;
    if (must_send || (matters && m->status.routers > 1))
        announce_load(m);
    pthread_mutex_unlock(&m->lock);
}

void member_send_load(struct member *m, const Pb__Load *load) {
    take_load(m, load, true);
}

void member_note_load(struct member *m, const Pb__Load *load) {
    take_load(m, load, false);
}

/* ---- The watcher: signals, the time for draining, and the engine's progress ---- */

/* A signal handler may post a semaphore and little else; the watcher does the rest. */
static sem_t signalled;

static void wake_watcher(int number) {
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

static void start_leaving(struct member *m) {
    pthread_mutex_lock(&m->lock);
    m->status.leaving = true;
    announce_change(m);
    pthread_mutex_unlock(&m->lock);
    notify_stopping("stopping");
}

/* The engine cannot be unwound, and whatever holds it may hold this thread too: hence the alarm. */
static _Noreturn void give_up(struct member *m) {
    static const char reason[] = "the engine made no progress within --progress-timeout";
    alarm(2 * LAST_WORDS_S);
    dialer_stop(m->dialer, reason, false);
    log_error("%s", reason);
    for (uint64_t end = clock_ns() + LAST_WORDS_S * NS_PER_S;
         status_of(m).routers && clock_ns() < end;)
        usleep(1000);
    _exit(1);
}

/* Time is counted in ticks that this process was awake for, so that being stopped is no fault. */
struct vigil {
    uint32_t turns, progress;
    uint64_t still_ns;
    const char *condition;
};

static void tick(struct member *m, struct vigil *v) {
    uint32_t turns = m->turns, progress = m->progress ? m->progress(m->device) : v->progress + 1;
    v->still_ns = turns == v->turns && progress == v->progress ? v->still_ns + m->tick_ns : 0;
    v->turns = turns;
    v->progress = progress;
    if (v->still_ns == 0)
        notify_alive();
    else if (v->still_ns > m->patience_ns)
        give_up(m);

    struct member_status status = status_of(m);
    const char *condition = member_condition(&status);
    if (condition != v->condition)
        notify_status(condition);
    v->condition = condition;
}

static void *watch(void *arg) {
    struct member *m = arg;
    struct vigil vigil = {0};
    bool signal_seen = false;
    uint64_t drain_ends = UINT64_MAX;
    while (!m->closing) {
        struct timespec until = clock_timespec(clock_ns() + m->tick_ns);
        if (sem_clockwait(&signalled, CLOCK_MONOTONIC, &until) != 0) {
            tick(m, &vigil);
        } else if (!m->closing && !signal_seen) {
            signal_seen = true;
            drain_ends = clock_ns() + m->drain_ns;
            start_leaving(m);
        }
        if (clock_ns() >= drain_ends) {
            drain_ends = UINT64_MAX;
            dialer_stop(m->dialer, "--drain-timeout has passed", true);
        }
    }
    return NULL;
}

/* ---- The engine's side ---- */

static enum status set_up(struct member *m, const struct common_options *common,
                          const struct member_options *options, struct error *err) {
    TRY(addresses_parse(common->router, false, &m->names, err));
    TRY(credentials_load(&m->credentials, &common->join, &m->names, false, err));
    if (!options->admin_port)
        return ST_OK;
    m->admin = admin_open(options->admin_host, (uint16_t)options->admin_port, on_page, m, err);
    return m->admin ? ST_OK : err->code;
}

struct member *member_open(const struct common_options *common,
                           const struct member_options *options, struct error *err) {
    handle_signals(exit_at_once);
    /* Left alone, malloc hands the buffers of tiles and rows back to the kernel, and faulting
     * them in again costs as much as the transfer. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);

    double patience = options->progress_timeout > 0
                          ? options->progress_timeout
                          : MAX(2 * common->heartbeat_timeout, LEAST_DEFAULT_PATIENCE_S);
    struct member *m = xcalloc(1, sizeof *m);
    m->drain_ns = (uint64_t)(options->drain_timeout * 1e9);
    m->patience_ns = (uint64_t)(patience * 1e9);
    m->tick_ns = MIN(m->patience_ns / 10, TICK_MS * NS_PER_MS);
    m->events = mailbox_new();
    pthread_mutex_init(&m->lock, NULL);
    pb__load__init(&m->status.load);
    if (set_up(m, common, options, err) != ST_OK) {
        member_leave(m, err->code, err);
        return NULL;
    }
    notify_status(member_condition(&m->status));
    return m;
}

static void complete_hello(struct member *m) {
    Pb__Hello *hello = &m->hello;
    gethostname(m->host, sizeof m->host - 1);
    hello->protocol = PROTOCOL_NEWEST;
    hello->oldest_protocol = PROTOCOL_OLDEST;
    hello->host = m->host;
    hello->pid = (uint32_t)getpid();
    hello->version = TESSERA_VERSION;
    /* A router of the first release knows nothing of the mode, but keeps unlike digests apart. */
    if (hello->deterministic)
        hello->weights = m->made_weights = xasprintf("%s deterministic", hello->weights);
    if (!hello->id)
        hello->id = m->made_id =
            xasprintf("%s-%s-%d", hello->role == PB__ROLE__ROLE_ENCODER ? "encoder" : "worker",
                      m->host, getpid());
}

void member_join(struct member *m, const Pb__Hello *hello, member_progress *progress,
                 const void *device) {
    m->hello = *hello;
    complete_hello(m);
    prctl(PR_SET_TIMERSLACK, NS_PER_US); /* or each poll of the device would come 50 us late */
    m->progress = progress;
    m->device = device;
    pthread_mutex_lock(&m->lock);
    m->status.loaded = true;
    pthread_mutex_unlock(&m->lock);

    sem_init(&signalled, 0, 0);
    handle_signals(wake_watcher);
    notify_ready("joining");
    m->dialer = dialer_start(&(struct dialer_config){.names = &m->names,
                                                     .credentials = &m->credentials,
                                                     .hello = &m->hello,
                                                     .on_event = on_event,
                                                     .on_refusal = on_refusal,
                                                     .context = m});
    m->watcher = thread_start(watch, m);
}

void member_note_progress(struct member *m) {
    m->turns++;
}

/* Takes mail that may be NULL. */
static struct link_event *open_mail(struct member *m, struct mail *mail) {
    struct link_event *event = (struct link_event *)mail;
    if (!event || event->link)
        return event;
    free(event);
    struct member_status status = status_of(m);
    bool was_draining = m->draining;
    m->leaving = status.leaving;
    m->draining = status.leaving || status.drained;
    if (m->draining != was_draining)
        log_info(m->draining ? "draining" : "taking work again");
    return NULL;
}

struct link_event *member_next(struct member *m, uint64_t deadline_ns) {
    return open_mail(m, mailbox_take(m->events, deadline_ns));
}

struct link_event *member_next_unless(struct member *m, uint64_t deadline_ns, bool (*done)(void *),
                                      void *context) {
    uint64_t nap = done ? POLL_US * NS_PER_US : m->tick_ns;
    for (;;) {
        /* Polling is no progress: it goes on while a device hangs. */
        if (!done)
            member_note_progress(m);
        uint64_t now = clock_ns();
        bool last = now >= deadline_ns || (done && done(context));
        struct mail *mail = mailbox_take(m->events, last ? 0 : MIN(deadline_ns, now + nap));
        if (mail || last)
            return open_mail(m, mail);
    }
}

bool member_draining(const struct member *m) {
    return m->draining;
}

bool member_leaving(const struct member *m) {
    return m->leaving;
}

enum status member_leave(struct member *m, enum status outcome, struct error *err) {
    if (!m)
        return outcome;
    if (m->dialer) {
        m->closing = true;
        sem_post(&signalled);
        pthread_join(m->watcher, NULL);
        dialer_stop(m->dialer, outcome == ST_OK ? "drained" : err->text, outcome == ST_OK);
        dialer_free(m->dialer);
    }
    admin_close(m->admin);
    for (struct mail *mail; (mail = mailbox_take(m->events, 0));)
        link_event_free((struct link_event *)mail);
    if (outcome == ST_OK && m->refusal.code != ST_OK)
        outcome = error_set(err, m->refusal.code, "%s", m->refusal.text);
    mailbox_free(m->events);
    pthread_mutex_destroy(&m->lock);
    credentials_fini(&m->credentials);
    free((void *)m->links);
    free(m->made_id);
    free(m->made_weights);
    free(m);
    return outcome;
}
