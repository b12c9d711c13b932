/* primitives.cuh: the instructions and small device functions that kernels are built from.
 * Everything here runs on sm_80 and later. */
#pragma once

#include "lib/compute/cuda/backend.cuh"

#define DEVICE __device__ __forceinline__

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

template <class T>
DEVICE T *row_of(const tensor &t, size_t row) {
    return static_cast<T *>(t.data) + row * t.stride;
}

/* Lets the next kernel start, if it is launched as `early`, once every block has called this. */
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits until all earlier kernels are done. Before it, an `early` kernel writes no device memory,
 * and reads only what no kernel writes: weights, and tables that were uploaded. No thread may leave
 * without it, or the next kernel could overtake those earlier ones. */
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE uint32_t pack(float low, float high) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<uint32_t *>(&pair);
}

DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

/* Eight values: one 16-byte access in bf16, two in fp32. */
struct Eight {
    float v[8];
};

DEVICE Eight widen(const uint4 &bits) {
    float2 a = unpack(bits.x), b = unpack(bits.y), c = unpack(bits.z), d = unpack(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE Eight load8(const bf16 *from) {
    return widen(*reinterpret_cast<const uint4 *>(from));
}

DEVICE Eight load8(const float *from) {
    float4 a = reinterpret_cast<const float4 *>(from)[0];
    float4 b = reinterpret_cast<const float4 *>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store8(bf16 *to, const Eight &e) {
    *reinterpret_cast<uint4 *>(to) = {pack(e.v[0], e.v[1]), pack(e.v[2], e.v[3]),
                                      pack(e.v[4], e.v[5]), pack(e.v[6], e.v[7])};
}

DEVICE void store8(float *to, const Eight &e) {
    reinterpret_cast<float4 *>(to)[0] = {e.v[0], e.v[1], e.v[2], e.v[3]};
    reinterpret_cast<float4 *>(to)[1] = {e.v[4], e.v[5], e.v[6], e.v[7]};
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

DEVICE float swiglu(float gate, float up) {
    return gate * sigmoid(gate) * up;
}

DEVICE float gelu(float x) {
    return 0.5F * x * (1 + erff(x * 0.7071067812F));
}

DEVICE float gelu_tanh(float x) {
    return __fmul_rn(x, sigmoid(__fmul_rn(x, __fmaf_rn(x * x, 0.0713548163F, 1.5957691216F))));
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

struct Sum {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return max(a, b);
    }
};

/* Every lane of each aligned run of WIDTH lanes gets that run's result. */
template <int WIDTH = 32, class T, class Op>
DEVICE T warp_reduce(T value, Op op) {
#pragma unroll
    for (int step = WIDTH / 2; step > 0; step /= 2)
        value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

/* The sum of `value` over this lane and those before it. */
template <class T>
DEVICE T warp_running_sum(T value) {
#pragma unroll
    for (uint32_t step = 1; step < 32; step *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, step);
        value += threadIdx.x % 32 >= step ? earlier : T(0);
    }
    return value;
}

/* Every thread gets the result, in a fixed order. T's zero must be neutral for `op`. */
template <class T, class Op>
DEVICE T block_reduce(T value, Op op) {
    __shared__ T partial[32];
    uint32_t lane = threadIdx.x % 32;
    value = warp_reduce(value, op);
    __syncthreads(); /* an earlier call may still be reading */
    if (lane == 0)
        partial[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / 32 ? partial[lane] : T(0), op);
}

/* A value and its index as one integer that orders by value, and then by lower index. */
using Ranked = unsigned long long;

DEVICE Ranked ranked(float value, uint32_t index) {
    uint32_t bits = __float_as_uint(value + 0.0F); /* -0 ties with 0 */
    return Ranked(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

DEVICE uint32_t ranked_index(Ranked r) {
    return ~uint32_t(r);
}

DEVICE float ranked_value(Ranked r) {
    uint32_t bits = uint32_t(r >> 32);
    return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

DEVICE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

template <class T>
DEVICE T load_shared(uint32_t address) {
    return *static_cast<const T *>(__cvta_shared_to_generic(address));
}

/* The same number, which the compiler must now keep rather than work out again in every loop. */
DEVICE uint32_t kept(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, threadIdx.x);
}

/* Starts copying 16 bytes to shared memory; with `real` false, zeros, and nothing is read. */
DEVICE void copy_async(uint32_t to, const void *from, bool real) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], "
                 "[%1], 16, p;}" ::"r"(to),
                 "l"(from), "r"(uint32_t(real))
                 : "memory");
}

DEVICE void copy_async(void *to, const void *from, bool real) {
    copy_async(shared_address(to), from, real);
}

/* For data that is read once: it is the first to leave the second-level cache. */
DEVICE uint64_t passing_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE void copy_async(uint32_t to, const void *from, bool real, uint64_t policy) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B "
        "[%0], [%1], 16, p, %3;}" ::"r"(to),
        "l"(from), "r"(uint32_t(real)), "l"(policy)
        : "memory");
}

DEVICE void copy_async4(uint32_t to, const void *from, bool real) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
            to),
        "l"(from), "r"(uint32_t(real))
        : "memory");
}

DEVICE void copy_async8(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

DEVICE void copies_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING committed groups of this thread are unfinished. */
template <int PENDING>
DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Starts bringing a line of 128 bytes to the second-level cache. */
DEVICE void prefetch(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/* A load that the compiler cannot put off until its value is needed. */
DEVICE uint4 load_now(const void *from) {
    uint4 v;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

/* Loads 8x8 matrices from shared memory: lane l names row l % 8 of matrix l / 8. */
DEVICE uint4 load_matrices4(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}

DEVICE uint4 load_matrices4(const bf16 *row) {
    return load_matrices4(shared_address(row));
}

DEVICE uint2 load_matrices2(const bf16 *row) {
    uint2 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 load_transposed4(const bf16 *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint2 load_transposed2(const bf16 *row) {
    uint2 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

/* Transposes an 8x8 matrix that lies in a warp as half of mma's c does. */
DEVICE uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Two neighbouring results of mma, rounded, as the `a` of another. */
DEVICE uint4 as_operand(const float (&left)[4], const float (&right)[4]) {
    return {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
            pack(right[2], right[3])};
}

/* c (16x8) += a (16x16) b (16x8). With g = lane / 4 and t = lane % 4, a lane holds
 *   c: row g, columns 2t and 2t + 1; then the same of row g + 8
 *   a: depths 2t and 2t + 1 of row g; of row g + 8; then both again at depth + 8
 *   b: depths 2t and 2t + 1 of column g; then at depth + 8 */
DEVICE void mma(float (&c)[4], const uint4 &a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* The same over 32 depths, where each lane has loaded depths 8t to 8t + 7 of rows g and g + 8 of a
 * and of column g of b. A product does not mind the order of its depths, if both sides share it. */
DEVICE void mma_as_loaded(float (&c)[4], const uint4 &top, const uint4 &bottom, const uint4 &b) {
    mma(c, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
    mma(c, {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
}

/* mma at half the depth. */
DEVICE void mma(float (&c)[4], const uint2 &a, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
}
