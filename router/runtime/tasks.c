#include "router/runtime/tasks.h"

#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/base/thread.h"

struct task_pool {
    struct mailbox *queue;
    struct inbox *done;
    struct task stop;
    uint32_t n_threads;
    pthread_t threads[];
};

static void *work(void *context) {
    struct task_pool *pool = context;
    for (;;) {
        struct task *task = (struct task *)mailbox_take(pool->queue, MAILBOX_FOREVER);
        if (task == &pool->stop) {
            mailbox_post(pool->queue, &task->mail); /* for the next thread */
            return NULL;
        }
        task->run(task);
        inbox_post(pool->done, &task->mail);
    }
}

static void finish(void *context, struct mail *mail) {
    (void)context;
    struct task *task = (struct task *)mail;
    task->finish(task);
}

struct task_pool *task_pool_new(struct http_server *loop, uint32_t n_threads) {
    struct task_pool *pool = xcalloc(1, sizeof *pool + n_threads * sizeof *pool->threads);
    pool->queue = mailbox_new();
    pool->done = inbox_new(loop, finish, NULL);
    while (pool->n_threads < n_threads)
        pool->threads[pool->n_threads++] = thread_start(work, pool);
    return pool;
}

void task_pool_add(struct task_pool *pool, struct task *task) {
    mailbox_post(pool->queue, &task->mail);
}

void task_pool_free(struct task_pool *pool) {
    if (!pool)
        return;
    task_pool_add(pool, &pool->stop);
    for (uint32_t i = 0; i < pool->n_threads; i++)
        pthread_join(pool->threads[i], NULL);
    mailbox_free(pool->queue);
    inbox_free(pool->done);
    free(pool);
}
