/* The CUDA device: memory, the stream, fences and graphs. */
#include "lib/compute/cuda/backend.cuh"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "lib/base/version.h"
#include "lib/compute/cuda/hopper.cuh"

struct graph {
    cudaGraphExec_t exec;
    graph *next;
};

void cuda_fail(device *d, const char *what, const char *why) {
    if (d->error.code != ST_OK)
        return;
    d->error.code = ST_DEVICE;
    snprintf(d->error.text, sizeof d->error.text, "CUDA failed in %s: %s", what, why);
}

bool cuda_check(device *d, cudaError_t result, const char *what) {
    if (result != cudaSuccess)
        cuda_fail(d, what, cudaGetErrorString(result));
    return result == cudaSuccess;
}

void launch_kernel(device *d, const Launch &l, const void *kernel, void **args) {
    CudaDevice *c = cuda(d);
    if (!c->hopper && l.shared_bytes > PORTABLE_SHARED_BYTES)
        return cuda_fail(d, l.name, "it needs more shared memory than some cards have");
    auto [limit, fresh] = c->shared_limits.try_emplace(kernel, 0);
    /* Kernels share a multiprocessor only if they divide its memory in the same way. */
    if (fresh && l.early && c->hopper)
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
    if (l.shared_bytes > limit->second) {
        limit->second = l.shared_bytes;
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             int(l.shared_bytes));
    }
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{l.grid, l.block, l.shared_bytes, c->stream, &early, 0};
    config.numAttrs = l.early && c->hopper;
    cuda_check(d, cudaLaunchKernelExC(&config, kernel, args), l.name);
}

namespace {

void close_device(device *d) {
    CudaDevice *c = cuda(d);
    while (graph *g = c->graphs) {
        c->graphs = g->next;
        cudaGraphExecDestroy(g->exec);
        delete g;
    }
    collective_close(c->nccl);
    blas_close(c->blas);
    cudaFree(c->workspace);
    cudaFreeHost(const_cast<uint32_t *>(c->progress));
    for (cudaEvent_t fence : c->fences)
        if (fence)
            cudaEventDestroy(fence);
    if (c->stream)
        cudaStreamDestroy(c->stream);
    delete c;
}

void *alloc(device *d, size_t bytes, bool host) {
    void *memory = nullptr;
    cudaError_t result = host ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation) {
        cudaGetLastError(); /* the caller reports it, with sizes */
        return nullptr;
    }
    if (!cuda_check(d, result, "an allocation"))
        return nullptr;
    if (host)
        memset(memory, 0, bytes);
    else
        cuda_check(d, cudaMemsetAsync(memory, 0, bytes, cuda(d)->stream), "clearing memory");
    return memory;
}

void release(device *, void *memory, bool host) {
    host ? cudaFreeHost(memory) : cudaFree(memory);
}

void upload(device *d, void *to, const void *from, size_t bytes) {
    cuda_check(d, cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cuda(d)->stream),
               "an upload");
}

void download(device *d, void *to, const void *from, size_t bytes) {
    cuda_check(d, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cuda(d)->stream),
               "a download");
}

void clear(device *d, tensor y) {
    cuda_check(d, cudaMemsetAsync(y.data, 0, tensor_bytes(y), cuda(d)->stream), "clearing memory");
}

void copy(device *d, tensor y, tensor x) {
    size_t size = dtype_size(y.type);
    cuda_check(d,
               cudaMemcpy2DAsync(y.data, y.stride * size, x.data, x.stride * size, y.cols * size,
                                 y.rows, cudaMemcpyDeviceToDevice, cuda(d)->stream),
               "a copy");
}

void fence_set(device *d, uint32_t fence) {
    cuda_check(d, cudaEventRecord(cuda(d)->fences[fence], cuda(d)->stream), "setting a fence");
}

/* A failure counts as passed, so that the wait that follows reports it. */
bool fence_passed(device *d, uint32_t fence) {
    return cudaEventQuery(cuda(d)->fences[fence]) != cudaErrorNotReady;
}

void fence_wait(device *d, uint32_t fence) {
    cuda_check(d, cudaEventSynchronize(cuda(d)->fences[fence]), "queued work");
}

uint32_t progress(device *d) {
    return *cuda(d)->progress;
}

void memory(device *d, uint64_t *total, uint64_t *available) {
    cuda_check(d, cudaMemGetInfo(available, total), "reading the free memory");
}

void record_begin(device *d) {
    cuda_check(d, cudaStreamBeginCapture(cuda(d)->stream, cudaStreamCaptureModeThreadLocal),
               "starting a graph");
}

graph *record_end(device *d) {
    CudaDevice *c = cuda(d);
    cudaGraph_t recorded;
    cudaGraphExec_t exec;
    if (!cuda_check(d, cudaStreamEndCapture(c->stream, &recorded), "recording a graph"))
        return nullptr;
    bool made = cuda_check(d, cudaGraphInstantiateWithFlags(&exec, recorded, 0), "making a graph");
    cudaGraphDestroy(recorded);
    if (!made)
        return nullptr;
    cuda_check(d, cudaGraphUpload(exec, c->stream), "uploading a graph");
    return c->graphs = new graph{exec, c->graphs};
}

