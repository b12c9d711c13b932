#include "worker/step_tables.h"

#include "lib/base/macros.h"
#include "lib/compute/sampling_math.h"

enum { ALIGNMENT = 16, BIAS_WORDS = sizeof(struct token_bias) / sizeof(uint32_t) };

_Static_assert(MAX_READOUT_ROWS <= STEP_MAX_BIASES * BIAS_WORDS, "they share a sequence's room");

static void *carve(char **at, size_t count, size_t size) {
    void *array = *at;
    *at += ROUND_UP(count * size, ALIGNMENT);
    return array;
}

struct step_tables step_tables_at(void *base, uint32_t n_groups, struct step_size size) {
    char *at = base;
    uint32_t n_tokens = size.n_tokens, n_seqs = size.n_seqs;
    struct step_tables t = {.size = size};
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
    t.readouts = carve(&at, size.n_readouts, sizeof *t.readouts);
    t.last_tokens = carve(&at, n_seqs, sizeof *t.last_tokens);
    t.tail = carve(&at, 0, 0);
    return t;
}

size_t step_tables_capacity(const struct runner_info *info) {
    size_t groups = info->kv.n_groups, seqs = MIN(info->max_seqs, info->max_batched_tokens);
    size_t token = (2 + groups) * sizeof(int32_t) + sizeof(struct position);
    size_t seq = groups * sizeof(struct attention_seq) + 2 * sizeof(struct feed_seq) +
                 sizeof(struct sample_row) + sizeof(struct readout_seq) + sizeof(int32_t) +
                 (STEP_MAX_BIASES + 1) * sizeof(struct token_bias) +
                 (1 + STEP_MAX_SNAPSHOTS) *
                     (sizeof(struct deltanet_seq) + (groups + 1) * sizeof(struct block_copy));
    /* Admission counts a shared page once for each sequence, so those come to at most one pool,
     * and the pages that were grown since to at most another. */
    size_t words = 2 * (info->kv_pages + groups * seqs) + info->max_model_len;
    size_t gaps = (10 + 2 * groups) * ALIGNMENT;
    return runner_most_tokens(info) * token + seqs * seq + words * sizeof(uint32_t) + gaps;
}

static void fill_padding(const struct step_tables *t, uint32_t n_groups) {
    for (uint32_t i = 0; i < t->size.n_tokens; i++) {
        t->tokens[i] = 0;
        t->positions[i] = (struct position){0};
        t->row_of[i] = -1;
        for (uint32_t g = 0; g < n_groups; g++)
            t->cache_rows[g][i] = -1;
    }
    for (uint32_t s = 0; s < t->size.n_seqs; s++) {
        t->recurrent[s] = (struct deltanet_seq){0};
        t->feeds[s] = (struct feed_seq){0};
        t->samples[s] = (struct sample_row){.slot = -1};
        t->last_tokens[s] = 0;
        for (uint32_t g = 0; g < n_groups; g++)
            t->attention[g][s] = (struct attention_seq){0};
    }
    memset(t->readouts, 0, t->size.n_readouts * sizeof *t->readouts);
}

