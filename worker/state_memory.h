/* state_memory.h: the device memory of sequences' state: KV pages, and the recurrent slots with the
 * snapshots after them. The device owns it. One thread. */
#pragma once

#include "worker/kv_plan.h"
#include "worker/models/model.h"
#include "worker/runner.h"

struct state_memory {
    struct device *dev;
    struct kv_place places[MODEL_MAX_LAYERS];
    struct blocks pages; /* a layer of it for the keys of each plane, and one for the values */
    struct blocks states, recent; /* a layer for each DeltaNet layer */
    uint32_t kv_width, channels;
};

/* Sets info->kv, and works out the sizes of a slot and of a page. A bidirectional model's pages are
 * empty. */
void state_memory_plan(struct state_memory *s, const struct model *m, struct runner_info *info);
uint64_t state_memory_page_bytes(const struct state_memory *s);
uint64_t state_memory_slot_bytes(const struct state_memory *s);
/* Failure is the device's. */
void state_memory_reserve(struct state_memory *s, const struct runner_info *info);

/* The keys and values of the index-th attention layer, without a batch's tables. */
struct layer_cache state_memory_cache(const struct state_memory *s, uint32_t index);
struct layer_state state_memory_recurrent(const struct state_memory *s, uint32_t index);
