#include "worker/memory_plan.h"

#include "lib/base/macros.h"
#include "lib/compute/device.h"
#include "worker/kv_plan.h"

#define CPU_KV_BYTES (UINT64_C(2) << 30)

enum {
    MAX_PAGES = INT32_MAX / KV_PAGE_TOKENS,
    FEW_SNAPSHOTS = 8, /* beside a number of pages that was given */
    MANY_SNAPSHOTS = 1024,
    SHORT_CHAT_TOKENS = 128, /* a default max_seqs leaves each sequence at least this many */
};

static enum status kv_budget(const struct runner_config *config, const struct memory_facts *f,
                             uint64_t *bytes, struct error *err) {
    *bytes = config->kv_bytes ? config->kv_bytes : CPU_KV_BYTES;
    if (config->kv_bytes || !f->is_gpu)
        return ST_OK;
    uint64_t share = (uint64_t)((double)f->total * config->gpu_share) / f->sharers;
    /* NCCL's code and buffers take up to as much again as a process does without it. */
    uint64_t taken =
        config->gpu_reserved / f->sharers + MIN(f->ranks, 2) * GPU_PROCESS_BYTES + f->allocated;
    if (taken >= share)
        return error_set(err, ST_NO_MEMORY,
                         "--gpu-memory-utilization gives %.0f MiB, but weights, scratch and "
                         "encoders take %.0f MiB; raise it, or lower --max-num-batched-tokens",
                         mebibytes(share), mebibytes(taken));
    *bytes = share - taken;
    return ST_OK;
}

static const char *budget_flag(const struct runner_config *config, const struct memory_facts *f) {
    return config->kv_pages                 ? "--num-gpu-blocks-override"
           : config->kv_bytes || !f->is_gpu ? "--kv-cache-memory-bytes"
                                            : "--gpu-memory-utilization";
}

static uint64_t slots_bytes(const struct runner_info *info, const struct memory_facts *f) {
    return (info->max_seqs + info->n_snapshots) * f->slot_bytes;
}

enum status memory_plan(const struct runner_config *config, const struct memory_facts *facts,
                        struct runner_info *info, struct error *err) {
    if (config->max_model_len > facts->max_positions)
        return error_set(err, ST_INVALID, "--max-model-len is %u, but the model has %u positions",
                         config->max_model_len, facts->max_positions);
    uint32_t wanted = config->max_model_len ? config->max_model_len : facts->max_positions;
    uint32_t chunk = info->max_batched_tokens;

    bool snapshots = config->caching && facts->slot_bytes && facts->page_bytes;
    info->n_snapshots = !snapshots ? 0 : config->n_snapshots ? config->n_snapshots : FEW_SNAPSHOTS;
    uint64_t pages = config->kv_pages, bytes;
    if (!pages) {
        TRY(kv_budget(config, facts, &bytes, err));
        if (!config->max_seqs && facts->slot_bytes)
            info->max_seqs = (uint32_t)MIN(info->max_seqs, MAX(bytes / 2 / facts->slot_bytes, 1));
        if (snapshots && !config->n_snapshots)
            info->n_snapshots =
                (uint32_t)MIN(bytes / 8 / facts->slot_bytes, (uint64_t)MANY_SNAPSHOTS);
        if (slots_bytes(info, facts) >= bytes)
            return error_set(err, ST_NO_MEMORY,
                             "the recurrent state of %u sequences and %u snapshots takes %.0f MiB "
                             "of the %.0f MiB "
                             "there are for it and the KV cache; lower --max-num-seqs, or raise %s",
                             info->max_seqs, info->n_snapshots, mebibytes(slots_bytes(info, facts)),
                             mebibytes(bytes), budget_flag(config, facts));
        bytes -= slots_bytes(info, facts);
        /* Without a cache, pages only count the tokens of one step. */
        pages = facts->page_bytes ? MIN(bytes / facts->page_bytes,
                                        info->max_seqs * kv_plan_pages(&info->kv, wanted, chunk))
                                  : kv_plan_pages(&info->kv, MAX(wanted, chunk), chunk) +
                                        2 * (uint64_t)info->max_seqs;
    }
    info->kv_pages = (uint32_t)MIN(pages, (uint64_t)MAX_PAGES);

    info->max_model_len = kv_plan_longest(&info->kv, info->kv_pages, chunk, wanted);
    if (info->max_model_len < MAX(config->max_model_len, 2))
        return error_set(err, ST_NO_MEMORY,
                         "the KV cache (%u pages) holds a sequence of only %u tokens; lower "
                         "--max-model-len, or raise %s",
                         info->kv_pages, info->max_model_len, budget_flag(config, facts));
    if (!config->max_seqs && facts->page_bytes) {
        uint64_t each = kv_plan_pages(&info->kv, MIN(wanted, (uint32_t)SHORT_CHAT_TOKENS), chunk);
        info->max_seqs = (uint32_t)MIN(info->max_seqs, MAX(info->kv_pages / each, 1));
    }
    bytes = info->kv_pages * facts->page_bytes + slots_bytes(info, facts);
    if (facts->is_gpu && bytes > facts->available)
        return error_set(err, ST_NO_MEMORY,
                         "the KV cache needs %.0f MiB, but only %.0f MiB of the GPU are free; stop "
                         "what else uses it, or lower --gpu-memory-utilization",
                         mebibytes(bytes), mebibytes(facts->available));
    return ST_OK;
}
