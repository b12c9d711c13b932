/* hopper.cuh: the instructions of sm_90a: barriers in shared memory, the tensor copy engine, and
 * products that a group of four warps runs in the background. A kernel that uses them has its body
 * under `#if HOPPER_CODE`, and is launched only where the device's `hopper` is set. */
#pragma once

#include <cuda.h>

#include "lib/compute/cuda/primitives.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER_CODE 1
#else
#define HOPPER_CODE 0
#endif

constexpr uint32_t GROUP_THREADS = 128, GROUP_ROWS = 64;

/* Describes an array to the copy engine, fastest dimension first. `strides` are in bytes, from the
 * second dimension on. A row of the box is 32, 64 or 128 bytes, and is swizzled over that width.
 * What a box has outside the array arrives as zeros, and `data` must be real memory even if no box
 * starts there. Failure is the device's. */
inline CUtensorMap tensor_map(device *d, const void *data, uint32_t value_bytes, uint32_t rank,
                              const cuuint64_t *sizes, const cuuint64_t *strides,
                              const cuuint32_t *box) {
    static const auto encode = [] {
        void *found = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                         cudaEnableDefault);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    const cuuint32_t steps[] = {1, 1, 1, 1, 1}, row_bytes = box[0] * value_bytes;
    CUtensorMap map{};
    if (!encode ||
        encode(&map,
               value_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
               rank, const_cast<void *>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE,
               row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
               : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : CU_TENSOR_MAP_SWIZZLE_32B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        cuda_fail(d, "describing a tensor", "the driver refused it");
    return map;
}

/* Where byte `offset` of a tile lies, which starts at a multiple of 1,024. */
template <uint32_t ROW_BYTES>
DEVICE uint32_t swizzled(uint32_t offset) {
    return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

/* A phase ends when all its arrivals and expected bytes have come. */
struct Barrier {
    uint64_t state;

    /* Then shared_writes_fence and __syncthreads. */
    DEVICE void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    DEVICE void arrive_expecting(uint32_t bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* For the latest phase of this parity to end; at first, parity 1 has. After far longer than any
     * copy takes it writes to address 0, so that a fault is an error and not a card that hangs.
     * With a `trap` instead, the assembler does not use the registers of registers_grow. */
    DEVICE void wait(uint32_t parity) {
        asm volatile("{\n"
                     ".reg .pred p;\n"
                     ".reg .u32 tries;\n"
                     ".reg .u64 nowhere;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                     "@p bra.uni ended;\n"
                     "mov.u32 tries, 0;\n"
                     "mov.u64 nowhere, 0;\n"
                     "again:\n"
                     "add.u32 tries, tries, 1;\n"
                     "setp.eq.u32 p, tries, 0x1000000;\n"
                     "@p st.global.u32 [nowhere], tries;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000;\n"
                     "@!p bra again;\n"
                     "ended:\n"
                     "}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* Shows this thread's writes to shared memory to the copy engine and to wgmma. */
DEVICE void shared_writes_fence() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Barrier `id`, from 1 to 15, opens when `threads` have waited at it or passed it. */
DEVICE void named_wait(uint32_t id, uint32_t threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_pass(uint32_t id, uint32_t threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* True in one lane of a warp, all of which calls it. */
DEVICE bool elected() {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
                 : "=r"(chosen));
    return chosen;
}

template <uint32_t EACH>
DEVICE void registers_shrink() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(EACH));
}

template <uint32_t EACH>
DEVICE void registers_grow() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(EACH));
}

DEVICE void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* Starts copying the box whose corner is `at`. All its bytes count toward `done`. */
DEVICE void copy_box(void *to, const CUtensorMap &map, uint4 at, Barrier &done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&done))
                 : "memory");
}

DEVICE void copy_box(void *to, const CUtensorMap &map, uint4 at, uint32_t fifth, Barrier &done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(fifth),
                 "r"(shared_address(&done))
                 : "memory");
}

/* An operand of wgmma: swizzled rows of ROW_BYTES, one after another. A transposed one that is
 * wider than a row goes on in panels, each `panel_bytes` after the last. */
template <uint32_t ROW_BYTES>
struct Operand {
    uint32_t low;

    DEVICE explicit Operand(const void *tile, uint32_t panel_bytes = 16)
        : low(shared_address(tile) % (1 << 18) / 16 | panel_bytes / 16 << 16) {
        asm volatile("" : "+r"(low)); /* or every descriptor is worked out early, and spilled */
    }

    /* The descriptor of the part that starts `offset` bytes in, before swizzling. */
    DEVICE uint64_t at(uint32_t offset) const {
        constexpr uint64_t MODE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
        return MODE << 62 | uint64_t(8 * ROW_BYTES / 16) << 32 | (low + offset / 16);
    }
};

