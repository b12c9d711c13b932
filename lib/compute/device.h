/* device.h: opens a backend and keeps account of its memory. One thread.
 *
 * Memory lasts until the device is closed. A failed allocation returns NULL and is kept as the
 * device's error, so a loader allocates everything and checks once, before it queues an op. */
#pragma once

#include "lib/compute/ops.h"
#include "lib/options/device.h"

/* What a process takes of a GPU beside its own allocations: context, code and library scratch. */
#define GPU_PROCESS_BYTES (UINT64_C(1) << 30)

/* `group` is NULL for a process on its own; otherwise all its ranks must call. NULL on failure. */
struct device *device_open(const struct device_options *options, const struct group *group,
                           struct error *err);
/* Stands in for a GPU and only counts: allocations return NULL, and it has no ops. */
struct device *device_open_counter(void);
void device_close(struct device *d); /* accepts NULL */

void *device_alloc(struct device *d, size_t bytes);
void *device_alloc_host(struct device *d, size_t bytes);
/* Zeroed, with the stride rounded up to a multiple of 8. */
struct tensor device_tensor(struct device *d, enum dtype type, uint32_t rows, uint32_t cols);
/* A copy of host data in device memory. */
void *device_constant(struct device *d, const void *data, size_t bytes);

/* The first failure so far. */
enum status device_status(const struct device *d, struct error *err);
/* Waits for all queued work, using fence 0. */
enum status device_finish(struct device *d, struct error *err);
enum status device_check_head_dim(const struct device *d, uint32_t dim, struct error *err);

static inline double mebibytes(uint64_t bytes) {
    return (double)bytes / (1 << 20);
}
