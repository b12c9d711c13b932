/* backend.cuh: what the CUDA backend's files share. lib/compute/ops.h specifies each op.
 * All work goes to one stream. Activations and matrices are bf16, and sums are fp32. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <unordered_map>

#include "lib/base/macros.h"
#include "lib/compute/ops.h"

using bf16 = __nv_bfloat16;

struct Blas;
struct Nccl;

/* For one op at a time: cuBLASLt, split sums, and x as FP8. */
constexpr size_t WORKSPACE_BYTES = 160 << 20;

/* The shared memory that every card from Ampere on allows a block. */
constexpr size_t PORTABLE_SHARED_BYTES = 99 << 10;

struct CudaDevice : device {
    cudaStream_t stream;
    cudaEvent_t fences[DEVICE_FENCES];
    uint32_t multiprocessors;
    bool hopper; /* sm_90a's kernels and dependent launches may be used */
    std::unordered_map<const void *, size_t> shared_limits; /* of the kernels set up so far */
    void *workspace;
    /* In host memory. Large norms, which every layer of a long step has, each write a new value. */
    volatile uint32_t *progress;
    uint32_t marks;
    Blas *blas;
    Nccl *nccl;
    graph *graphs;
};

inline CudaDevice *cuda(device *d) {
    return static_cast<CudaDevice *>(d);
}

/* Both keep the first failure as the device's error. */
void cuda_fail(device *d, const char *what, const char *why);
bool cuda_check(device *d, cudaError_t result, const char *what);

struct Launch {
    const char *name;
    dim3 grid, block;
    size_t shared_bytes = 0;
    /* It may start while earlier kernels still run, so every thread of it calls await_inputs. */
    bool early = false;
};

constexpr bool EARLY = true;

void launch_kernel(device *d, const Launch &l, const void *kernel, void **args);

template <class T>
using Exactly = typename std::enable_if<true, T>::type;

template <class... Params>
void launch(device *d, const Launch &l, void (*kernel)(Params...), Exactly<Params>... args) {
    void *pointers[] = {&args...};
    launch_kernel(d, l, reinterpret_cast<const void *>(kernel), pointers);
}

/* Cuts an op's scratch into aligned arrays. From NULL, it only adds up their size. */
struct Carver {
    void *base;
    size_t bytes = 0;

    template <class T>
    T *array(size_t n) {
        T *at = reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(base) + bytes);
        bytes += ROUND_UP(n * sizeof(T), 256);
        return at;
    }

    tensor matrix(dtype type, uint32_t rows, uint32_t cols) {
        tensor t{nullptr, type, rows, cols, ROUND_UP(cols, 8)};
        t.data = array<char>(tensor_bytes(t));
        return t;
    }
};

Blas *blas_open(device *d); /* NULL on failure */
void blas_close(Blas *blas);
/* cuda_linear for bf16 weights, with ACT_NONE or ACT_GELU_TANH. */
void blas_linear(device *d, const linear_op &op);

/* Joins the device's group. Failure is the device's. */
void collective_open(device *d, bool cards_repeat);
void collective_close(Nccl *nccl);
void cuda_all_reduce(device *d, float *values, size_t n);
void cuda_all_gather(device *d, float *values, size_t n);

void cuda_copy_blocks(device *d, blocks b, copy_list list);
void cuda_fill_random(device *d, const random_op *op);
void cuda_embed(device *d, const embed_op *op);
void cuda_patchify(device *d, const patchify_op *op);
void cuda_pool(device *d, const pool_op *op);
void cuda_norm(device *d, const norm_op *op);
void cuda_rope_store(device *d, const rope_store_op *op);
void cuda_linear(device *d, const linear_op *op);
void cuda_norm_linear(device *d, const norm_op *norm, const linear_op *op);
bool cuda_takes_head_dim(uint32_t dim);
void cuda_attention(device *d, const attention_op *op);
void cuda_rope_attention(device *d, const rope_store_op *rope, const attention_op *op);
size_t cuda_deltanet_scratch(const deltanet *net, uint32_t max_rows);
void cuda_deltanet(device *d, const deltanet_op *op);
size_t cuda_experts_scratch(const experts *e, uint32_t max_rows);
void cuda_experts(device *d, const experts_op *op);
void cuda_feed(device *d, const feed_op *op);
void cuda_sample(device *d, const sample_op *op);
void cuda_readout(device *d, const readout_op *op);
