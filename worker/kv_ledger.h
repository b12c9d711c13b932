/* kv_ledger.h: which slot and which KV pages each sequence has. One thread. */
#pragma once

#include "worker/cache_pool.h"
#include "worker/runner.h"

struct kv_ledger {
    struct kv_layout layout;
    bool recurrent;
    struct cache_pool pages, slots, snapshots;
    struct copy_list page_loads, slot_loads, page_saves; /* of the step being built */
};

/* One sequence's share. Group g holds the pages lists[g][first[g] .. end). */
struct kv_holding {
    bool resident;
    uint32_t slot;
    uint32_t *lists[KV_MAX_GROUPS];
    uint32_t first[KV_MAX_GROUPS], end;

    /* The prefix cache's. */
    bool fresh;                                 /* no step has had it since it moved in */
    uint32_t sources[KV_MAX_GROUPS], n_sources; /* held for its first step to load from */
    uint32_t snapshot;                          /* likewise, or POOL_NONE */
    uint32_t published;                         /* its first pages, which need no naming any more */
    uint32_t saves[STEP_MAX_SNAPSHOTS];         /* prefixes to save, ascending */
};

void kv_ledger_init(struct kv_ledger *kv, const struct runner_info *model);
void kv_ledger_fini(struct kv_ledger *kv);

/* Makes the lists for a sequence of at most max_tokens. */
void kv_holding_init(const struct kv_ledger *kv, struct kv_holding *h, uint32_t max_tokens);
void kv_holding_fini(struct kv_ledger *kv, struct kv_holding *h);

/* Takes a slot; one must be free. */
void kv_move_in(struct kv_ledger *kv, struct kv_holding *h);
/* Gives back the slot and every page, if it has them. The lists keep their entries. */
void kv_move_out(struct kv_ledger *kv, struct kv_holding *h);
/* How long the sequence could get with its own pages and the free ones. */
uint64_t kv_reach(const struct kv_ledger *kv, const struct kv_holding *h);
/* Takes the pages for a length within reach. */
void kv_grow(struct kv_ledger *kv, struct kv_holding *h, uint32_t n_tokens);
/* Gives back the pages that no token from this one on attends to. */
void kv_slide(struct kv_ledger *kv, struct kv_holding *h, uint32_t next_token);
