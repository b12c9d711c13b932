/* The plainest collectives: everything goes to rank 0, and the result comes back from it. */
#include "lib/compute/cpu/kernels.h"

static void check(struct device *d, bool ok) {
    if (!ok && d->error.code == ST_OK)
        error_set(&d->error, ST_DEVICE, "a rank of the tensor-parallel group has gone");
}

static bool add_from(int socket, float *sums, size_t n) {
    float piece[8192];
    for (size_t at = 0; at < n; at += COUNT_OF(piece)) {
        size_t count = MIN(n - at, COUNT_OF(piece));
        if (!group_receive(socket, piece, count * sizeof *piece))
            return false;
        for (size_t i = 0; i < count; i++)
            sums[at + i] += piece[i];
    }
    return true;
}

void cpu_all_reduce(struct device *d, float *values, size_t n) {
    const struct group *g = &d->group;
    bool ok = g->rank == 0 || group_send(g->sockets[0], values, n * sizeof *values);
    for (uint32_t r = 1; g->rank == 0 && r < g->size; r++)
        ok = ok && add_from(g->sockets[r], values, n);
    check(d, ok && group_broadcast(g, values, n * sizeof *values));
}

void cpu_all_gather(struct device *d, float *values, size_t n) {
    const struct group *g = &d->group;
    size_t bytes = n * sizeof *values;
    bool ok = g->rank == 0 || group_send(g->sockets[0], values + g->rank * n, bytes);
    for (uint32_t r = 1; g->rank == 0 && r < g->size; r++)
        ok = ok && group_receive(g->sockets[r], values + r * n, bytes);
    check(d, ok && group_broadcast(g, values, g->size * bytes));
}
