#include "worker/ranks.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"

/* How rank 0 tells a copy of itself what it is. It is no flag: nobody else may set it. */
#define RANK_VARIABLE "TESSERA_INTERNAL_RANK"

enum {
    DATA_FD = 3, /* in the other ranks */
    PULSE_FD = 4,
    BEATS_A_TIMEOUT = 10,
    EXIT_WAIT_MS = 10000,
};

/* A packet on a pulse socket is one of these, and after FAILED the reason. */
enum pulse { BEAT, LEAVING, FAILED };

struct ranks {
    struct group group;
    struct pollfd pulses[MAX_RANKS]; /* by peer; -1 where there is none */
    pid_t pids[MAX_RANKS];
    int beat_ms;
    pthread_t watcher;
    atomic_bool closing;
    struct error last_words; /* of a rank that failed while this one was closing */
};

static void send_pulse(const struct ranks *r, enum pulse kind, const char *reason) {
    char packet[1 + sizeof((struct error *)NULL)->text];
    int len = snprintf(packet, sizeof packet, "%c%s", (char)kind, reason);
    for (uint32_t i = 0; i < r->group.size; i++)
        if (r->pulses[i].fd >= 0)
            send(r->pulses[i].fd, packet, (size_t)len, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void kill_followers(const struct ranks *r) {
    for (uint32_t i = 1; i < r->group.size; i++)
        if (r->pids[i] > 0)
            kill(r->pids[i], SIGKILL);
}

static void end_group(const struct ranks *r, uint32_t peer, const char *why) {
    if (r->closing)
        return;
    kill_followers(r);
    log_error("rank %u of %u: %s", peer, r->group.size, why);
    _exit(1);
}

/* False if the peer has said nothing since the last call. */
static bool hear(struct ranks *r, uint32_t peer) {
    char packet[2 + sizeof((struct error *)NULL)->text] = {0};
    bool heard = false;
    for (;; heard = true) {
        ssize_t n = recv(r->pulses[peer].fd, packet, sizeof packet - 1, MSG_DONTWAIT);
        if (n < 0 && (errno == EAGAIN || errno == EINTR))
            return heard;
        if (n < 0 && errno == ECONNRESET) /* its last words are still to be read */
            continue;
        if (n <= 0 || packet[0] == FAILED)
            end_group(r, peer, n > 0 ? packet + 1 : "it died");
        if (n > 0 && packet[0] == FAILED)
            error_set(&r->last_words, ST_DEVICE, "rank %u of %u: %s", peer, r->group.size,
                      packet + 1);
        if (n <= 0 || packet[0] != BEAT) {
            r->pulses[peer].fd = ~r->pulses[peer].fd; /* which poll ignores */
            return true;
        }
    }
}

/* Silence is counted in this thread's own beats, so a pause of the whole machine is none. */
static void *watch(void *arg) {
    struct ranks *r = arg;
    uint32_t missed[MAX_RANKS] = {0};
    for (uint64_t next = 0; !r->closing; poll(r->pulses, r->group.size, MIN(r->beat_ms, 100))) {
        bool beat = clock_ns() >= next;
        if (beat) {
            send_pulse(r, BEAT, "");
            next = clock_ns() + (uint64_t)r->beat_ms * NS_PER_MS;
        }
        for (uint32_t i = 0; i < r->group.size; i++) {
            missed[i] = r->pulses[i].fd < 0 || hear(r, i) ? 0 : missed[i] + beat;
            if (missed[i] > BEATS_A_TIMEOUT + 2)
                end_group(r, i, "it has been silent for longer than --heartbeat-timeout");
        }
    }
    return NULL;
}

/* Signals are rank 0's to answer, also when they are sent to the whole process group. */
static int spawn(pid_t *pid, char **argv, int data, int pulse) {
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGINT);
    posix_spawnattr_t attr;
    posix_spawnattr_init(&attr);
    posix_spawnattr_setsigmask(&attr, &blocked);
    posix_spawnattr_setflags(&attr, POSIX_SPAWN_SETSIGMASK);
    /* Moved out of the way first: either may have the number that the other is to get. */
    int high_data = fcntl(data, F_DUPFD_CLOEXEC, PULSE_FD + 1);
    int high_pulse = fcntl(pulse, F_DUPFD_CLOEXEC, PULSE_FD + 1);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, high_data, DATA_FD);
    posix_spawn_file_actions_adddup2(&files, high_pulse, PULSE_FD);
    char *self = realpath("/proc/self/exe", NULL);
    int failure = self ? posix_spawn(pid, self, &files, &attr, argv, environ) : errno;
    free(self);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attr);
    close(high_data);
    close(high_pulse);
    return failure;
}

