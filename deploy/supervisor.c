#include "deploy/supervisor.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "deploy/child.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

#define NEVER UINT64_MAX
#define READY_POLL_NS (20 * NS_PER_MS)
#define FIRST_PAUSE_NS (100 * NS_PER_MS)
#define LONGEST_PAUSE_NS (10 * NS_PER_S)
#define STEADY_NS (60 * NS_PER_S) /* a life this long makes the next pause short again */
#define GRACE_NS (20 * NS_PER_S)  /* for a process that has nothing left to finish */

enum phase { STARTING, SERVING, STOPPING_ROUTER, STOPPING_MEMBERS, STOPPED };

struct slot {
    const struct job *job;
    struct child child;
    uint64_t started_ns, pause_ns;
    uint64_t due_ns; /* when to start it, or to kill it if it has been told to stop */
};

struct supervisor {
    const struct supervision *plan;
    struct slot *slots;
    struct pollfd *polled; /* each slot's log, then the signals */
    int signals;
    enum phase phase;
    bool unclean; /* something ended badly while stopping */
};

static sigset_t held_signals(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    /* A blocked signal is queued even if ignored, which would defeat nohup. */
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&set, SIGHUP);
    return set;
}

void supervisor_hold_signals(void) {
    sigset_t set = held_signals();
    sigprocmask(SIG_BLOCK, &set, NULL);
    signal(SIGPIPE, SIG_IGN); /* losing whoever reads the log must not end the cluster */
}

static void schedule_restart(struct slot *slot, const char *why) {
    uint64_t now = clock_ns();
    if (now - slot->started_ns >= STEADY_NS)
        slot->pause_ns = 0;
    slot->pause_ns = MIN(MAX(2 * slot->pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS);
    slot->due_ns = now + slot->pause_ns;
    log_warning("%s; starting another in %.1f s", why, clock_seconds(slot->pause_ns));
}

static enum status start(const struct supervisor *s, struct slot *slot, struct error *err) {
    slot->started_ns = clock_ns();
    slot->due_ns = NEVER;
    enum status status = child_start(&slot->child, slot->job->argv, STDOUT_FILENO, SIGKILL, err);
    if (status == ST_OK || s->phase == STARTING)
        return status;
    schedule_restart(slot, err->text);
    return ST_OK;
}

static void ask_to_stop(struct slot *slot, uint64_t patience_ns) {
    slot->due_ns = slot->child.pid ? clock_ns() + patience_ns : NEVER;
    if (slot->child.pid)
        kill(slot->child.pid, SIGTERM);
}

static enum status take_signals(struct supervisor *s, struct error *err) {
    struct signalfd_siginfo info;
    while (read(s->signals, &info, sizeof info) == sizeof info) {
        if (info.ssi_signo == SIGCHLD)
            continue;
        if (s->phase > SERVING)
            return error_set(err, ST_UNAVAILABLE, "stopped at once by a second signal");
        log_info("finishing the requests in progress; a second signal stops at once");
        s->phase = STOPPING_ROUTER;
        for (size_t i = 0; i < s->plan->n_jobs; i++)
            s->slots[i].due_ns = NEVER;
        ask_to_stop(&s->slots[0], (uint64_t)(s->plan->drain_seconds * 1e9) + GRACE_NS);
    }
    return ST_OK;
}

static enum status handle_end(struct supervisor *s, struct slot *slot, pid_t pid, int status,
                              struct error *err) {
    char end[64];
    child_describe_end(status, end, sizeof end);
    if (s->phase == STARTING)
        return error_set(err, ST_UNAVAILABLE, "the %s could not start: %s", slot->job->role,
                         WIFEXITED(status) && status && slot->child.cause[0] ? slot->child.cause
                                                                             : end);
    char *report = xasprintf("%s (pid %d) %s", slot->job->role, (int)pid, end);
    /* SIGTERM kills a program that has only just been started, which is as good as an exit. */
    bool clean = status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
    slot->due_ns = NEVER;
    if (s->phase == SERVING) {
        schedule_restart(slot, report);
    } else if (!clean) {
        log_warning("%s while stopping", report);
        s->unclean = true;
    }
    free(report);
    return ST_OK;
}

static enum status tend(struct supervisor *s, struct slot *slot, struct error *err) {
    pid_t pid = slot->child.pid;
    int status;
    if (child_reap(&slot->child, &status))
        return handle_end(s, slot, pid, status, err);
    if (pid)
        child_relay(&slot->child);
    if (clock_ns() < slot->due_ns)
        return ST_OK;
    if (!pid)
        return start(s, slot, err);
    log_warning("%s (pid %d) does not stop; killing it", slot->job->role, (int)pid);
    kill(pid, SIGKILL);
    slot->due_ns = NEVER;
    return ST_OK;
}

static void advance(struct supervisor *s) {
    if (s->phase == STARTING && s->plan->is_ready(s->plan->context))
        s->phase = SERVING;
    if (s->phase == STOPPING_ROUTER && !s->slots[0].child.pid) {
        s->phase = STOPPING_MEMBERS;
        for (size_t i = 1; i < s->plan->n_jobs; i++)
            ask_to_stop(&s->slots[i], GRACE_NS);
    }
    bool any_running = false;
    for (size_t i = 0; i < s->plan->n_jobs; i++)
        any_running |= s->slots[i].child.pid != 0;
    if (s->phase == STOPPING_MEMBERS && !any_running)
        s->phase = STOPPED;
}

static void await_event(const struct supervisor *s) {
    size_t n = s->plan->n_jobs;
    uint64_t now = clock_ns(), due = s->phase == STARTING ? now + READY_POLL_NS : NEVER;
    for (size_t i = 0; i < n; i++) {
        const struct child *child = &s->slots[i].child;
        s->polled[i] = (struct pollfd){.fd = child->pid ? child->log_fd : -1, .events = POLLIN};
        due = MIN(due, s->slots[i].due_ns);
    }
    s->polled[n] = (struct pollfd){.fd = s->signals, .events = POLLIN};
    struct timespec wait = clock_timespec(due > now ? due - now : 0);
    ppoll(s->polled, n + 1, due == NEVER ? NULL : &wait, NULL);
}

static enum status supervise(struct supervisor *s, struct error *err) {
    if (s->signals < 0)
        return error_set(err, ST_IO, "cannot watch for signals: %s", strerror(errno));
    while (s->phase != STOPPED) {
        await_event(s);
        TRY(take_signals(s, err));
        for (size_t i = 0; i < s->plan->n_jobs; i++)
            TRY(tend(s, &s->slots[i], err));
        advance(s);
    }
    return s->unclean ? error_set(err, ST_INTERNAL, "not every process stopped cleanly") : ST_OK;
}

enum status supervisor_run(const struct supervision *plan, struct error *err) {
    sigset_t set = held_signals();
    struct supervisor s = {.plan = plan};
    s.slots = xcalloc(plan->n_jobs, sizeof *s.slots);
    s.polled = xcalloc(plan->n_jobs + 1, sizeof *s.polled);
    s.signals = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
    for (size_t i = 0; i < plan->n_jobs; i++)
        s.slots[i].job = &plan->jobs[i]; /* due at time 0 */
    enum status status = supervise(&s, err);
    for (size_t i = 0; i < plan->n_jobs; i++)
        child_kill(&s.slots[i].child);
    close(s.signals);
    free(s.polled);
    free(s.slots);
    return status;
}
