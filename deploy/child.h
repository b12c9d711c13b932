/* child.h: one of the programs that lie beside this one, run as a child. It has a process group
 * of its own, so that Ctrl-C does not reach it, and the kernel signals it if this process dies.
 * Its standard error passes through ours, line by line. Main thread. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

/* Starts as {0}, and may be started again once it has ended. */
struct child {
    pid_t pid;      /* 0 unless it runs */
    int log_fd;     /* poll it while the child runs; -1 once the child has closed it */
    int lifeline;   /* closing it signals the child */
    struct buf log; /* the start of a line */
    char cause[1024];
    bool logged_error; /* `cause` is its last error, and not merely its last line */
};

/* argv[0] is the program's file name. `out_fd` becomes its standard output, and it gets
 * `orphan_signal` if we die. */
enum status child_start(struct child *child, char *const *argv, int out_fd, int orphan_signal,
                        struct error *err);
/* Passes on what it has written, without waiting. */
void child_relay(struct child *child);
/* True, with waitpid's status, if it has ended; `cause` then holds its last words. */
bool child_reap(struct child *child, int *status);
/* Relays its log until it ends, and returns waitpid's status. */
int child_wait(struct child *child);
/* Ends it at once, if it runs, and drops what it had yet to say. */
void child_kill(struct child *child);
/* Runs a program to its end and collects its standard output. If it fails, the error is its
 * last words. */
enum status child_run(char *const *argv, struct buf *out, struct error *err);

/* Writes "exited with status 1" or "was killed by SIGSEGV". */
void child_describe_end(int status, char *text, size_t size);