static enum status start_follower(struct ranks *r, uint32_t rank, char **argv, struct error *err) {
    int data[2], pulse[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, data) != 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pulse) != 0)
        return error_set(err, ST_IO, "cannot make sockets for rank %u: %s", rank, strerror(errno));
    r->group.sockets[rank] = data[0];
    r->pulses[rank].fd = pulse[0];
    setenv(RANK_VARIABLE, (char[]){(char)('0' + rank), '\0'}, 1);
    int failure = spawn(&r->pids[rank], argv, data[1], pulse[1]);
    unsetenv(RANK_VARIABLE);
    close(data[1]);
    close(pulse[1]);
    if (failure)
        return error_set(err, ST_IO, "cannot start rank %u: %s", rank, strerror(failure));
    log_info("rank %u is pid %d", rank, (int)r->pids[rank]);
    return ST_OK;
}

struct ranks *ranks_open(uint32_t size, char **argv, double timeout, struct error *err) {
    struct ranks *r = xcalloc(1, sizeof *r);
    const char *rank = size > 1 ? getenv(RANK_VARIABLE) : NULL;
    r->group = (struct group){.rank = rank ? (uint32_t)(*rank - '0') % size : 0, .size = size};
    r->beat_ms = (int)(timeout * 1000 / BEATS_A_TIMEOUT);
    for (uint32_t i = 0; i < MAX_RANKS; i++) {
        r->group.sockets[i] = -1;
        r->pulses[i] = (struct pollfd){.fd = -1, .events = POLLIN};
    }
    if (r->group.rank) {
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* which ends even a rank that is stopped */
        r->group.sockets[0] = DATA_FD;
        r->pulses[0].fd = PULSE_FD;
    }
    enum status status = ST_OK;
    for (uint32_t i = 1; !r->group.rank && i < size && status == ST_OK; i++)
        status = start_follower(r, i, argv, err);
    if (size > 1)
        r->watcher = thread_start(watch, r);
    if (status == ST_OK)
        return r;
    ranks_close(r, status, err);
    return NULL;
}

static void await_followers(struct ranks *r) {
    for (uint32_t i = 1, waited_ms = 0; i < r->group.size; i++) {
        while (r->pids[i] > 0 && waitpid(r->pids[i], NULL, WNOHANG) == 0) {
            if (waited_ms++ == EXIT_WAIT_MS)
                kill_followers(r);
            poll(NULL, 0, 1);
        }
        r->pids[i] = 0;
    }
}

/* A device knows only that a rank has gone, and that rank has said why. */
static void explain_failure(struct ranks *r, struct error *err) {
    for (uint32_t i = 0; i < r->group.size; i++)
        if (r->pulses[i].fd >= 0)
            hear(r, i);
    if (r->last_words.code != ST_OK)
        *err = r->last_words;
}

enum status ranks_close(struct ranks *r, enum status status, struct error *err) {
    if (r->group.size > 1) {
        r->closing = true;
        pthread_join(r->watcher, NULL);
        if (status == ST_DEVICE && !r->group.rank)
            explain_failure(r, err);
        if (r->group.rank || status == ST_OK)
            send_pulse(r, status == ST_OK ? LEAVING : FAILED, status == ST_OK ? "" : err->text);
        else
            kill_followers(r);
        await_followers(r);
    }
    free(r); /* the sockets go with the process, which ends next */
    return status;
}

const struct group *ranks_group(const struct ranks *r) {
    return &r->group;
}
