#include "worker/prefix_keys.h"

#include <openssl/sha.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "worker/sequence.h"

static struct cache_key digest(const void *data, size_t bytes) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    struct cache_key key;
    SHA256(data, bytes, sum);
    memcpy(&key, sum, sizeof key);
    return key;
}

static int ascending(const void *a, const void *b) {
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

size_t prefix_keys_init(struct prefix_keys *keys, const Pb__Submit *submit, uint32_t max_len,
                        const struct runner_info *model) {
    *keys = (struct prefix_keys){0};
    if (!model->caching)
        return 0;
    size_t n_keys = max_len / KV_PAGE_TOKENS + 1;
    keys->chain = xmalloc(n_keys * sizeof *keys->chain);
    /* The leading byte keeps a salt from ever reading as a page. */
    unsigned char salted[1 + MAX_SALT_BYTES] = {1};
    if (submit->cache_salt.len)
        memcpy(salted + 1, submit->cache_salt.data, submit->cache_salt.len);
    keys->chain[keys->n_chained++] = digest(salted, 1 + submit->cache_salt.len);
    /* The kernels that decode leave other bits than a prompt of the same tokens would. */
    keys->limit = model->deterministic ? submit->prompt_len : max_len;

    keys->marks = xcalloc(submit->n_marks + submit->n_spans, sizeof *keys->marks);
    for (size_t i = 0; i < submit->n_marks; i++) {
        keys->last_turn = keys->marks[keys->n_marks++] = submit->marks[i];
        keys->first_turn = submit->marks[0];
    }
    for (size_t i = 0; i < submit->n_spans; i++) {
        const Pb__Span *span = submit->spans[i];
        keys->last_picture = keys->marks[keys->n_marks++] = span->start + span->rows;
        if (span->content.len != CONTENT_BYTES)
            keys->limit = MIN(keys->limit, span->start);
    }
    qsort(keys->marks, keys->n_marks, sizeof *keys->marks, ascending);
    return n_keys * sizeof *keys->chain + keys->n_marks * sizeof *keys->marks;
}

void prefix_keys_fini(struct prefix_keys *keys) {
    free(keys->chain);
    free(keys->marks);
}

/* The first span that ends after this token. */
static const struct span *span_from(const struct spans *spans, uint32_t token) {
    uint32_t low = 0, high = spans->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (spans->items[middle].start + spans->items[middle].rows <= token)
            low = middle + 1;
        else
            high = middle;
    }
    return spans->items + low;
}

/* Extends a key by tokens [first, end) of one page. No field of the record leaves a gap. */
static struct cache_key extend(const struct seq *seq, struct cache_key key, uint32_t first,
                               uint32_t end) {
    struct {
        uint32_t tag, n_tokens;
        struct cache_key before;
        struct {
            int32_t id;
            struct position position;
        } tokens[KV_PAGE_TOKENS];
        struct {
            uint32_t start;
            uint8_t content[CONTENT_BYTES];
            uint32_t rows;
        } spans[KV_PAGE_TOKENS];
    } record = {.n_tokens = end - first, .before = key};
    for (uint32_t i = first; i < end; i++) {
        record.tokens[i - first].id = seq->tokens[i];
        record.tokens[i - first].position =
            position_at(seq->positions, seq->n_prompt, seq->next_position, i);
    }
    uint32_t n = 0;
    const struct span *span = span_from(&seq->spans, first);
    for (; span < seq->spans.items + seq->spans.count && span->start < end; span++, n++) {
        record.spans[n].start = span->start;
        record.spans[n].rows = span->rows;
        memcpy(record.spans[n].content, span->content, CONTENT_BYTES);
    }
    return digest(&record, (size_t)((char *)(record.spans + n) - (char *)&record));
}

struct cache_key prefix_key(struct seq *seq, uint32_t len) {
    struct prefix_keys *keys = &seq->keys;
    uint32_t pages = len / KV_PAGE_TOKENS;
    for (; keys->n_chained <= pages; keys->n_chained++) {
        uint32_t end = keys->n_chained * KV_PAGE_TOKENS;
        keys->chain[keys->n_chained] =
            extend(seq, keys->chain[keys->n_chained - 1], end - KV_PAGE_TOKENS, end);
    }
    return len % KV_PAGE_TOKENS ? extend(seq, keys->chain[pages], pages * KV_PAGE_TOKENS, len)
                                : keys->chain[pages];
}