static struct feed_seq fill_tokens(const struct step_tables *t, const struct step_seq *seq,
                                   uint32_t start) {
    for (uint32_t i = 0; i < seq->n_new; i++) {
        t->tokens[start + i] = seq->tokens ? seq->tokens[i] : TOKEN_LAST_SAMPLED;
        t->positions[start + i] =
            position_at(seq->positions, seq->n_prompt, seq->next_position, seq->n_past + i);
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
                                       uint32_t start, uint32_t group, uint32_t first,
                                       uint32_t *words) {
    const uint32_t *pages = seq->pages[group];
    uint32_t len = seq->n_past + seq->n_new;
    for (uint32_t i = seq->n_past; i < len; i++)
        t->cache_rows[group][start + i - seq->n_past] =
            (int32_t)(pages[i / KV_PAGE_TOKENS] * KV_PAGE_TOKENS + i % KV_PAGE_TOKENS);

    uint32_t n = CEIL_DIV(len, KV_PAGE_TOKENS) - first;
    struct attention_seq out = {start, seq->n_new, len, (int32_t)*words - (int32_t)first};
    memcpy(t->tail + *words, pages + first, n * sizeof *pages);
    *words += n;
    return out;
}

static struct sample_row fill_sample(const struct step_tables *t, const struct step_seq *seq,
                                     uint32_t mask, uint32_t *words) {
    uint32_t first = CEIL_DIV(*words, BIAS_WORDS);
    if (seq->n_biases) {
        memcpy((struct token_bias *)t->tail + first, seq->biases,
               seq->n_biases * sizeof *seq->biases);
        *words = (first + seq->n_biases) * BIAS_WORDS;
    }
    return (struct sample_row){*seq->sampling, (int32_t)seq->slot, seq->n_past + seq->n_new,
                               first,          seq->n_biases,      mask};
}

/* The part of a sequence's new tokens that lies after `round` of its snapshots. */
static struct deltanet_seq segment(const struct step_seq *seq, uint32_t start, uint32_t round) {
    uint32_t from = round ? seq->snapshots[round - 1].len : seq->n_past;
    uint32_t to = round < seq->n_snapshots ? seq->snapshots[round].len : seq->n_past + seq->n_new;
    return (struct deltanet_seq){seq->slot, start + from - seq->n_past, to - from, from};
}

/* Adds n items to the list that is the last in the tail. */
static void append(const struct step_tables *t, uint32_t *words, struct tail_list *list,
                   const void *items, uint32_t n, size_t size) {
    if (!n)
        return;
    list->word = list->n ? list->word : *words;
    memcpy(t->tail + *words, items, n * size);
    list->n += n;
    *words += (uint32_t)(n * size / sizeof *t->tail);
}

static void fill_skipped(const struct step_tables *t, const struct step *step, uint32_t *words,
                         struct tail_list *feeds) {
    struct tail_list tokens = {0};
    const struct step_seq *seq, *end = step->seqs + step->n_seqs;
    for (seq = step->seqs; seq < end; seq++)
        append(t, words, &tokens, seq->skipped, seq->skipped ? seq->n_past : 0, sizeof(int32_t));
    for (seq = step->seqs; seq < end; seq++) {
        if (!seq->skipped)
            continue;
        struct feed_seq feed = {seq->slot, tokens.word, seq->n_past, seq->n_prompt, true, true};
        append(t, words, feeds, &feed, 1, sizeof feed);
        tokens.word += seq->n_past;
    }
}

static void fill_rounds(const struct step_tables *t, const struct step *step, uint32_t *words,
                        struct step_extras *x) {
    for (uint32_t s = 0; s < step->n_seqs; s++)
        x->n_rounds = MAX(x->n_rounds, step->seqs[s].n_snapshots);
    for (uint32_t r = 0; r < x->n_rounds; r++) {
        for (const struct step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++)
            append(t, words, &x->rounds[r].saves,
                   &(struct block_copy){seq->slot, seq->snapshots[r].slot}, r < seq->n_snapshots,
                   sizeof(struct block_copy));
        for (uint32_t s = 0; s < step->n_seqs; s++) {
            if (r >= step->seqs[s].n_snapshots)
                continue;
            struct deltanet_seq rest = segment(&step->seqs[s], t->feeds[s].start, r + 1);
            append(t, words, &x->rounds[r].rest, &rest, rest.n > 0, sizeof rest);
            x->rounds[r].max_len = MAX(x->rounds[r].max_len, rest.n);
        }
    }
}

static void fill_extras(const struct step_tables *t, const struct step *step, uint32_t *words,
                        struct step_extras *x) {
    size_t size = sizeof(struct block_copy);
    *x = (struct step_extras){0};
    append(t, words, &x->page_loads, step->page_loads.items, step->page_loads.n, size);
    append(t, words, &x->slot_loads, step->slot_loads.items, step->slot_loads.n, size);
    append(t, words, &x->page_saves, step->page_saves.items, step->page_saves.n, size);
    fill_skipped(t, step, words, &x->skipped);
    fill_rounds(t, step, words, x);
}

static void fill_endings(const struct step_tables *t, const struct step *step, uint32_t *words) {
    uint32_t n_samples = 0, n_masks = 0, n_readouts = 0;
    for (uint32_t s = 0; s < step->n_seqs; s++) {
        const struct step_seq *seq = &step->seqs[s];
        int32_t last = (int32_t)(t->feeds[s].start + t->feeds[s].n - 1);
        if (seq->sample) {
            t->last_tokens[n_samples] = last;
            t->samples[n_samples++] = fill_sample(t, seq, seq->masked ? ++n_masks : 0, words);
        } else if (seq->readout.n) {
            struct tail_list rows = {0};
            append(t, words, &rows, seq->readout.rows, seq->readout.n, sizeof *seq->readout.rows);
            t->last_tokens[t->size.n_samples + n_readouts] = last;
            t->readouts[n_readouts++] = (struct readout_seq){rows.word, rows.n};
        }
    }
}

size_t step_tables_fill(const struct step_tables *t, const struct kv_layout *kv,
                        const struct step *step, struct step_extras *extras) {
    fill_padding(t, kv->n_groups);
    uint32_t start = 0, words = 0;
    for (uint32_t s = 0; s < step->n_seqs; s++) {
        const struct step_seq *seq = &step->seqs[s];
        t->recurrent[s] = segment(seq, start, 0);
        t->feeds[s] = fill_tokens(t, seq, start);
        for (uint32_t g = 0; g < kv->n_groups; g++)
            t->attention[g][s] =
                fill_pages(t, seq, start, g, kv_first_page(kv, g, seq->n_past), &words);
        start += seq->n_new;
    }
    *t->live_tokens = start;

    fill_endings(t, step, &words);
    for (uint32_t r = 0, next = 0; r < step->n_rows; r++)
        for (uint32_t i = 0; i < step->rows[r].n; i++)
            t->row_of[step->rows[r].at + i] = (int32_t)next++;
    fill_extras(t, step, &words, extras);
    return (size_t)((char *)(t->tail + words) - (char *)t->live_tokens);
}
