/* Collectives, by NCCL. It is loaded only for a group, so one GPU needs none installed. */
#include "lib/compute/cuda/backend.cuh"

#if __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

struct Nccl {
    ncclComm_t comm;
    decltype(&ncclGetUniqueId) get_unique_id;
    decltype(&ncclCommInitRank) init_rank;
    decltype(&ncclCommAbort) abort;
    decltype(&ncclAllReduce) all_reduce;
    decltype(&ncclAllGather) all_gather;
    decltype(&ncclGetErrorString) error_string;
};

namespace {

bool check(device *d, ncclResult_t result) {
    if (result != ncclSuccess)
        cuda_fail(d, "NCCL (NCCL_DEBUG=WARN tells more)", cuda(d)->nccl->error_string(result));
    return result == ncclSuccess;
}

template <class Function>
bool find(void *library, const char *name, Function &function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
}

__global__ void add_ranks_kernel(float *values, const float *ranks, size_t n, uint32_t size) {
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    float sum = 0;
    for (uint32_t rank = 0; i < n && rank < size; rank++)
        sum += ranks[rank * n + i];
    if (i < n)
        values[i] = sum;
}

/* NCCL's order of summation depends on where a value lies, and so on the rest of the batch. */
void all_reduce_in_order(device *d, float *values, size_t n) {
    CudaDevice *c = cuda(d);
    const size_t most = WORKSPACE_BYTES / sizeof(float) / d->group.size;
    float *ranks = static_cast<float *>(c->workspace);
    for (size_t done = 0; done < n; done += most) {
        const size_t part = MIN(most, n - done);
        check(d,
              c->nccl->all_gather(values + done, ranks, part, ncclFloat, c->nccl->comm, c->stream));
        launch(d, {"adding ranks", uint32_t(CEIL_DIV(part, 256)), 256}, add_ranks_kernel,
               values + done, ranks, part, d->group.size);
    }
}

/* NCCL refuses two ranks on one card unless it takes them to be on different hosts. */
void pose_as_own_host(uint32_t rank) {
    char host[64];
    snprintf(host, sizeof host, "tessera-rank-%u", rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
}

} // namespace

void collective_open(device *d, bool cards_repeat) {
    if (cards_repeat)
        pose_as_own_host(d->group.rank);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0); /* a group never leaves its machine */
    Nccl *n = cuda(d)->nccl = new Nccl{};
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library || !find(library, "ncclGetUniqueId", n->get_unique_id) ||
        !find(library, "ncclCommInitRank", n->init_rank) ||
        !find(library, "ncclCommAbort", n->abort) ||
        !find(library, "ncclAllReduce", n->all_reduce) ||
        !find(library, "ncclAllGather", n->all_gather) ||
        !find(library, "ncclGetErrorString", n->error_string))
        return cuda_fail(d, "loading NCCL, which tensor parallelism needs", dlerror());
    ncclUniqueId id;
    if (d->group.rank == 0 && !check(d, n->get_unique_id(&id)))
        return;
    if (!group_broadcast(&d->group, &id, sizeof id))
        return cuda_fail(d, "joining the group", "a rank has gone");
    check(d, n->init_rank(&n->comm, int(d->group.size), id, int(d->group.rank)));
}

/* Aborting, unlike destroying, does not wait for ranks that may be gone. */
void collective_close(Nccl *nccl) {
    if (nccl && nccl->comm)
        nccl->abort(nccl->comm);
    delete nccl;
}

void cuda_all_reduce(device *d, float *values, size_t n) {
    if (d->deterministic && d->group.size > 2)
        return all_reduce_in_order(d, values, n);
    const Nccl *nccl = cuda(d)->nccl;
    check(d, nccl->all_reduce(values, values, n, ncclFloat, ncclSum, nccl->comm, cuda(d)->stream));
}

void cuda_all_gather(device *d, float *values, size_t n) {
    const Nccl *nccl = cuda(d)->nccl;
    check(d, nccl->all_gather(values + d->group.rank * n, values, n, ncclFloat, nccl->comm,
                              cuda(d)->stream));
}

#else

void collective_open(device *d, bool) {
    cuda_fail(d, "starting tensor parallelism", "install NCCL's headers and build again");
}

void collective_close(Nccl *) {}

void cuda_all_reduce(device *d, float *, size_t) {
    collective_open(d, false);
}

void cuda_all_gather(device *d, float *, size_t) {
    collective_open(d, false);
}

#endif
