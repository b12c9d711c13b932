#include "proto/admin.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"

enum { MAX_CALLERS = 32, MAX_HEAD_BYTES = 8 << 10, HEAD_TIMEOUT_MS = 5000, SWEEP_MS = 1000 };
/* Places in the list for poll, after the callers. */
enum { DOOR = MAX_CALLERS, STOP, N_POLLED };

struct caller {
    uint64_t deadline;
    size_t len;
    char head[MAX_HEAD_BYTES + 1];
};

struct admin {
    admin_handler *handler;
    void *context;
    pthread_t thread;
    struct pollfd polled[N_POLLED]; /* a free place has the descriptor -1 */
    struct caller callers[MAX_CALLERS];
};

static void hang_up(struct admin *a, size_t i) {
    if (a->polled[i].fd >= 0)
        close(a->polled[i].fd);
    a->polled[i].fd = -1;
}

static const char *status_text(int status) {
    switch (status) {
    case 200:
        return "OK";
    case 404:
        return "Not Found";
    case 405:
        return "Method Not Allowed\r\nAllow: GET, HEAD";
    case 431:
        return "Request Header Fields Too Large";
    default:
        return "Service Unavailable";
    }
}

/* A page is far smaller than a socket's buffer, so one send does it. */
static void answer(const struct admin *a, int fd, char *head, bool whole) {
    struct admin_page page = {.status = whole ? 404 : 431, .type = "text/plain"};
    const char *method = strsep(&head, " ");
    bool with_body = strcmp(method, "GET") == 0;
    if (whole && head && (with_body || strcmp(method, "HEAD") == 0))
        a->handler(a->context, strsep(&head, " ?\r\n"), &page);
    else if (whole)
        page.status = 405;
    struct buf reply = {0};
    buf_printf(&reply,
               "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n"
               "Connection: close\r\n\r\n%s",
               page.status, status_text(page.status), page.type, page.body.len,
               with_body && page.body.len ? page.body.data : "");
    send(fd, reply.data, reply.len, MSG_NOSIGNAL);
    buf_free(&reply);
    buf_free(&page.body);
}

static void read_from(struct admin *a, size_t i) {
    struct caller *c = &a->callers[i];
    ssize_t n = read(a->polled[i].fd, c->head + c->len, MAX_HEAD_BYTES - c->len);
    if (n < 0 && errno == EAGAIN)
        return;
    if (n > 0) {
        c->len += (size_t)n;
        c->head[c->len] = '\0';
        bool whole = strstr(c->head, "\r\n\r\n") || strstr(c->head, "\n\n");
        if (!whole && c->len < MAX_HEAD_BYTES)
            return;
        answer(a, a->polled[i].fd, c->head, whole);
    }
    hang_up(a, i);
}

/* The oldest caller gives way, so that idle connections keep no probe out. */
static void accept_one(struct admin *a) {
    size_t place = 0;
    for (size_t i = 0; i < MAX_CALLERS && a->polled[place].fd >= 0; i++)
        if (a->polled[i].fd < 0 || a->callers[i].deadline < a->callers[place].deadline)
            place = i;
    hang_up(a, place);
    a->polled[place].fd = accept4(a->polled[DOOR].fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    a->callers[place].deadline = clock_ns() + HEAD_TIMEOUT_MS * NS_PER_MS;
    a->callers[place].len = 0;
}

static void *serve(void *arg) {
    struct admin *a = arg;
    while (!a->polled[STOP].revents) {
        if (poll(a->polled, N_POLLED, SWEEP_MS) < 0)
            continue;
        for (size_t i = 0; i < MAX_CALLERS; i++) {
            if (a->polled[i].revents)
                read_from(a, i);
            if (clock_ns() >= a->callers[i].deadline)
                hang_up(a, i);
        }
        if (a->polled[DOOR].revents)
            accept_one(a);
    }
    return NULL;
}

/* Returns NULL, or why it failed. */
static const char *start_listening(struct admin *a, const char *host, uint16_t port) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
    int code = getaddrinfo(host, service, &hints, &found);
    if (code != 0)
        return gai_strerror(code);
    int fd = a->polled[DOOR].fd =
        socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool ready = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
                 bind(fd, found->ai_addr, found->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0 &&
                 (a->polled[STOP].fd = eventfd(0, EFD_CLOEXEC)) >= 0;
    const char *failure = ready ? NULL : strerror(errno);
    freeaddrinfo(found);
    return failure;
}

static void admin_free(struct admin *a) {
    for (size_t i = 0; i < N_POLLED; i++)
        hang_up(a, i);
    free(a);
}

struct admin *admin_open(const char *host, uint16_t port, admin_handler *handler, void *context,
                         struct error *err) {
    struct admin *a = xcalloc(1, sizeof *a);
    a->handler = handler;
    a->context = context;
    for (size_t i = 0; i < N_POLLED; i++)
        a->polled[i] = (struct pollfd){.fd = -1, .events = POLLIN};
    const char *failure = start_listening(a, host, port);
    if (failure) {
        error_set(err, ST_IO, "--admin-port: cannot listen on %s port %u: %s", host, port, failure);
        admin_free(a);
        return NULL;
    }
    a->thread = thread_start(serve, a);
    return a;
}

void admin_close(struct admin *a) {
    if (!a)
        return;
    eventfd_write(a->polled[STOP].fd, 1);
    pthread_join(a->thread, NULL);
    admin_free(a);
}
