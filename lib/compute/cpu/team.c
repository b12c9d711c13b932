#include "lib/compute/cpu/team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum {
    WORTH_SHARING = 100000,
    LINGER_NS = 100000, /* a decode step's next loop comes sooner than a sleeper could wake */
    STACK_BYTES = 4 << 20,
};

struct team {
    _Atomic uint64_t ticket; /* the number of tasks << 32 | the next one */
    _Atomic uint32_t done, sleepers, progress;
    team_task *task; /* read only by a thread that holds an unfinished task */
    const void *context;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool stopping;
    uint32_t n_threads;
    pthread_t threads[];
};

static bool is_task(uint64_t ticket) {
    return (uint32_t)ticket < ticket >> 32;
}

/* A count that loses some additions still changes, and costs no locked instruction. */
static void note_progress(struct team *team) {
    atomic_store_explicit(&team->progress, team_progress(team) + 1, memory_order_relaxed);
}

uint32_t team_progress(const struct team *team) {
    return atomic_load_explicit(&team->progress, memory_order_relaxed);
}

static void take_tasks(struct team *team) {
    while (is_task(team->ticket)) {
        uint64_t ticket = team->ticket++;
        if (!is_task(ticket))
            return;
        team->task(team->context, (uint32_t)ticket);
        note_progress(team);
        team->done++;
    }
}

/* False when the team is stopping. */
static bool await_tasks(struct team *team) {
    for (uint64_t until = clock_ns() + LINGER_NS; clock_ns() < until; sched_yield())
        if (is_task(team->ticket))
            return true;
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    while (!is_task(team->ticket) && !team->stopping)
        pthread_cond_wait(&team->wake, &team->lock);
    team->sleepers--;
    bool stopping = team->stopping;
    pthread_mutex_unlock(&team->lock);
    return !stopping;
}

static void *member_main(void *arg) {
    while (await_tasks(arg))
        take_tasks(arg);
    return NULL;
}

uint32_t team_cores(uint32_t processes) {
    cpu_set_t cores;
    bool known = sched_getaffinity(0, sizeof cores, &cores) == 0;
    return known ? MAX((uint32_t)CPU_COUNT(&cores) / processes, 1) : 1;
}

struct team *team_new(uint32_t threads) {
    struct team *team = xcalloc(1, sizeof *team + threads * sizeof(pthread_t));
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wake, NULL);
    sigset_t all;
    sigfillset(&all);
    pthread_attr_t attr;
    pthread_attr_init(&attr);
    pthread_attr_setstacksize(&attr, STACK_BYTES);
    pthread_attr_setsigmask_np(&attr, &all); /* signals are the program's business */
    while (team->n_threads + 1 < threads &&
           pthread_create(&team->threads[team->n_threads], &attr, member_main, team) == 0)
        team->n_threads++;
    pthread_attr_destroy(&attr);
    return team;
}

static void wake_all(struct team *team, bool stopping) {
    pthread_mutex_lock(&team->lock);
    team->stopping = stopping;
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->lock);
}

void team_free(struct team *team) {
    wake_all(team, true);
    for (uint32_t i = 0; i < team->n_threads; i++)
        pthread_join(team->threads[i], NULL);
    pthread_cond_destroy(&team->wake);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void team_run(struct team *team, team_task *task, const void *context, uint32_t n, uint64_t work) {
    if (n < 2 || work < WORTH_SHARING || !team->n_threads) {
        for (uint32_t i = 0; i < n; i++) {
            task(context, i);
            note_progress(team);
        }
        return;
    }
    team->task = task;
    team->context = context;
    team->done = 0;
    team->ticket = (uint64_t)n << 32;
    if (team->sleepers)
        wake_all(team, false);
    take_tasks(team);
    /* Waits only for tasks that were taken, so a thread without a core holds nobody up. */
    while (team->done < n)
        sched_yield();
}
