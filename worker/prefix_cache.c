#include "worker/prefix_cache.h"

#include "lib/base/macros.h"

/* Past the best snapshot, this many tokens of shared pages show where two prompts part. */
enum { WORTH_A_SNAPSHOT = 2 * KV_PAGE_TOKENS };
/* And this many make up for the step that it takes to compute them first. */
enum { WORTH_A_WAIT = 4 * KV_PAGE_TOKENS };

struct match {
    uint32_t len;
    uint32_t shared; /* the length that pages alone would give */
};

static uint32_t find_page(const struct kv_ledger *kv, struct cache_key key, uint32_t group) {
    key.words[0] += group;
    return pool_find(&kv->pages, key);
}

static void name_page(struct kv_ledger *kv, uint32_t page, struct cache_key key, uint32_t group) {
    key.words[0] += group;
    pool_name(&kv->pages, page, key);
}

static uint32_t page_of_prefix(const struct kv_ledger *kv, struct seq *seq, uint32_t len,
                               uint32_t group) {
    return find_page(kv, prefix_key(seq, len), group);
}

/* runs[g] counts the cached pages of group g that lead up to the one in which `len` lies. */
static void consider(const struct kv_ledger *kv, struct seq *seq, const uint32_t *runs,
                     uint32_t len, struct match *best) {
    if (len % seq->grain)
        return;
    struct cache_key key = prefix_key(seq, len);
    for (uint32_t g = 0; g < kv->layout.n_groups; g++)
        if (!runs[g] || runs[g] < len / KV_PAGE_TOKENS - kv_first_page(&kv->layout, g, len) ||
            (len % KV_PAGE_TOKENS && find_page(kv, key, g) == POOL_NONE))
            return;
    best->shared = len;
    if (!kv->recurrent || pool_find(&kv->snapshots, key) != POOL_NONE)
        best->len = len;
}

static struct match match(const struct kv_ledger *kv, struct seq *seq, bool whole_pages_only) {
    const struct prefix_keys *keys = &seq->keys;
    uint32_t limit = MIN(seq->n_tokens - 1, keys->limit), runs[KV_MAX_GROUPS] = {0}, mark = 0;
    struct match best = {0};
    for (uint32_t end = KV_PAGE_TOKENS; limit; end += KV_PAGE_TOKENS) {
        for (; mark < keys->n_marks && keys->marks[mark] < end; mark++)
            if (!whole_pages_only && keys->marks[mark] <= limit &&
                keys->marks[mark] > KV_PAGE_TOKENS)
                consider(kv, seq, runs, keys->marks[mark], &best);
        if (end > limit)
            break;
        for (uint32_t g = 0; g < kv->layout.n_groups; g++) {
            runs[g] = page_of_prefix(kv, seq, end, g) == POOL_NONE ? 0 : runs[g] + 1;
            if (!runs[g] && !kv->layout.window[g])
                return best;
        }
        consider(kv, seq, runs, end, &best);
    }
    return best;
}

uint32_t prefix_length(struct kv_ledger *kv, struct seq *seq) {
    return match(kv, seq, false).len;
}

/* False if there are no pages to copy a part-filled one to. */
static bool adopt(struct kv_ledger *kv, struct seq *seq, uint32_t len) {
    struct kv_holding *h = &seq->kv;
    kv_move_in(kv, h);
    h->published = h->end = len / KV_PAGE_TOKENS;
    for (uint32_t g = 0; g < kv->layout.n_groups; g++) {
        h->first[g] = kv_first_page(&kv->layout, g, len);
        for (uint32_t p = h->first[g]; p < h->end; p++) {
            h->lists[g][p] = page_of_prefix(kv, seq, (p + 1) * KV_PAGE_TOKENS, g);
            pool_hold(&kv->pages, h->lists[g][p]);
        }
        if (len % KV_PAGE_TOKENS) {
            h->sources[h->n_sources++] = page_of_prefix(kv, seq, len, g);
            pool_hold(&kv->pages, h->sources[g]);
        }
    }
    if (len && kv->recurrent) {
        h->snapshot = pool_find(&kv->snapshots, prefix_key(seq, len));
        pool_hold(&kv->snapshots, h->snapshot);
    }
    if (kv_reach(kv, h) < len)
        return false;
    kv_grow(kv, h, len);
    return true;
}

static void order_saves(struct seq *seq) {
    uint32_t *saves = seq->kv.saves;
    for (int i = 0; i < STEP_MAX_SNAPSHOTS; i++) {
        saves[i] -= saves[i] % seq->grain;
        for (int j = i; j > 0 && saves[j - 1] > saves[j]; j--) {
            uint32_t later = saves[j - 1];
            saves[j - 1] = saves[j];
            saves[j] = later;
        }
    }
}

/* Pages alone serve a model without recurrent state, but for the end of its pictures: to stop short
 * of that would take their last tile through the encoder again. No later turn follows a readout. */
static void choose_saves(const struct kv_ledger *kv, struct seq *seq, struct match found) {
    const struct prefix_keys *keys = &seq->keys;
    uint32_t last_page = (seq->n_prompt - 1) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
    bool parts = kv->recurrent && found.shared >= found.len + WORTH_A_SNAPSHOT;
    bool turns = kv->recurrent && !seq->readout.n;
    uint32_t *saves = seq->kv.saves;
    saves[0] = keys->offered ? keys->offered : parts ? found.shared : turns ? keys->first_turn : 0;
    saves[1] = keys->last_picture;
    saves[2] = turns ? (keys->last_turn ? keys->last_turn : last_page) : parts ? found.shared : 0;
    order_saves(seq);
}

static bool start_alike(struct seq *a, struct seq *b, uint32_t len) {
    struct cache_key x = prefix_key(a, len), y = prefix_key(b, len);
    return memcmp(&x, &y, sizeof x) == 0;
}

