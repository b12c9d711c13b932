#include "worker/kv_ledger.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

void kv_ledger_init(struct kv_ledger *kv, const struct kv_layout *layout, uint32_t n_pages,
                    uint32_t n_slots) {
    kv->layout = *layout;
    id_pool_init(&kv->pages, n_pages);
    id_pool_init(&kv->slots, n_slots);
}

void kv_ledger_fini(struct kv_ledger *kv) {
    id_pool_fini(&kv->pages);
    id_pool_fini(&kv->slots);
}

void kv_holding_init(const struct kv_ledger *kv, struct kv_holding *h, uint32_t max_tokens) {
    *h = (struct kv_holding){0};
    for (uint32_t g = 0; g < kv->layout.n_groups; g++)
        h->lists[g] = xmalloc(CEIL_DIV(max_tokens, KV_PAGE_TOKENS) * sizeof(uint32_t));
}

void kv_holding_fini(struct kv_ledger *kv, struct kv_holding *h) {
    kv_move_out(kv, h);
    for (uint32_t g = 0; g < kv->layout.n_groups; g++)
        free(h->lists[g]);
}

static void give_back(struct kv_ledger *kv, struct kv_holding *h, uint32_t group, uint32_t until) {
    while (h->first[group] < until)
        id_pool_give(&kv->pages, h->lists[group][h->first[group]++]);
}

void kv_move_in(struct kv_ledger *kv, struct kv_holding *h) {
    h->resident = true;
    h->slot = id_pool_take(&kv->slots);
}

void kv_move_out(struct kv_ledger *kv, struct kv_holding *h) {
    if (!h->resident)
        return;
    for (uint32_t g = 0; g < kv->layout.n_groups; g++) {
        give_back(kv, h, g, h->end);
        h->first[g] = 0;
    }
    id_pool_give(&kv->slots, h->slot);
    h->resident = false;
    h->end = 0;
}

uint64_t kv_reach(const struct kv_ledger *kv, const struct kv_holding *h) {
    return (uint64_t)(h->end + kv->pages.n_free / kv->layout.n_groups) * KV_PAGE_TOKENS;
}

void kv_grow(struct kv_ledger *kv, struct kv_holding *h, uint32_t n_tokens) {
    for (; h->end * KV_PAGE_TOKENS < n_tokens; h->end++)
        for (uint32_t g = 0; g < kv->layout.n_groups; g++)
            h->lists[g][h->end] = id_pool_take(&kv->pages);
}

void kv_slide(struct kv_ledger *kv, struct kv_holding *h, uint32_t next_token) {
    for (uint32_t g = 0; g < kv->layout.n_groups; g++) {
        uint32_t window = kv->layout.window[g];
        if (window && next_token >= window)
            give_back(kv, h, g, (next_token + 1 - window) / KV_PAGE_TOKENS);
    }
}
