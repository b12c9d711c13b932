/* team.h: threads that share the tasks of one loop. Only one thread may call team_run. */
#pragma once

#include <stdint.h>

struct team;

typedef void team_task(const void *context, uint32_t index);

/* One process's share, at least 1, of the cores that it and its like may use. */
uint32_t team_cores(uint32_t processes);
/* The caller counts as one of the threads. Makes do with fewer if some cannot be started. */
struct team *team_new(uint32_t threads);
void team_free(struct team *team);
/* Changes whenever a task finishes. Any thread. */
uint32_t team_progress(const struct team *team);
/* Runs task(context, 0..n) and returns when all are done. `work` is the whole loop's rough count
 * of multiply-adds: a short loop is not worth waking anyone for. */
void team_run(struct team *team, team_task *task, const void *context, uint32_t n, uint64_t work);
