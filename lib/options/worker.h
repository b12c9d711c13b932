/* worker.h: the flags of a worker. A number left at zero is worked out from the model. */
#pragma once

#include "lib/base/flags.h"

struct worker_options {
    const char *member_id; /* NULL: from the role, the host and the process id */
    int64_t max_model_len, max_num_seqs, max_num_batched_tokens;
    double gpu_memory_utilization;
    int64_t gpu_memory_reserved, kv_cache_memory_bytes, num_gpu_blocks_override;
    int64_t num_state_snapshots, tensor_parallel_size;
    int64_t max_embedding_bytes, max_queued_seqs, max_queued_bytes;
    double stall_timeout;
    const char *logits_dir; /* NULL: logits stay on the device */
};

extern const struct flag worker_flags[];