/* Comes between other instructions' use of registers and a wgmma's. */
DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most PENDING committed batches are unfinished. */
template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of these sums across wgmma_begin or wgmma_wait. */
template <uint32_t N>
DEVICE void pin(float (&sums)[N]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

/* c (64 x N) = or += a (64 x 16) b (16 x N). A warp has 16 rows of c, as mma lays them out, four
 * values for every eight columns.
 *   wgmma:            a and b are in shared memory, with their depths along their rows.
 *   wgmma_transposed: a is in registers as mma takes it, and b has a row for each depth. */
#define WGMMA_OF_WIDTH(N, NAMES, SUMS, A, B, C, D, E)                                              \
    DEVICE void wgmma(float(&c)[N / 2], uint64_t a, uint64_t b, bool add) {                        \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %" #C ", 0;"                                   \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES "}, %" #A  \
                     ", %" #B ", p, 1, 1, 0, 0;}"                                                  \
                     : SUMS                                                                        \
                     : "l"(a), "l"(b), "r"(uint32_t(add)));                                        \
    }                                                                                              \
    DEVICE void wgmma_transposed(float(&c)[N / 2], const uint4 &a, uint64_t b) {                   \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES "}, {%" #A \
                     ", %" #B ", %" #C ", %" #D "}, %" #E ", 1, 1, 1, 1;"                          \
                     : SUMS                                                                        \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                            \
    }

/* clang-format off */
#define WGMMA_TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define WGMMA_NAMES20 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9" WGMMA_TEN(1)
#define WGMMA_NAMES30 WGMMA_NAMES20 WGMMA_TEN(2)
#define WGMMA_NAMES60 WGMMA_NAMES30 WGMMA_TEN(3) WGMMA_TEN(4) WGMMA_TEN(5)
#define WGMMA_NAMES90 WGMMA_NAMES60 WGMMA_TEN(6) WGMMA_TEN(7) WGMMA_TEN(8)
#define WGMMA_NAMES120 WGMMA_NAMES90 WGMMA_TEN(9) WGMMA_TEN(10) WGMMA_TEN(11)
#define WGMMA_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4(i + 4), WGMMA_4(i + 8), WGMMA_4(i + 12)
#define WGMMA_SUMS24 WGMMA_16(0), WGMMA_4(16), WGMMA_4(20)
#define WGMMA_SUMS32 WGMMA_16(0), WGMMA_16(16)
#define WGMMA_SUMS36 WGMMA_SUMS32, WGMMA_4(32)
#define WGMMA_SUMS40 WGMMA_SUMS36, WGMMA_4(36)
#define WGMMA_SUMS48 WGMMA_SUMS32, WGMMA_16(32)
#define WGMMA_SUMS64 WGMMA_SUMS48, WGMMA_16(48)
#define WGMMA_SUMS80 WGMMA_SUMS64, WGMMA_16(64)
#define WGMMA_SUMS96 WGMMA_SUMS80, WGMMA_16(80)
#define WGMMA_SUMS128 WGMMA_SUMS96, WGMMA_16(96), WGMMA_16(112)

WGMMA_OF_WIDTH(48, WGMMA_NAMES20 ", %20, %21, %22, %23", WGMMA_SUMS24, 24, 25, 26, 27, 28)
WGMMA_OF_WIDTH(64, WGMMA_NAMES30 ", %30, %31", WGMMA_SUMS32, 32, 33, 34, 35, 36)
WGMMA_OF_WIDTH(72, WGMMA_NAMES30 ", %30, %31, %32, %33, %34, %35", WGMMA_SUMS36, 36, 37, 38, 39, 40)
WGMMA_OF_WIDTH(80, WGMMA_NAMES30 WGMMA_TEN(3), WGMMA_SUMS40, 40, 41, 42, 43, 44)
WGMMA_OF_WIDTH(96, WGMMA_NAMES30 WGMMA_TEN(3) ", %40, %41, %42, %43, %44, %45, %46, %47", WGMMA_SUMS48, 48, 49, 50, 51, 52)
WGMMA_OF_WIDTH(128, WGMMA_NAMES60 ", %60, %61, %62, %63", WGMMA_SUMS64, 64, 65, 66, 67, 68)
WGMMA_OF_WIDTH(160, WGMMA_NAMES60 WGMMA_TEN(6) WGMMA_TEN(7), WGMMA_SUMS80, 80, 81, 82, 83, 84)
WGMMA_OF_WIDTH(192, WGMMA_NAMES90 ", %90, %91, %92, %93, %94, %95", WGMMA_SUMS96, 96, 97, 98, 99, 100)
WGMMA_OF_WIDTH(256, WGMMA_NAMES120 ", %120, %121, %122, %123, %124, %125, %126, %127", WGMMA_SUMS128, 128, 129, 130, 131, 132)
/* clang-format on */
