/* ranks.h: the processes of one tensor-parallel worker. Rank 0 is the worker that was started; it
 * starts the others as copies of itself, and they do as it says.
 *
 * A thread in each rank watches its peers. If one dies, fails or falls silent, every rank logs why
 * and exits with status 1, whatever its main thread is waiting in. The calls are the main thread's.
 */
#pragma once

#include "lib/base/error.h"
#include "lib/compute/group.h"

struct ranks;

/* Call before any thread is started. In a process that rank 0 started, this joins its group.
 * `timeout` is the silence, in seconds, after which a rank counts as hung. NULL on failure. */
struct ranks *ranks_open(uint32_t size, char **argv, double timeout, struct error *err);
/* With ST_OK in rank 0, gives the other ranks time to finish; they must have been told to. With a
 * failure in another rank, rank 0 learns `err`, which there replaces an ST_DEVICE of its own.
 * Returns the status that it was given. */
enum status ranks_close(struct ranks *r, enum status status, struct error *err);
/* Until ranks_close. Its sockets serve the backend's collectives and the runner, in one order. */
const struct group *ranks_group(const struct ranks *r);
