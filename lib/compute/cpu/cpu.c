#include "lib/compute/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/base/mem.h"
#include "lib/compute/cpu/amx.h"
#include "lib/compute/cpu/kernels.h"

static void cpu_close(struct device *d) {
    team_free(cpu_team(d));
    free(((struct cpu_device *)d)->split);
    free(d);
}

/* calloc leaves a large block untouched, so KV pages cost nothing until they are used. */
static void *cpu_alloc(struct device *d, size_t bytes, bool host) {
    (void)d, (void)host;
    return calloc(bytes, 1);
}

void cpu_prefer_huge_pages(struct tensor t) {
    const size_t page = 2 << 20, before = -(uintptr_t)t.data % page;
    if (tensor_bytes(t) >= before + page)
        madvise((char *)t.data + before, (tensor_bytes(t) - before) / page * page, MADV_HUGEPAGE);
}

static void cpu_release(struct device *d, void *memory, bool host) {
    (void)d, (void)host;
    free(memory);
}

static void cpu_copy(struct device *d, void *to, const void *from, size_t bytes) {
    (void)d;
    memcpy(to, from, bytes);
}

static void cpu_clear(struct device *d, struct tensor y) {
    (void)d;
    memset(y.data, 0, tensor_bytes(y));
}

static void cpu_copy_rows(struct device *d, struct tensor y, struct tensor x) {
    for (uint32_t r = 0; r < y.rows; r++)
        cpu_copy(d, tensor_row(y, r), tensor_row(x, r), y.cols * dtype_size(y.type));
}

static void cpu_copy_blocks(struct device *d, struct blocks b, struct copy_list list) {
    for (size_t layer = 0; layer < b.layers; layer++) {
        char *base = (char *)b.data + layer * b.count * b.bytes;
        for (uint32_t i = 0; i < list.n; i++)
            cpu_copy(d, base + list.items[i].to * b.bytes, base + list.items[i].from * b.bytes,
                     b.bytes);
    }
}

static void cpu_fence(struct device *d, uint32_t fence) {
    (void)d, (void)fence;
}

static bool cpu_fence_passed(struct device *d, uint32_t fence) {
    (void)d, (void)fence;
    return true;
}

static uint32_t cpu_progress(struct device *d) {
    return team_progress(cpu_team(d));
}

static bool cpu_takes_head_dim(uint32_t dim) {
    return dim % 8 == 0 && dim <= CPU_MAX_HEAD_DIM;
}

static const struct ops cpu_ops = {
    .close = cpu_close,
    .alloc = cpu_alloc,
    .release = cpu_release,
    .upload = cpu_copy,
    .download = cpu_copy,
    .fence_set = cpu_fence,
    .fence_passed = cpu_fence_passed,
    .fence_wait = cpu_fence,
    .progress = cpu_progress,
    .takes_head_dim = cpu_takes_head_dim,
    .experts_scratch = cpu_experts_scratch,
    .deltanet_scratch = cpu_deltanet_scratch,
    .all_reduce = cpu_all_reduce,
    .all_gather = cpu_all_gather,
    .clear = cpu_clear,
    .copy = cpu_copy_rows,
    .copy_blocks = cpu_copy_blocks,
    .fill_random = cpu_fill_random,
    .embed = cpu_embed,
    .patchify = cpu_patchify,
    .pool = cpu_pool,
    .norm = cpu_norm,
    .linear = cpu_linear,
    .rope_store = cpu_rope_store,
    .attention = cpu_attention,
    .deltanet = cpu_deltanet,
    .experts = cpu_experts,
    .feed = cpu_feed,
    .sample = cpu_sample,
    .readout = cpu_readout,
};

struct device *cpu_open(uint32_t threads, const struct group *group) {
    threads = threads ? threads : team_cores(group->size);
    struct cpu_device *cpu = xcalloc(1, sizeof *cpu);
    cpu->base.op = &cpu_ops;
    cpu->base.act = DTYPE_F32;
    cpu->base.group = *group;
    cpu->team = team_new(threads);
    cpu->split = amx_enable() ? aligned_alloc(64, CPU_SPLIT_BYTES) : NULL;
    snprintf(cpu->base.name, sizeof cpu->base.name, "cpu (%u thread%s)", threads,
             threads == 1 ? "" : "s");
    return &cpu->base;
}
