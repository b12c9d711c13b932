/* kv_ledger.h: which slot and which KV pages each sequence has. One thread. */
#pragma once

#include "worker/id_pool.h"
#include "worker/step.h"

struct kv_ledger {
    struct kv_layout layout;
    struct id_pool pages, slots;
};

/* One sequence's share. Group g owns the pages lists[g][first[g] .. end). */
struct kv_holding {
    bool resident;
    uint32_t slot;
    uint32_t *lists[KV_MAX_GROUPS];
    uint32_t first[KV_MAX_GROUPS], end;
};

void kv_ledger_init(struct kv_ledger *kv, const struct kv_layout *layout, uint32_t n_pages,
                    uint32_t n_slots);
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
