#include "worker/kv_ledger.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

void kv_ledger_init(struct kv_ledger *kv, const struct runner_info *model) {
    size_t pages = (size_t)model->max_seqs * model->kv.n_groups;
    *kv = (struct kv_ledger){
        .layout = model->kv,
        .recurrent = model->recurrent,
        .page_loads.items = xcalloc(pages, sizeof(struct block_copy)),
        .slot_loads.items = xcalloc(model->max_seqs, sizeof(struct block_copy)),
        .page_saves.items = xcalloc(pages * STEP_MAX_SNAPSHOTS, sizeof(struct block_copy)),
    };
    pool_init(&kv->pages, model->kv_pages);
    pool_init(&kv->slots, model->max_seqs);
    pool_init(&kv->snapshots, model->n_snapshots);
}

void kv_ledger_fini(struct kv_ledger *kv) {
    pool_fini(&kv->pages);
    pool_fini(&kv->slots);
    pool_fini(&kv->snapshots);
    free(kv->page_loads.items);
    free(kv->slot_loads.items);
    free(kv->page_saves.items);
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

void kv_move_in(struct kv_ledger *kv, struct kv_holding *h) {
    h->resident = h->fresh = true;
    h->slot = pool_take(&kv->slots);
    h->snapshot = POOL_NONE;
}

void kv_move_out(struct kv_ledger *kv, struct kv_holding *h) {
    if (!h->resident)
        return;
    while (h->n_sources)
        pool_release(&kv->pages, h->sources[--h->n_sources]);
    if (h->snapshot != POOL_NONE)
        pool_release(&kv->snapshots, h->snapshot);
    /* From the end, so that the cache gives up a sequence's start last. */
    for (; h->end > 0; h->end--)
        for (uint32_t g = 0; g < kv->layout.n_groups; g++)
            if (h->end > h->first[g])
                pool_release(&kv->pages, h->lists[g][h->end - 1]);
    memset(h->first, 0, sizeof h->first);
    pool_release(&kv->slots, h->slot);
    h->resident = false;
}

uint64_t kv_reach(const struct kv_ledger *kv, const struct kv_holding *h) {
    return (uint64_t)(h->end + kv->pages.n_free / kv->layout.n_groups) * KV_PAGE_TOKENS;
}

void kv_grow(struct kv_ledger *kv, struct kv_holding *h, uint32_t n_tokens) {
    for (; h->end * KV_PAGE_TOKENS < n_tokens; h->end++)
        for (uint32_t g = 0; g < kv->layout.n_groups; g++)
            h->lists[g][h->end] = pool_take(&kv->pages);
}

void kv_slide(struct kv_ledger *kv, struct kv_holding *h, uint32_t next_token) {
    for (uint32_t g = 0; g < kv->layout.n_groups; g++)
        while (h->first[g] < kv_first_page(&kv->layout, g, next_token))
            pool_release(&kv->pages, h->lists[g][h->first[g]++]);
}
