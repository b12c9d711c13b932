/* memory_plan.h: turns a worker's flags and what is left of its device into a number of KV pages,
 * and the limits that follow from it. Pure arithmetic. */
#pragma once

#include "worker/runner.h"

struct memory_facts {
    bool is_gpu;
    uint64_t total, available; /* of the card */
    uint64_t allocated;        /* by this worker so far */
    uint64_t page_bytes;       /* 0 if the model keeps no keys and values */
    uint64_t slot_bytes;       /* of one sequence's recurrent state */
    uint32_t max_positions;    /* the model's own limit */
    uint32_t ranks, sharers;   /* in the worker, and those of them on this card */
};

/* Needs info's kv, max_seqs and max_batched_tokens. Sets kv_pages, n_snapshots and max_model_len,
 * and lowers a default max_seqs to what the budget, which pages and recurrent slots share, can
 * serve. A failure says which flag would help. */
enum status memory_plan(const struct runner_config *config, const struct memory_facts *facts,
                        struct runner_info *info, struct error *err);
