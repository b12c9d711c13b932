/* tasks.h: a pool of threads for work that would hold the event loop up. Loop thread only. */
#pragma once

#include "router/runtime/inbox.h"

/* The first member of whatever describes the work. */
struct task {
    struct mail mail;
    void (*run)(struct task *task);    /* on one of the pool's threads */
    void (*finish)(struct task *task); /* afterwards, on the loop; it may free the task */
};

struct task_pool;

struct task_pool *task_pool_new(struct http_server *loop, uint32_t n_threads);
/* Tasks start in order. The queue has no limit of its own. */
void task_pool_add(struct task_pool *pool, struct task *task);
/* Once the loop has stopped, with no task unfinished. Accepts NULL. */
void task_pool_free(struct task_pool *pool);
