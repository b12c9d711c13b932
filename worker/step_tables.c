#include "worker/step_tables.h"

#include "lib/base/macros.h"
#include "lib/compute/sampling_math.h"

enum { ALIGNMENT = 16, BIAS_WORDS = sizeof(struct token_bias) / sizeof(uint32_t) };

static void *carve(char **at, size_t count, size_t size) {
    void *array = *at;
    *at += ROUND_UP(count * size, ALIGNMENT);
    return array;
}

struct step_tables step_tables_at(void *base, uint32_t n_groups, uint32_t n_tokens,
                                  uint32_t n_seqs) {
    char *at = base;
    struct step_tables t = {.n_tokens = n_tokens, .n_seqs = n_seqs};
    t.live_tokens = carve(&at, 1, sizeof *t.live_tokens);
    t.tokens = carve(&at, n_tokens, sizeof *t.tokens);
    t.row_of = carve(&at, n_tokens, sizeof *t.row_of);
    t.positions = carve(&at, n_tokens, sizeof *t.positions);
    for (uint32_t g = 0; g < n_groups; g++) {
        t.cache_rows[g] = carve(&at, n_tokens, sizeof *t.cache_rows[g]);
        t.attention[g] = carve(&at, n_seqs, sizeof *t.attention[g]);
    }
    t.recurrent = carve(&at, n_seqs, sizeof *t.recurrent);
    t.feeds = carve(&at, n_seqs, sizeof *t.feeds);
    t.samples = carve(&at, n_seqs, sizeof *t.samples);
    t.sample_tokens = carve(&at, n_seqs, sizeof *t.sample_tokens);
    t.tail = carve(&at, 0, 0);
    return t;
}

size_t step_tables_capacity(uint32_t n_groups, uint32_t max_tokens, uint32_t max_seqs,
                            uint32_t pages) {
    size_t token = (2 + n_groups) * sizeof(int32_t) + sizeof(struct position);
    size_t seq = n_groups * sizeof(struct attention_seq) + sizeof(struct deltanet_seq) +
                 sizeof(struct feed_seq) + sizeof(struct sample_row) + sizeof(int32_t) +
                 STEP_MAX_BIASES * sizeof(struct token_bias);
    size_t gaps = (9 + 2 * (size_t)n_groups) * ALIGNMENT;
    return max_tokens * token + max_seqs * seq + pages * sizeof(uint32_t) + gaps;
}

static void fill_padding(const struct step_tables *t, uint32_t n_groups) {
    for (uint32_t i = 0; i < t->n_tokens; i++) {
        t->tokens[i] = 0;
        t->positions[i] = (struct position){0};
        t->row_of[i] = -1;
        for (uint32_t g = 0; g < n_groups; g++)
            t->cache_rows[g][i] = -1;
    }
    for (uint32_t s = 0; s < t->n_seqs; s++) {
        t->recurrent[s] = (struct deltanet_seq){0};
        t->feeds[s] = (struct feed_seq){0};
        t->samples[s] = (struct sample_row){.slot = -1};
        t->sample_tokens[s] = 0;
        for (uint32_t g = 0; g < n_groups; g++)
            t->attention[g][s] = (struct attention_seq){0};
    }
}

static struct position position_of(const struct step_seq *seq, uint32_t index) {
    if (seq->positions && index < seq->n_prompt)
        return seq->positions[index];
    uint32_t p = seq->positions ? seq->next_position + index - seq->n_prompt : index;
    return (struct position){{p, p, p}};
}

static struct feed_seq fill_tokens(const struct step_tables *t, const struct step_seq *seq,
                                   uint32_t start) {
    for (uint32_t i = 0; i < seq->n_new; i++) {
        t->tokens[start + i] = seq->tokens ? seq->tokens[i] : TOKEN_LAST_SAMPLED;
        t->positions[start + i] = position_of(seq, seq->n_past + i);
    }
    return (struct feed_seq){
        .slot = seq->slot,
        .start = start,
        .n = seq->n_new,
        .n_prompt = seq->n_prompt - MIN(seq->n_past, seq->n_prompt),
        .count = sampling_penalises(seq->sampling),
        .reset = seq->n_past == 0,
    };
}

/* Copies only the pages that the new tokens can see, at *words of the tail. */
static struct attention_seq fill_pages(const struct step_tables *t, const struct step_seq *seq,
                                       uint32_t start, uint32_t group, uint32_t window,
                                       uint32_t *words) {
    const uint32_t *pages = seq->pages[group];
    uint32_t len = seq->n_past + seq->n_new;
    for (uint32_t i = seq->n_past; i < len; i++)
        t->cache_rows[group][start + i - seq->n_past] =
            (int32_t)(pages[i / KV_PAGE_TOKENS] * KV_PAGE_TOKENS + i % KV_PAGE_TOKENS);

    uint32_t oldest = window && seq->n_past >= window ? seq->n_past + 1 - window : 0;
    uint32_t first = oldest / KV_PAGE_TOKENS, n = CEIL_DIV(len, KV_PAGE_TOKENS) - first;
    struct attention_seq out = {start, seq->n_new, len, (int32_t)*words - (int32_t)first};
    memcpy(t->tail + *words, pages + first, n * sizeof *pages);
    *words += n;
    return out;
}

static struct sample_row fill_sample(const struct step_tables *t, const struct step_seq *seq,
                                     uint32_t *words) {
    uint32_t first = CEIL_DIV(*words, BIAS_WORDS);
    if (seq->n_biases) {
        memcpy((struct token_bias *)t->tail + first, seq->biases,
               seq->n_biases * sizeof *seq->biases);
        *words = (first + seq->n_biases) * BIAS_WORDS;
    }
    return (struct sample_row){*seq->sampling, (int32_t)seq->slot, seq->n_past + seq->n_new, first,
                               seq->n_biases};
}

size_t step_tables_fill(const struct step_tables *t, const struct kv_layout *kv,
                        const struct step *step) {
    fill_padding(t, kv->n_groups);
    uint32_t start = 0, words = 0;
    for (uint32_t s = 0; s < step->n_seqs; s++) {
        const struct step_seq *seq = &step->seqs[s];
        t->recurrent[s] = (struct deltanet_seq){seq->slot, start, seq->n_new, seq->n_past};
        t->feeds[s] = fill_tokens(t, seq, start);
        for (uint32_t g = 0; g < kv->n_groups; g++)
            t->attention[g][s] = fill_pages(t, seq, start, g, kv->window[g], &words);
        start += seq->n_new;
    }
    *t->live_tokens = start;

    for (uint32_t s = 0, n = 0; s < step->n_seqs; s++) {
        if (!step->seqs[s].sample)
            continue;
        t->sample_tokens[n] = (int32_t)(t->feeds[s].start + t->feeds[s].n - 1);
        t->samples[n++] = fill_sample(t, &step->seqs[s], &words);
    }
    for (uint32_t r = 0, next = 0; r < step->n_rows; r++)
        for (uint32_t i = 0; i < step->rows[r].n; i++)
            t->row_of[step->rows[r].at + i] = (int32_t)next++;
    return (size_t)((char *)(t->tail + words) - (char *)t->live_tokens);
}