/* The longest prefix of the leader's prompt that `match` could find for the follower. */
static uint32_t common_prefix(struct seq *leader, struct seq *follower) {
    const struct prefix_keys *keys = &follower->keys;
    uint32_t limit =
        MIN(MIN(leader->n_prompt, leader->keys.limit), MIN(follower->n_tokens - 1, keys->limit));
    uint32_t len = 0;
    while (len + KV_PAGE_TOKENS <= limit && start_alike(leader, follower, len + KV_PAGE_TOKENS))
        len += KV_PAGE_TOKENS;
    limit = MIN(limit, len + KV_PAGE_TOKENS);
    for (uint32_t i = 0; i < keys->n_marks && keys->marks[i] <= limit; i++)
        if (keys->marks[i] > len && start_alike(leader, follower, keys->marks[i]))
            len = keys->marks[i];
    return len / leader->grain * leader->grain;
}

bool prefix_offer(struct seq *leader, struct seq *follower) {
    uint32_t len = common_prefix(leader, follower), *offered = &leader->keys.offered;
    if (len < follower->n_cached + WORTH_A_WAIT || len <= leader->n_cached)
        return false;
    *offered = *offered ? MIN(*offered, len) : len;
    leader->kv.saves[0] = *offered; /* in case it has moved in */
    order_saves(leader);
    return true;
}

uint32_t prefix_move_in(struct kv_ledger *kv, struct seq *seq) {
    struct match found = match(kv, seq, false);
    if (!adopt(kv, seq, found.len)) {
        kv_move_out(kv, &seq->kv);
        found = match(kv, seq, true);
        adopt(kv, seq, found.len);
    }
    choose_saves(kv, seq, found);
    return found.len;
}

void prefix_publish(struct kv_ledger *kv, struct seq *seq) {
    struct kv_holding *h = &seq->kv;
    uint32_t known = MIN(MIN(seq->n_cached, seq->n_tokens), seq->keys.limit);
    for (; h->resident && h->published < known / KV_PAGE_TOKENS; h->published++)
        for (uint32_t g = 0; g < kv->layout.n_groups; g++)
            if (h->published >= h->first[g])
                name_page(kv, h->lists[g][h->published],
                          prefix_key(seq, (h->published + 1) * KV_PAGE_TOKENS), g);
}

void prefix_begin_step(struct kv_ledger *kv) {
    kv->page_loads.n = kv->slot_loads.n = kv->page_saves.n = 0;
}

static void add_copy(struct copy_list *list, uint32_t from, uint32_t to) {
    list->items[list->n++] = (struct block_copy){from, to};
}

/* Whatever of it is not cached yet, if there is room for all of that. */
static void save(struct kv_ledger *kv, struct seq *seq, uint32_t len, struct step_seq *entry) {
    struct cache_key key = prefix_key(seq, len);
    bool needs_snapshot = kv->recurrent && pool_find(&kv->snapshots, key) == POOL_NONE;
    if ((needs_snapshot && !kv->snapshots.n_free) ||
        (len % KV_PAGE_TOKENS && kv->pages.n_free < kv->layout.n_groups))
        return;
    if (needs_snapshot) {
        uint32_t snapshot = pool_take(&kv->snapshots);
        pool_name(&kv->snapshots, snapshot, key);
        entry->snapshots[entry->n_snapshots++] =
            (struct step_snapshot){len, kv->slots.size + snapshot};
    }
    for (uint32_t g = 0; len % KV_PAGE_TOKENS && g < kv->layout.n_groups; g++) {
        if (find_page(kv, key, g) != POOL_NONE)
            continue;
        uint32_t page = pool_take(&kv->pages);
        name_page(kv, page, key, g);
        add_copy(&kv->page_saves, seq->kv.lists[g][len / KV_PAGE_TOKENS], page);
    }
}

void prefix_add_copies(struct kv_ledger *kv, struct seq *seq, struct step_seq *entry) {
    struct kv_holding *h = &seq->kv;
    for (uint32_t g = 0; g < h->n_sources; g++)
        add_copy(&kv->page_loads, h->sources[g], h->lists[g][entry->n_past / KV_PAGE_TOKENS]);
    if (h->snapshot != POOL_NONE)
        add_copy(&kv->slot_loads, kv->slots.size + h->snapshot, h->slot);
    h->n_sources = 0;
    h->snapshot = POOL_NONE;
    h->fresh = false;

    uint32_t end = MIN(MIN(entry->n_past + entry->n_new, seq->n_tokens), seq->keys.limit);
    for (int i = 0; i < STEP_MAX_SNAPSHOTS; i++)
        if (h->saves[i] > MAX(entry->n_past, KV_PAGE_TOKENS) && h->saves[i] <= end)
            save(kv, seq, h->saves[i], entry);
}

void prefix_end_step(struct kv_ledger *kv, struct step *step) {
    step->page_loads = kv->page_loads;
    step->slot_loads = kv->slot_loads;
    step->page_saves = kv->page_saves;
    for (uint32_t i = 0; i < kv->page_loads.n; i++)
        pool_release(&kv->pages, kv->page_loads.items[i].from);
    for (uint32_t i = 0; i < kv->slot_loads.n; i++)
        pool_release(&kv->snapshots, kv->slot_loads.items[i].from - kv->slots.size);
    for (uint32_t i = 0; i < kv->page_saves.n; i++)
        pool_release(&kv->pages, kv->page_saves.items[i].to);
    for (const struct step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++)
        for (uint32_t i = 0; i < seq->n_snapshots; i++)
            pool_release(&kv->snapshots, seq->snapshots[i].slot - kv->slots.size);
}
