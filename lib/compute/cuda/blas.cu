/* Large dense products, by cuBLASLt, with the bias, GELU and residual sum in its epilogue.
 * It is column-major, so it computes y^T = w x^T from the same memory. */
#include <cublasLt.h>

#include <array>
#include <map>

#include "lib/compute/cuda/backend.cuh"

/* Everything that the choice of an algorithm depends on. */
using Problem = std::array<size_t, 9>;

struct Blas {
    cublasLtHandle_t handle;
    std::map<Problem, cublasLtMatmulAlgo_t> choices;
};

namespace {

constexpr size_t MAX_CHOICES = 1 << 16;

bool check(device *d, cublasStatus_t result) {
    /* The runtime's own error, if it has one, says more. */
    if (result != CUBLAS_STATUS_SUCCESS && cuda_check(d, cudaGetLastError(), "cuBLASLt"))
        cuda_fail(d, "cuBLASLt", cublasLtGetStatusString(result));
    return result == CUBLAS_STATUS_SUCCESS;
}

struct Description {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t w, x, y;
};

template <class T>
bool set(device *d, Description &desc, cublasLtMatmulDescAttributes_t key, T value) {
    return check(d, cublasLtMatmulDescSetAttribute(&desc.product, key, &value, sizeof value));
}

template <class T>
bool prefer(device *d, cublasLtMatmulPreference_t preference,
            cublasLtMatmulPreferenceAttributes_t key, T value) {
    return check(d, cublasLtMatmulPreferenceSetAttribute(preference, key, &value, sizeof value));
}

cublasLtEpilogue_t epilogue(const linear_op &op) {
    if (op.act == ACT_GELU_TANH)
        return op.bias.data ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    return op.bias.data ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

bool describe(device *d, const linear_op &op, Description &desc) {
    uint32_t m = op.y.rows, n = op.y.cols, k = op.x.cols;
    cudaDataType_t out = op.y.type == DTYPE_F32 ? CUDA_R_32F : CUDA_R_16BF;
    return check(d, cublasLtMatmulDescInit(&desc.product, CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
           set(d, desc, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T) &&
           set(d, desc, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue(op)) &&
           set(d, desc, CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data) &&
           check(d, cublasLtMatrixLayoutInit(&desc.w, CUDA_R_16BF, k, n, op.w.stride)) &&
           check(d, cublasLtMatrixLayoutInit(&desc.x, CUDA_R_16BF, k, m, op.x.stride)) &&
           check(d, cublasLtMatrixLayoutInit(&desc.y, out, n, m, op.y.stride));
}

bool choose(device *d, Description &desc, cublasLtMatmulAlgo_t &algo) {
    cublasLtMatmulPreferenceOpaque_t preference;
    bool ok = check(d, cublasLtMatmulPreferenceInit(&preference)) &&
              prefer(d, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES) &&
              /* Partial sums stay in fp32. */
              prefer(d, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                     uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    for (auto key :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        ok = ok && prefer(d, &preference, key, uint32_t(16));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    ok = ok && check(d, cublasLtMatmulAlgoGetHeuristic(cuda(d)->blas->handle, &desc.product,
                                                       &desc.w, &desc.x, &desc.y, &desc.y,
                                                       &preference, 1, &best, &found));
    algo = best.algo;
    return ok && check(d, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
}

} // namespace

Blas *blas_open(device *d) {
    cublasLtHandle_t handle;
    return check(d, cublasLtCreate(&handle)) ? new Blas{handle, {}} : nullptr;
}

void blas_close(Blas *blas) {
    if (blas)
        cublasLtDestroy(blas->handle);
    delete blas;
}

void blas_linear(device *d, const linear_op &op) {
    CudaDevice *c = cuda(d);
    Description desc;
    if (!describe(d, op, desc))
        return;
    Problem problem = {op.y.rows,
                       op.y.cols,
                       op.x.cols,
                       op.y.stride,
                       op.x.stride,
                       op.w.stride,
                       size_t(op.y.type),
                       size_t(epilogue(op)),
                       size_t(op.accumulate)};
    auto &choices = c->blas->choices;
    auto choice = choices.find(problem);
    if (choice == choices.end()) {
        cublasLtMatmulAlgo_t algo;
        if (!choose(d, desc, algo))
            return;
        if (choices.size() == MAX_CHOICES)
            choices.clear();
        choice = choices.emplace(problem, algo).first;
    }
    float alpha = op.scale != 0 ? op.scale : 1, beta = op.accumulate ? 1 : 0;
    check(d, cublasLtMatmul(c->blas->handle, &desc.product, &alpha, op.w.data, &desc.w, op.x.data,
                            &desc.x, &beta, op.y.data, &desc.y, op.y.data, &desc.y, &choice->second,
                            c->workspace, WORKSPACE_BYTES, c->stream));
}
