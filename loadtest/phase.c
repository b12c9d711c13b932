#include "loadtest/phase.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

#define PROGRESS_NS (200 * NS_PER_MS)
#define CLEAR_LINE "\r\033[K"

struct sending {
    const struct phase *phase;
    const struct workload *workload;
    struct client *client;
    struct results *results;
    size_t sent, ended;
    size_t claimed; /* requests of the conversations that have begun */
    uint64_t start_ns, due_ns, shown_ns;
};

static volatile sig_atomic_t interrupted;

static void on_signal(int number) {
    (void)number;
    interrupted = 1;
}

void phase_catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

bool phase_interrupted(void) {
    return interrupted;
}

static bool has_more(const struct sending *s) {
    uint64_t next_ns = s->phase->open_loop ? s->due_ns : clock_ns();
    return !interrupted && (s->claimed < s->phase->count ||
                            clock_seconds(next_ns - s->start_ns) < s->phase->seconds);
}

static bool has_room(const struct sending *s) {
    return s->sent - s->ended < s->phase->concurrency && has_more(s);
}

static void send_exchange(struct sending *s, struct exchange *e) {
    s->sent++;
    e->reply.request = &e->request;
    e->reply.start_ns = s->phase->open_loop ? s->due_ns : clock_ns();
    client_send(s->client, e);
}

static void send_follow_up(struct sending *s, const struct exchange *last) {
    struct exchange *e = xcalloc(1, sizeof *e);
    e->number = last->number + 1;
    workload_follow_up(s->workload, e->number, &last->request, &last->reply.text, &e->request);
    send_exchange(s, e);
}

static void send_next(struct sending *s) {
    struct exchange *e = xcalloc(1, sizeof *e);
    e->number = s->phase->first + s->claimed;
    s->claimed += s->phase->turns;
    workload_request(s->workload, e->number, &e->request);
    send_exchange(s, e);
    if (s->phase->open_loop)
        s->due_ns += (uint64_t)(workload_gap(s->workload, e->number + 1) * (double)NS_PER_S);
}

/* Rounded down, since a request sent late would have that counted against the server. */
static int ms_to_wait(const struct sending *s) {
    uint64_t now = clock_ns(), until = has_room(s) ? s->due_ns : UINT64_MAX;
    return until > now ? (int)(MIN(until - now, PROGRESS_NS) / NS_PER_MS) : 0;
}

static void collect(struct sending *s) {
    for (struct exchange *e; (e = client_finished(s->client)); s->ended++) {
        results_add(s->results, &e->reply, e->number);
        if (e->request.continues && !interrupted)
            send_follow_up(s, e);
        reply_free(&e->reply);
        request_free(&e->request);
        free(e);
    }
    s->results->seconds = clock_seconds(clock_ns() - s->start_ns);
}

static void show_progress(struct sending *s) {
    if (clock_ns() - s->shown_ns < PROGRESS_NS)
        return;
    s->shown_ns = clock_ns();
    const struct results *r = s->results;
    fprintf(stderr, CLEAR_LINE "%s: %zu", s->phase->title, s->ended);
    if (s->phase->seconds == 0)
        fprintf(stderr, "/%zu", s->phase->count);
    fprintf(stderr, ", %zu in flight, %zu failed, %.0f tokens/s, %.0f s", s->sent - s->ended,
            r->failed + r->wrong, (double)r->all.output_tokens / r->seconds, r->seconds);
}

void phase_run(const struct phase *phase, const struct workload *workload, struct client *client,
               struct results *results) {
    struct sending s = {.phase = phase, .workload = workload, .client = client, .results = results};
    s.start_ns = s.due_ns = results->start_ns = clock_ns();
    bool terminal = isatty(STDERR_FILENO);
    while (s.ended < s.sent || has_more(&s)) {
        /* One at a time, so that no request's clock runs while another's body is built. */
        bool sends = has_room(&s) && s.due_ns <= clock_ns();
        if (sends)
            send_next(&s);
        client_work(client, sends ? 0 : ms_to_wait(&s));
        collect(&s);
        if (terminal)
            show_progress(&s);
    }
    if (terminal)
        fputs(CLEAR_LINE, stderr);
}
