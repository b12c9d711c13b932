#include "router/runtime/tasks.h"

#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/base/thread.h"

struct hand {
    struct task_pool *pool;
    pthread_t thread;
    pthread_cond_t called;
    bool idle;
};

struct task_pool {
    struct mailbox *queue;
    struct inbox *done;
    pthread_mutex_t lock; /* guards `stopping` and each `idle` */
    bool stopping;
    uint32_t n_threads;
    struct hand hands[];
};

/* NULL when the pool stops. */
static struct task *await_task(struct hand *h) {
    struct task_pool *pool = h->pool;
    struct mail *mail;
    pthread_mutex_lock(&pool->lock);
    while (!(mail = mailbox_take(pool->queue, 0)) && !pool->stopping)
        for (h->idle = true; h->idle;)
            pthread_cond_wait(&h->called, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    return (struct task *)mail;
}

static void *work(void *context) {
    struct hand *h = context;
    for (struct task *task; (task = await_task(h));) {
        task->run(task);
        inbox_post(h->pool->done, &task->mail);
    }
    return NULL;
}

/* The first idle thread, and not each in turn: malloc gives every thread its own memory, and fresh
 * pages cost as much as decoding a picture into them. */
static void call_one(struct task_pool *pool) {
    struct hand *h = pool->hands, *end = h + pool->n_threads;
    pthread_mutex_lock(&pool->lock);
    while (h < end && !h->idle)
        h++;
    if (h < end)
        h->idle = false;
    pthread_mutex_unlock(&pool->lock);
    if (h < end)
        pthread_cond_signal(&h->called);
}

static void finish(void *context, struct mail *mail) {
    (void)context;
    struct task *task = (struct task *)mail;
    task->finish(task);
}

struct task_pool *task_pool_new(struct http_server *loop, uint32_t n_threads) {
    struct task_pool *pool = xcalloc(1, sizeof *pool + n_threads * sizeof *pool->hands);
    pool->queue = mailbox_new();
    pool->done = inbox_new(loop, finish, NULL);
    pool->n_threads = n_threads;
    pthread_mutex_init(&pool->lock, NULL);
    for (struct hand *h = pool->hands; h < pool->hands + n_threads; h++) {
        h->pool = pool;
        pthread_cond_init(&h->called, NULL);
        h->thread = thread_start(work, h);
    }
    return pool;
}

void task_pool_add(struct task_pool *pool, struct task *task) {
    mailbox_post(pool->queue, &task->mail);
    call_one(pool);
}

void task_pool_free(struct task_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_mutex_unlock(&pool->lock);
    for (uint32_t i = 0; i < pool->n_threads; i++)
        call_one(pool);
    for (struct hand *h = pool->hands; h < pool->hands + pool->n_threads; h++) {
        pthread_join(h->thread, NULL);
        pthread_cond_destroy(&h->called);
    }
    pthread_mutex_destroy(&pool->lock);
    mailbox_free(pool->queue);
    inbox_free(pool->done);
    free(pool);
}
