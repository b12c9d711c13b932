#include "tests/unit/worker/fake_model.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "lib/base/rng.h"

static uint32_t first_seen(uint32_t window, uint32_t index) {
    return window && index >= window ? index + 1 - window : 0;
}

int32_t fake_choose(uint64_t memory, uint64_t seed, const struct token_bias *biases, uint32_t n,
                    uint64_t allowed) {
    float scores[FAKE_VOCAB];
    for (int t = 0; t < FAKE_VOCAB; t++)
        scores[t] = allowed >> t & 1 ? rng_unit(rng_at(memory ^ seed, (uint64_t)t)) : -1e9F;
    for (uint32_t i = 0; i < n; i++)
        scores[biases[i].token] += biases[i].value;
    int32_t best = 0;
    for (int32_t t = 1; t < FAKE_POISON; t++)
        best = scores[t] > scores[best] ? t : best;
    return best;
}

float fake_readout(uint64_t memory, uint32_t row) {
    return rng_unit(rng_at(memory, row));
}

void fake_oracle_read(struct fake_oracle *o, const struct runner_info *info, uint32_t input) {
    const struct kv_layout *layout = &info->kv;
    o->memory = info->recurrent ? o->memory : 0;
    uint32_t index = o->n++;
    o->cells[index] = rng_at(input, index);
    for (uint32_t g = 0; g < layout->n_groups; g++) {
        uint64_t sum = 0;
        for (uint32_t i = first_seen(layout->window[g], index); i <= index; i++)
            sum += o->cells[i] + g;
        o->memory = rng_at(o->memory, sum);
    }
}

static uint64_t *cell(struct fake_model *m, const struct step_seq *seq, uint32_t g, uint32_t i) {
    return &m->cells[seq->pages[g][i / KV_PAGE_TOKENS]][i % KV_PAGE_TOKENS];
}

static uint32_t input_at(const struct step *step, uint32_t at, int32_t token) {
    for (uint32_t r = 0; r < step->n_rows; r++) {
        const struct step_rows *rows = &step->rows[r];
        if (at < rows->at || at >= rows->at + rows->n)
            continue;
        float row[FAKE_HIDDEN];
        size_t offset = dtype_size(rows->type) * FAKE_HIDDEN * (at - rows->at);
        dtype_convert(row, DTYPE_F32, (const char *)rows->data + offset, rows->type, FAKE_HIDDEN);
        assert_true(row[0] == row[1]);
        return FAKE_VOCAB + (uint32_t)row[0];
    }
    return (uint32_t)token;
}

static void write_pages(struct fake_model *m, const struct step *step, const struct step_seq *seq,
                        uint32_t at) {
    struct fake_slot *slot = &m->slots[seq->slot];
    if (seq->n_past == 0)
        *slot = (struct fake_slot){.last_sampled = -1};
    if (!m->info.recurrent && m->info.caching && seq->tokens)
        *slot =
            (struct fake_slot){.n_seen = seq->n_past,
                               .poisoned = slot->poisoned && slot->owner == seq->sampling->seed};
    slot->owner = seq->sampling->seed;
    assert_int_equal(slot->n_seen, seq->n_past);
    assert_true(!seq->skipped || seq->tokens == seq->skipped + seq->n_past);
    assert_in_range(seq->n_new, 1, m->info.max_model_len - !seq->readout.n - seq->n_past);
    assert_true(seq->tokens || (seq->n_new == 1 && slot->last_sampled >= 0));
    for (uint32_t i = 0; i < seq->n_new; i++) {
        uint32_t input = input_at(step, at + i, seq->tokens ? seq->tokens[i] : slot->last_sampled);
        slot->poisoned |= input == FAKE_POISON;
        input += m->info.deterministic && seq->n_past >= seq->n_prompt ? FAKE_DECODED : 0;
        for (uint32_t g = 0; g < m->info.kv.n_groups; g++) {
            assert_true(seq->pages[g][(seq->n_past + i) / KV_PAGE_TOKENS] < m->info.kv_pages);
            *cell(m, seq, g, seq->n_past + i) = rng_at(input, seq->n_past + i) + g;
        }
    }
}

static void attend(struct fake_model *m, const struct step_seq *seq) {
    struct fake_slot *slot = &m->slots[seq->slot];
    uint32_t saved = 0;
    while (slot->n_seen < seq->n_past + seq->n_new) {
        slot->memory = m->info.recurrent ? slot->memory : 0;
        for (uint32_t g = 0; g < m->info.kv.n_groups; g++) {
            uint64_t sum = 0;
            for (uint32_t i = first_seen(m->info.kv.window[g], slot->n_seen); i <= slot->n_seen;
                 i++)
                sum += *cell(m, seq, g, i);
            slot->memory = rng_at(slot->memory, sum);
        }
        slot->n_seen++;
        if (saved < seq->n_snapshots && seq->snapshots[saved].len == slot->n_seen) {
            uint32_t to = seq->snapshots[saved++].slot;
            assert_in_range(to, m->info.max_seqs, m->info.max_seqs + m->info.n_snapshots - 1);
            m->slots[to] = *slot;
            m->slots[to].poisoned = false; /* poison ends a prompt, so no other has read it */
        }
    }
    assert_int_equal(saved, seq->n_snapshots);
}