void replay(device *d, graph *g) {
    cuda_check(d, cudaGraphLaunch(g->exec, cuda(d)->stream), "replaying a graph");
}

ops make_ops() {
    ops table{};
    table.close = close_device;
    table.alloc = alloc;
    table.release = release;
    table.upload = upload;
    table.download = download;
    table.fence_set = fence_set;
    table.fence_passed = fence_passed;
    table.fence_wait = fence_wait;
    table.progress = progress;
    table.memory = memory;
    table.record_begin = record_begin;
    table.record_end = record_end;
    table.replay = replay;
    table.takes_head_dim = cuda_takes_head_dim;
    table.experts_scratch = cuda_experts_scratch;
    table.deltanet_scratch = cuda_deltanet_scratch;
    table.all_reduce = cuda_all_reduce;
    table.all_gather = cuda_all_gather;
    table.clear = clear;
    table.copy = copy;
    table.copy_blocks = cuda_copy_blocks;
    table.fill_random = cuda_fill_random;
    table.embed = cuda_embed;
    table.patchify = cuda_patchify;
    table.pool = cuda_pool;
    table.norm = cuda_norm;
    table.linear = cuda_linear;
    table.norm_linear = cuda_norm_linear;
    table.rope_store = cuda_rope_store;
    table.attention = cuda_attention;
    table.rope_attention = cuda_rope_attention;
    table.deltanet = cuda_deltanet;
    table.experts = cuda_experts;
    table.feed = cuda_feed;
    table.sample = cuda_sample;
    table.readout = cuda_readout;
    return table;
}

const ops cuda_ops = make_ops();

__device__ uint32_t built_for_hopper = HOPPER_CODE;

/* A Hopper card runs the portable kernels too, if told to or if the build has no others. */
bool uses_hopper_code(device *d) {
    const char *portable = getenv("TESSERA_CUDA_PORTABLE");
    uint32_t built = 0;
    cuda_check(d, cudaMemcpyFromSymbol(&built, built_for_hopper, sizeof built),
               "loading the kernels");
    return built && !(portable && strcmp(portable, "1") == 0);
}

device *unavailable(error *err, const char *what, const char *why) {
    err->code = ST_UNAVAILABLE;
    snprintf(err->text, sizeof err->text, "%s: %s", what, why);
    return nullptr;
}

} // namespace

extern "C" __attribute__((visibility("default"))) device *
tessera_cuda_open(const char *version, const struct group *group, const uint32_t *cards,
                  error *err) {
    if (strcmp(version, TESSERA_VERSION) != 0)
        return unavailable(err, "the CUDA backend is of another release", TESSERA_VERSION);
    int count = 0, index = int(cards[group->rank]);
    cudaError_t found = cudaGetDeviceCount(&count);
    if (found != cudaSuccess)
        return unavailable(err, "no usable GPU", cudaGetErrorString(found));
    cudaDeviceProp card;
    found = cudaGetDeviceProperties(&card, index);
    if (found != cudaSuccess) {
        err->code = ST_INVALID;
        snprintf(err->text, sizeof err->text,
                 "cannot use GPU %d of the %d there are (see --gpus): %s", index, count,
                 cudaGetErrorString(found));
        return nullptr;
    }
    if (card.major < 8)
        return unavailable(err, "the GPU is older than Ampere (compute capability 8.0)", card.name);

    CudaDevice *c = new CudaDevice{};
    c->op = &cuda_ops;
    c->act = DTYPE_BF16;
    c->is_gpu = true;
    c->group = *group;
    bool cards_repeat = false;
    for (uint32_t r = 0; r < group->size; r++) {
        c->sharers += cards[r] == cards[group->rank];
        cards_repeat |= std::count(cards, cards + r, cards[r]) > 0;
    }
    c->multiprocessors = uint32_t(card.multiProcessorCount);
    snprintf(c->name, sizeof c->name, "cuda (%.80s)", card.name);
    cuda_check(c, cudaSetDevice(index), "choosing the GPU");
    cuda_check(c, cudaStreamCreateWithFlags(&c->stream, cudaStreamNonBlocking), "opening the GPU");
    c->hopper = uses_hopper_code(c);
    for (cudaEvent_t &fence : c->fences)
        cuda_check(c, cudaEventCreateWithFlags(&fence, cudaEventDisableTiming), "making a fence");
    uint32_t *mark = nullptr;
    if (cuda_check(c, cudaMallocHost(&mark, sizeof *mark), "reserving host memory"))
        *mark = 0;
    c->progress = mark;
    if (cuda_check(c, cudaMalloc(&c->workspace, WORKSPACE_BYTES), "reserving the workspace"))
        c->blas = blas_open(c);
    if (c->error.code == ST_OK && group->size > 1)
        collective_open(c, cards_repeat);
    if (c->error.code == ST_OK)
        return c;
    *err = c->error;
    close_device(c);
    return nullptr;
}
