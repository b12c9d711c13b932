/* group.h: the processes that hold one model between them, as a backend sees them. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "lib/compute/limits.h"

/* Rank 0 has a blocking stream socket to each other rank, at that rank's index. Every other rank
 * has one to rank 0, at index 0. The group borrows them. */
struct group {
    uint32_t rank, size;
    int sockets[MAX_RANKS];
};

static const struct group GROUP_OF_ONE = {0, 1, {-1}};

/* Both move all the bytes, or return false because the peer has gone. */
static inline bool group_send(int socket, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t n = send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (n < 0 && errno != EINTR)
            return false;
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

static inline bool group_receive(int socket, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t n = recv(socket, (char *)data + done, bytes - done, MSG_WAITALL);
        if (n == 0 || (n < 0 && errno != EINTR))
            return false;
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

/* Gives every rank the bytes that rank 0 has. */
static inline bool group_broadcast(const struct group *g, void *data, size_t bytes) {
    bool ok = g->rank == 0 || group_receive(g->sockets[0], data, bytes);
    for (uint32_t r = 1; g->rank == 0 && r < g->size; r++)
        ok = group_send(g->sockets[r], data, bytes) && ok;
    return ok;
}