/* A device makes them all at once, so none may depend on another. */
static void copy_all(struct copy_list list, void *blocks, size_t bytes) {
    for (const struct block_copy *c = list.items; c < list.items + list.n; c++) {
        for (const struct block_copy *other = list.items; other < list.items + list.n; other++)
            assert_true(c->to != other->from && (c == other || c->to != other->to));
        memcpy((char *)blocks + c->to * bytes, (char *)blocks + c->from * bytes, bytes);
    }
}

static void check_cuts(const struct runner_info *info, const struct step *step,
                       const struct step_seq *seq) {
    uint32_t end = seq->n_past + seq->n_new;
    bool decodes = seq->n_past >= seq->n_prompt;
    assert_true(!info->bidirectional || (seq->n_past == 0 && end == seq->n_prompt));
    if (!info->deterministic)
        return;
    assert_true(decodes == (step->seqs[0].n_past >= step->seqs[0].n_prompt));
    if (decodes) {
        assert_true(seq->n_new == 1 && !seq->n_snapshots);
        return;
    }
    assert_true(seq->n_past % DETERMINISTIC_GRID == 0);
    assert_true(end == seq->n_prompt || (end < seq->n_prompt && end % DETERMINISTIC_GRID == 0));
    for (uint32_t i = 0; i < seq->n_snapshots; i++)
        assert_true(seq->snapshots[i].len % DETERMINISTIC_GRID == 0);
}

static void note_sample(struct fake_model *m, const struct step_seq *seq) {
    struct fake_sample *s = &m->samples[m->n_samples++];
    *s = (struct fake_sample){seq->slot, seq->sampling->top_logprobs, seq->n_biases,
                              seq->sampling->seed, .masked = seq->masked};
    assert_true(seq->n_biases <= COUNT_OF(s->biases) && !seq->readout.n);
    for (uint32_t i = 0; i < seq->n_biases; i++)
        s->biases[i] = seq->biases[i];
}

void fake_model_sample(struct fake_model *m, struct fake_results *out) {
    for (uint32_t i = 0, n_masks = 0; i < m->n_samples; i++) {
        const struct fake_sample *s = &m->samples[i];
        struct fake_slot *slot = &m->slots[s->slot];
        uint64_t allowed = UINT64_MAX;
        if (s->masked)
            memcpy(&allowed, m->masks[n_masks++], sizeof allowed);
        int32_t token = fake_choose(slot->memory, s->seed, s->biases, s->n_biases, allowed);
        out->sampled[i] =
            (struct sampled){.token = token, .broken = slot->poisoned, .logprob = (float)-token};
        for (uint32_t k = 0; k < s->top_logprobs; k++)
            out->sampled[i].top_tokens[k] = token + (int32_t)k;
        slot->last_sampled = token;
    }
    m->n_samples = 0;
}

bool fake_model_run(struct fake_model *m, const struct step *step, struct fake_results *out) {
    assert_int_equal(m->n_samples, 0);
    uint32_t n_tokens = 0, slots_seen = 0;
    assert_in_range(step->n_seqs, 1, m->info.max_seqs);
    copy_all(step->page_loads, m->cells, sizeof m->cells[0]);
    copy_all(step->slot_loads, m->slots, sizeof m->slots[0]);
    /* As on a device, every write comes before any read. */
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        const struct step_seq *seq = &step->seqs[i];
        assert_true(seq->slot < m->info.max_seqs && !(slots_seen >> seq->slot & 1));
        assert_true(seq->n_new > 1 || n_tokens == i);
        slots_seen |= 1U << seq->slot;
        check_cuts(&m->info, step, seq);
        write_pages(m, step, seq, n_tokens);
        n_tokens += seq->n_new;
    }
    assert_in_range(n_tokens, 1,
                    step->n_seqs > 1 ? m->info.max_batched_tokens : runner_most_tokens(&m->info));
    bool waits = false;
    for (uint32_t i = 0, n_readouts = 0; i < step->n_seqs; i++) {
        const struct step_seq *seq = &step->seqs[i];
        attend(m, seq);
        for (uint32_t k = 0; k < seq->readout.n; k++)
            out->readouts[n_readouts][k] =
                fake_readout(m->slots[seq->slot].memory, seq->readout.rows[k]);
        n_readouts += seq->readout.n > 0;
        waits |= seq->masked;
        if (seq->sample)
            note_sample(m, seq);
    }
    copy_all(step->page_saves, m->cells, sizeof m->cells[0]);
    if (!waits)
        fake_model_sample(m, out);
    return !waits;
}
