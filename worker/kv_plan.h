/* kv_plan.h: how layers share pages, and how many pages a sequence needs. Pure arithmetic. */
#pragma once

#include "worker/step.h"

struct kv_place {
    uint32_t group, plane; /* a page has one plane for each layer of a group */
};

/* Groups layers that have the same window (0 or one other value), writes each layer's place, and
 * returns the number of planes. */
uint32_t kv_plan_layers(const uint32_t *windows, uint32_t n_layers, struct kv_layout *layout,
                        struct kv_place *places);
/* The most pages that a sequence holds on its way to `len` tokens in chunks of at most `chunk`. */
uint64_t kv_plan_pages(const struct kv_layout *layout, uint32_t len, uint32_t chunk);
/* The longest sequence, up to `limit`, that fits in `pages`. */
uint32_t kv_plan_longest(const struct kv_layout *layout, uint64_t pages, uint32_t chunk,
                         uint32_t limit);
