#include "deploy/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

enum { PIPE_BYTES = 1 << 16 };

/* Returns an errno. */
static int spawn(pid_t *pid, const char *path, char *const *argv, const int fds[3]) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; fd++)
        posix_spawn_file_actions_adddup2(&actions, fds[fd], fd);
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    int failure = posix_spawn(pid, path, &actions, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

/* The child's standard input is a pipe that only we can write to. This has the kernel signal the
 * child when our end closes, as it does however we die. */
static void arm_lifeline(int child_end, pid_t pid, int number) {
    fcntl(child_end, F_SETOWN, pid);
    fcntl(child_end, F_SETSIG, number);
    fcntl(child_end, F_SETFL, O_ASYNC);
}

enum status child_start(struct child *child, char *const *argv, int out_fd, int orphan_signal,
                        struct error *err) {
    int lifeline[2] = {-1, -1}, log[2] = {-1, -1};
    char *dir = file_program_dir(), *path = xasprintf("%s/%s", dir ? dir : ".", argv[0]);
    pid_t pid = 0;
    int failure = pipe2(lifeline, O_CLOEXEC) != 0 || pipe2(log, O_CLOEXEC) != 0
                      ? errno
                      : spawn(&pid, path, argv, (int[]){lifeline[0], out_fd, log[1]});
    if (failure) {
        error_set(err, ST_IO, "cannot start %s: %s", path, strerror(failure));
        close(lifeline[1]);
        close(log[0]);
    } else {
        arm_lifeline(lifeline[0], pid, orphan_signal);
        fcntl(log[0], F_SETFL, O_NONBLOCK);
        *child = (struct child){.pid = pid, .log_fd = log[0], .lifeline = lifeline[1]};
    }
    close(lifeline[0]);
    close(log[1]);
    free(path);
    free(dir);
    return failure ? ST_IO : ST_OK;
}

static void pass_on(struct child *child, const char *line) {
    fprintf(stderr, "%s\n", line);
    const char *label = strstr(line, "Z ERROR "), *message = label ? strstr(label, ": ") : NULL;
    if (message || (*line && !child->logged_error))
        snprintf(child->cause, sizeof child->cause, "%s", message ? message + 2 : line);
    child->logged_error |= message != NULL;
}

void child_relay(struct child *child) {
    if (child->log_fd < 0)
        return;
    struct buf *log = &child->log;
    ssize_t n = read(child->log_fd, buf_reserve(log, PIPE_BYTES), PIPE_BYTES);
    if (n < 0)
        return;
    buf_commit(log, (size_t)n);
    size_t at = 0;
    for (char *end; (end = memchr(log->data + at, '\n', log->len - at));) {
        *end = '\0';
        pass_on(child, log->data + at);
        at = (size_t)(end + 1 - log->data);
    }
    if (at < log->len && (n == 0 || log->len - at >= PIPE_BYTES)) {
        pass_on(child, log->data + at);
        at = log->len;
    }
    buf_drop(log, at);
    if (n == 0) {
        close(child->log_fd);
        child->log_fd = -1;
    }
}

static void release(struct child *child) {
    if (child->log_fd >= 0)
        close(child->log_fd);
    close(child->lifeline);
    buf_free(&child->log);
    child->pid = 0;
}

bool child_reap(struct child *child, int *status) {
    if (!child->pid || waitpid(child->pid, status, WNOHANG) != child->pid)
        return false;
    child_relay(child); /* what the pipe holds */
    child_relay(child); /* and its end */
    release(child);
    return true;
}

int child_wait(struct child *child) {
    while (child->log_fd >= 0) {
        poll(&(struct pollfd){.fd = child->log_fd, .events = POLLIN}, 1, -1);
        child_relay(child);
    }
    int status = 0;
    waitpid(child->pid, &status, 0);
    release(child);
    return status;
}

void child_kill(struct child *child) {
    if (!child->pid)
        return;
    kill(child->pid, SIGKILL);
    waitpid(child->pid, NULL, 0);
    release(child);
}

static enum status run_into(char *const *argv, int out_fd, struct error *err) {
    struct child child = {0};
    TRY(child_start(&child, argv, out_fd, SIGKILL, err));
    int status = child_wait(&child);
    if (status == 0)
        return ST_OK;
    if (WIFEXITED(status) && child.cause[0])
        return error_set(err, ST_INVALID, "%s", child.cause);
    char end[64];
    child_describe_end(status, end, sizeof end);
    return error_set(err, ST_INTERNAL, "%s %s", argv[0], end);
}

enum status child_run(char *const *argv, struct buf *out, struct error *err) {
    int fd = memfd_create("output", MFD_CLOEXEC);
    if (fd < 0)
        return error_set(err, ST_IO, "cannot start %s: %s", argv[0], strerror(errno));
    enum status status = run_into(argv, fd, err);
    ssize_t n = pread(fd, buf_reserve(out, PIPE_BYTES), PIPE_BYTES, 0);
    buf_commit(out, n > 0 ? (size_t)n : 0);
    close(fd);
    return status;
}

void child_describe_end(int status, char *text, size_t size) {
    const char *name = WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : NULL;
    if (WIFEXITED(status))
        snprintf(text, size, "exited with status %d", WEXITSTATUS(status));
    else
        snprintf(text, size, "was killed by SIG%s", name ? name : "RT");
}
