/* The scheduler between a fake router and a fake model, through seeded schedules with tiny pools,
 * prompts that share starts, windows, late and lost rows, pauses, cancels and two steps in flight;
 * with grammars and readouts, and in the deterministic and bidirectional modes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "tests/unit/worker/draft.h"
#include "worker/kv_plan.h"
#include "worker/scheduler_state.h"

enum { SCHEDULES = 20000, MAX_REQUESTS = 12, MAX_ROUNDS = 100000 };
#define STALL_NS (100 * NS_PER_S)

enum fault {
    NO_FAULT,
    CANCELS,
    PAUSES,
    NEVER_READS,
    LOSES_ROWS,
    POISONED,
    LOSES_LINK,
    FAULT_KINDS
};

struct transfer {
    bool under_way, asked_before;
    uint32_t sent;
    uint64_t due;
};

struct request {
    struct draft draft;
    struct link *link;
    enum fault fault;
    uint64_t submit_at, fault_at;
    bool submitted, paused, cancelled, ended;
    uint32_t answer[FAKE_MAX_LEN], answer_len, next_index, may_reuse;
    uint64_t memory; /* after the prompt */
    Pb__Finish finish;
    struct transfer transfers[DRAFT_MAX_SPANS];
};

/* What the schedules really reached. */
static struct {
    uint64_t preemptions, rows_asked_again, overlapped_steps, tokens_on_device, resumed, cancelled;
    uint64_t hits, page_loads, slot_loads, skipped;
    uint64_t late_masks, followers, replays, grid_hits, packed_wholes, overdrafts;
    uint64_t finishes[PB__FINISH__FINISH_READOUT + 1];
} seen;

struct world {
    struct rng rng;
    uint64_t now;
    struct sched *sched;
    struct fake_model model;
    bool synchronous;
    struct fake_results results[STEPS_IN_FLIGHT];
    bool awaits_masks;
    uint64_t done_at[STEPS_IN_FLIGHT], n_launched, n_committed;
    struct request requests[MAX_REQUESTS];
    uint32_t n_requests;
    char links[2];
};

static uint32_t between(struct world *w, uint32_t low, uint32_t high) {
    return low + rng_below(&w->rng, high - low + 1);
}

static bool one_in(struct world *w, uint32_t n) {
    return rng_below(&w->rng, n) == 0;
}

/* Mostly like a step, and now and then longer than a stalled sequence keeps its place. */
static uint64_t some_time(struct world *w) {
    return between(w, 1, one_in(w, 12) ? 3000000 : 20000) * NS_PER_US;
}

/* Both links use the same keys. */
static struct request *request_of(struct world *w, const struct seq_id *id) {
    size_t link = (size_t)((char *)id->link - w->links);
    struct request *r = &w->requests[id->key.request * 4 + link * 2 + id->key.attempt];
    assert_true(r->submitted && !r->cancelled && !r->ended);
    return r;
}

static void on_output(void *context, const struct seq_id *id, const Pb__Output *output,
                      const float *logits) {
    (void)logits;
    struct request *r = request_of(context, id);
    const Pb__Submit *submit = &r->draft.submit;
    r->ended = output->finish != PB__FINISH__FINISH_NONE;
    seen.finishes[output->finish]++;
    if (output->finish == PB__FINISH__FINISH_REFUSED) {
        assert_true(!output->has_token && strstr(output->reason, "--max-queued"));
    } else if (output->finish == PB__FINISH__FINISH_FAILED) {
        assert_true(r->fault == NEVER_READS || r->fault == LOSES_ROWS);
    } else if (output->finish == PB__FINISH__FINISH_NOT_FINITE) {
        assert_int_equal(r->fault, POISONED);
    } else if (submit->readout) {
        assert_true(output->finish == PB__FINISH__FINISH_READOUT && !output->has_token);
        assert_true(output->cached_tokens <= r->may_reuse);
        assert_int_equal(output->n_logits, submit->readout->n_rows);
        for (size_t k = 0; k < output->n_logits; k++)
            assert_true(output->logits[k] == fake_readout(r->memory, submit->readout->rows[k]));
    } else {
        seen.grid_hits +=
            output->cached_tokens && ((struct world *)context)->model.info.deterministic;
        assert_true(output->has_token && r->fault != POISONED);
        seen.hits += output->cached_tokens > 0;
        assert_true(output->cached_tokens <= r->may_reuse);
        assert_int_equal(output->index, r->next_index++);
        assert_int_equal(output->token, r->answer[output->index]);
        assert_int_equal(output->finish, r->next_index == r->answer_len ? r->finish : 0);
        assert_true(output->logprob == (submit->logprobs ? -(float)output->token : 0));
        assert_int_equal(output->n_top_tokens, submit->top_logprobs);
        for (size_t k = 0; k < output->n_top_tokens; k++)
            assert_int_equal(output->top_tokens[k], output->token + k);
    }
}

static void on_want_rows(void *context, const struct seq_id *id, const Pb__WantRows *want) {
    struct world *w = context;
    struct request *r = request_of(w, id);
    for (size_t i = 0; i < want->n_spans; i++) {
        assert_true(want->spans[i] < r->draft.submit.n_spans);
        struct transfer *t = &r->transfers[want->spans[i]];
        assert_false(t->under_way);
        seen.rows_asked_again += t->asked_before;
        bool lost = r->fault == LOSES_ROWS && one_in(w, 2);
        *t = (struct transfer){true, true, .due = lost ? SCHED_NEVER : w->now + some_time(w)};
    }
}

static uint32_t prompt_input(const struct draft *d, uint32_t index) {
    for (size_t i = 0; i < d->submit.n_spans; i++)
        if (index >= d->spans[i].start && index < d->spans[i].start + d->spans[i].rows)
            return FAKE_VOCAB + draft_row_value(d, index);
    return d->tokens[index];
}

static void work_out_answer(struct request *r, const struct runner_info *info) {
    const struct draft *d = &r->draft;
    struct fake_oracle oracle = {0};
    for (uint32_t i = 0; i < d->submit.prompt_len; i++)
        fake_oracle_read(&oracle, info, prompt_input(d, i));
    r->memory = oracle.memory;
    while (!r->finish && !d->submit.readout) {
        struct token_bias biases[2 * DRAFT_MAX_IDS];
        uint32_t n = 0;
        for (size_t i = 0; i < d->sampling.n_bias_tokens; i++)
            biases[n++] = (struct token_bias){(int32_t)d->bias_tokens[i], d->bias_values[i]};
        for (size_t i = 0; i < d->submit.n_stop_tokens && r->answer_len < d->submit.min_tokens; i++)
            biases[n++] = (struct token_bias){(int32_t)d->stop_tokens[i], -INFINITY};
        uint32_t last = r->answer_len ? r->answer[r->answer_len - 1] : 0;
        uint64_t allowed = d->submit.grammar.len ? draft_allowed_after(last) : UINT64_MAX;
        uint32_t token = (uint32_t)fake_choose(oracle.memory, d->sampling.seed, biases, n, allowed);
        r->answer[r->answer_len++] = token;
        fake_oracle_read(&oracle, info, token + (info->deterministic ? FAKE_DECODED : 0));
        if (r->answer_len == d->submit.max_tokens || oracle.n == info->max_model_len)
            r->finish = PB__FINISH__FINISH_LENGTH;
        for (size_t i = 0; i < d->submit.n_stop_tokens; i++)
            if (token == d->stop_tokens[i])
                r->finish = PB__FINISH__FINISH_STOP;
    }
}

static void invent_prompt(struct world *w, struct draft *d, uint32_t index) {
    uint32_t longest = one_in(w, 4) || w->model.info.deterministic ? 150 : 40;
    uint32_t len = between(w, 1, MIN(w->model.info.max_model_len - 1, longest));
    draft_begin(d, index / 4, len, between(w, 1, one_in(w, 4) ? 100 : 24));
    d->key.attempt = index % 2;
    d->sampling.seed = rng_next(&w->rng);
    for (uint32_t i = 0; i < len; i++)
        d->tokens[i] = rng_below(&w->rng, FAKE_POISON);
    for (uint32_t at = 0, n = one_in(w, 3) ? 0 : between(w, 1, DRAFT_MAX_SPANS); n > 0; n--) {
        at += one_in(w, 2) ? 0 : between(w, 0, 9);
        if (at >= len)
            break;
        uint32_t rows = between(w, 1, MIN(len - at, 20));
        draft_add_span(d, at, rows);
        at += rows;
    }
}

/* Makes the prompt start like an earlier one, often to its end, and now and then with another
 * picture in the same place or under another salt. */
static void share_start(struct world *w, struct request *r, const struct draft *earlier) {
    struct draft *d = &r->draft;
    uint32_t len =
        one_in(w, 2) ? earlier->submit.prompt_len : between(w, 1, earlier->submit.prompt_len);
    uint32_t more = between(w, 0, 20);
    d->submit.n_tokens = d->submit.prompt_len = MIN(len + more, w->model.info.max_model_len - 1);
    memcpy(d->tokens, earlier->tokens, len * sizeof *d->tokens);
    d->submit.n_spans = d->submit.n_marks = 0;
    for (size_t i = 0;
         i < earlier->submit.n_spans && earlier->spans[i].start + earlier->spans[i].rows <= len;
         i++) {
        draft_add_span(d, earlier->spans[i].start, earlier->spans[i].rows);
        if (!one_in(w, 12))
            d->contents[i][0] = earlier->contents[i][0];
        if (one_in(w, 30))
            d->spans[i].content.len = 0;
    }
    for (size_t i = 0; i < earlier->submit.n_marks && earlier->marks[i] <= len; i++)
        d->marks[d->submit.n_marks++] = earlier->marks[i];
    if (one_in(w, 8)) {
        d->submit.cache_salt =
            (ProtobufCBinaryData){sizeof d->sampling.seed, (uint8_t *)&d->sampling.seed};
        r->may_reuse = 0;
    }
}

/* As a chat's next turn does, where the earlier prompt is shared whole. */
static void repeat_answer(struct draft *d, const struct request *earlier) {
    uint32_t start = earlier->draft.submit.prompt_len;
    for (uint32_t i = 0; i < earlier->answer_len && start + i < d->submit.prompt_len; i++)
        d->tokens[start + i] = earlier->answer[i];
}

static void invent_ending(struct world *w, struct request *r) {
    const struct runner_info *info = &w->model.info;
    if (info->readout_rows || one_in(w, 6)) {
        for (uint32_t i = 0; i < DRAFT_MAX_IDS; i++)
            r->draft.readout_rows[i] = rng_below(&w->rng, FAKE_VOCAB);
        draft_read_out(&r->draft, info, between(w, 1, DRAFT_MAX_IDS));
    } else if (one_in(w, 5)) {
        draft_constrain(&r->draft);
    }
}

static void invent_settings(struct world *w, struct draft *d) {
    d->submit.n_stop_tokens = between(w, 0, DRAFT_MAX_IDS);
    d->sampling.n_bias_tokens = d->sampling.n_bias_values = between(w, 0, DRAFT_MAX_IDS);
    for (uint32_t i = 0; i < DRAFT_MAX_IDS; i++) {
        d->stop_tokens[i] = between(w, 0, 5);
        d->bias_tokens[i] = i;
        d->bias_values[i] = (rng_unit(rng_next(&w->rng)) - 0.5F) / 8;
    }
    d->submit.min_tokens = one_in(w, 2) ? 0 : between(w, 0, d->submit.max_tokens);
    d->sampling.repetition_penalty = one_in(w, 2) ? 1 : 2;
    d->submit.logprobs = one_in(w, 3);
    d->submit.top_logprobs = d->submit.logprobs ? between(w, 0, MAX_TOP_LOGPROBS) : 0;
    d->submit.priority = one_in(w, 4) ? (int32_t)between(w, 0, 2) - 1 : 0;
}

static void invent_request(struct world *w, uint32_t index) {
    struct request *r = &w->requests[index];
    struct draft *d = &r->draft;
    invent_prompt(w, d, index);
    for (uint32_t at = between(w, 1, 60);
         at <= d->submit.prompt_len && d->submit.n_marks < DRAFT_MAX_IDS; at += between(w, 1, 40))
        d->marks[d->submit.n_marks++] = at;
    r->may_reuse = w->model.info.caching ? FAKE_MAX_LEN : 0;
    uint32_t back = one_in(w, 2) ? MIN(index, 1) : rng_below(&w->rng, index + 1);
    const struct request *earlier = r - back;
    if (earlier != r && earlier->fault != POISONED && !one_in(w, 4)) {
        share_start(w, r, &earlier->draft);
        repeat_answer(d, earlier);
    }
    invent_settings(w, d);
    invent_ending(w, r);
    d->submit.more = one_in(w, 2);
    r->link = (struct link *)&w->links[index / 2 % 2];
    r->fault = one_in(w, 2) ? NO_FAULT : (enum fault)rng_below(&w->rng, FAULT_KINDS);
    if (r->fault == LOSES_LINK && !one_in(w, 4))
        r->fault = PAUSES;
    if (r->fault == POISONED && d->submit.readout)
        r->fault = NO_FAULT;
    if (r->fault == POISONED) {
        d->submit.n_spans = 0;
        d->tokens[d->submit.prompt_len - 1] = FAKE_POISON;
    }
    r->submit_at = w->now + 4 * some_time(w);
    if (earlier != r && earlier->draft.submit.more)
        r->submit_at = earlier->submit_at;
    r->fault_at = r->submit_at + 5 * some_time(w);
    work_out_answer(r, &w->model.info);
    /* The fake model's caches drop poison, which a resumed request could so be spared. */
    if (r->answer_len && r->fault != POISONED && one_in(w, 5)) {
        r->next_index = rng_below(&w->rng, r->answer_len);
        memcpy(d->tokens + d->submit.prompt_len, r->answer, r->next_index * sizeof *r->answer);
        d->submit.n_tokens += r->next_index;
        seen.resumed += r->next_index > 0;
    }
}

static void invent_world(struct world *w) {
    struct runner_info *info = &w->model.info;
    *info = (struct runner_info){.vocab_size = FAKE_VOCAB, .hidden = FAKE_HIDDEN};
    info->max_model_len = between(w, 2, FAKE_MAX_LEN);
    info->max_seqs = between(w, 1, FAKE_MAX_SEQS);
    info->max_batched_tokens = between(w, 1, one_in(w, 2) ? 8 : 100);
    info->recurrent = one_in(w, 2);
    info->deterministic = one_in(w, 3);
    info->bidirectional = one_in(w, 7);
    info->readout_rows = info->bidirectional || one_in(w, 20) ? FAKE_VOCAB : 0;
    if (info->deterministic) {
        info->max_model_len = MAX(info->max_model_len, between(w, 2, FAKE_MAX_LEN));
        info->max_batched_tokens = ROUND_UP(info->max_batched_tokens, DETERMINISTIC_GRID);
    }
    if (one_in(w, 3))
        info->stream_tokens = runner_grain(info) * between(w, 1, 9);
    info->caching = !info->bidirectional && !one_in(w, 4);
    info->n_snapshots = info->recurrent && info->caching ? between(w, 0, FAKE_MAX_SNAPSHOTS) : 0;
    info->kv.n_groups = between(w, 1, 3);
    for (uint32_t g = 0; g < info->kv.n_groups; g++)
        info->kv.window[g] = one_in(w, 2) ? 0 : between(w, 1, 50);
    /* At times so few that one long sequence fits only in the shortest chunks. */
    info->kv_pages = (uint32_t)kv_plan_pages(&info->kv, info->max_model_len, runner_grain(info));
    info->kv_pages += one_in(w, 3) ? 0 : between(w, 0, one_in(w, 2) ? 20 : 150);

    struct sched_config config = {.model = *info, .stall_ns = STALL_NS};
    config.row_bytes = sizeof(float) * FAKE_HIDDEN * between(w, 0, one_in(w, 2) ? 30 : 500);
    config.max_queued = one_in(w, 10) ? 2 : MAX_REQUESTS;
    config.max_queued_bytes = sizeof(struct seq) * (one_in(w, 10) ? 4 : 1000);
    w->sched = sched_new(&config, &(struct sched_sink){on_output, on_want_rows, w});
    for (size_t i = 0; i < COUNT_OF(w->links); i++)
        sched_vocabulary(w->sched, (struct link *)&w->links[i], draft_vocabulary());
    w->synchronous = one_in(w, 4);
    w->n_requests = between(w, 1, MAX_REQUESTS);
    for (uint32_t i = 0; i < w->n_requests; i++)
        invent_request(w, i);
}

static void cancel(struct request *r) {
    seen.cancelled += !r->ended && !r->cancelled;
    r->cancelled = true;
}

static void misbehave(struct world *w, struct request *r) {
    r->fault_at = SCHED_NEVER;
    if (r->fault == CANCELS) {
        sched_cancel(w->sched, r->link, &r->draft.key);
        cancel(r);
    } else if (r->fault == LOSES_LINK) {
        sched_cancel_link(w->sched, r->link);
        sched_vocabulary(w->sched, r->link, draft_vocabulary());
        for (uint32_t i = 0; i < w->n_requests; i++)
            if (w->requests[i].link == r->link && w->requests[i].submitted)
                cancel(&w->requests[i]);
    } else if (r->fault == PAUSES || r->fault == NEVER_READS) {
        Pb__Pause pause = PB__PAUSE__INIT;
        pause.key = &r->draft.key;
        pause.paused = r->paused = !r->paused;
        sched_pause(w->sched, r->link, &pause, w->now);
        if (r->fault == PAUSES && (r->paused || !one_in(w, 3)))
            r->fault_at = w->now + some_time(w);
    }
}

/* Also for a request that is over, whose rows are stale. */
static void send_piece(struct world *w, struct request *r, uint32_t span) {
    struct transfer *t = &r->transfers[span];
    uint32_t left = r->draft.spans[span].rows - t->sent;
    uint32_t n = one_in(w, 2) ? left : between(w, 1, left);
    Pb__Rows rows = draft_rows(&r->draft, span, t->sent, n, one_in(w, 2) ? DTYPE_F32 : DTYPE_BF16);
    t->sent += n;
    t->under_way = n < left;
    t->due = w->now + some_time(w) / 4;
    sched_rows(w->sched, r->link, &rows, w->now);
    free(rows.rows.data);
}

static void play_router(struct world *w, struct request *r) {
    if (!r->submitted && r->submit_at <= w->now) {
        r->submitted = true;
        sched_submit(w->sched, r->link, &r->draft.submit, w->now);
    }
    if (r->fault_at <= w->now)
        misbehave(w, r);
    for (uint32_t span = 0; span < DRAFT_MAX_SPANS; span++)
        if (r->transfers[span].under_way && r->transfers[span].due <= w->now)
            send_piece(w, r, span);
}

static uint64_t next_event(const struct world *w) {
    uint64_t next = SCHED_NEVER;
    if (w->n_committed < w->n_launched - w->awaits_masks)
        next = w->done_at[w->n_committed % STEPS_IN_FLIGHT];
    for (const struct request *r = w->requests; r < w->requests + w->n_requests; r++) {
        next = MIN(next, r->submitted ? r->fault_at : r->submit_at);
        for (uint32_t span = 0; span < DRAFT_MAX_SPANS; span++)
            if (r->transfers[span].under_way)
                next = MIN(next, r->transfers[span].due);
    }
    return next;
}

static void launch(struct world *w, const struct step *step) {
    uint64_t in_flight = w->n_launched - w->n_committed;
    assert_true(in_flight < STEPS_IN_FLIGHT);
    seen.overlapped_steps += in_flight;
    seen.tokens_on_device += step->seqs[0].tokens == NULL;
    seen.page_loads += step->page_loads.n;
    seen.slot_loads += step->slot_loads.n;
    uint32_t skipped = 0;
    for (uint32_t i = 0; i < step->n_seqs; i++)
        skipped += step->seqs[i].skipped ? step->seqs[i].n_past : 0;
    assert_true(skipped <= w->model.info.max_model_len);
    seen.skipped += skipped > 0;
    uint64_t start = in_flight ? w->done_at[w->n_committed % STEPS_IN_FLIGHT] : w->now;
    uint64_t place = w->n_launched++ % STEPS_IN_FLIGHT;
    const struct step_seq *first = &step->seqs[0];
    seen.replays +=
        w->model.info.deterministic && first->n_past >= first->n_prompt && !first->sample;
    seen.packed_wholes += w->model.info.bidirectional && step->n_seqs > 1;
    w->awaits_masks = !fake_model_run(&w->model, step, &w->results[place]);
    seen.late_masks += w->awaits_masks && !sched_masks_due(w->sched);
    w->done_at[place] = start + between(w, 100, 6000) * NS_PER_US;
    if (w->synchronous)
        w->now = w->done_at[place];
}

/* The budget that `user` shares with the others of its link. */
static void check_rows(const struct sched *s, const struct seq *user) {
    const struct row_budget *budget = user->spans.budget;
    uint64_t rows = 0, spans = 0, users = 0, holders = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        if (seq->id.link != user->id.link)
            continue;
        uint64_t before = spans;
        users++;
        for (uint32_t i = 0; i < seq->spans.count; i++) {
            rows += seq->spans.items[i].held ? seq->spans.items[i].rows : 0;
            spans += seq->spans.items[i].held;
        }
        holders += spans > before;
    }
    assert_true(rows == budget->used && users == budget->users);
    assert_true(rows <= budget->limit || spans == 1 || (holders == 1 && user->grain > 1));
    seen.overdrafts += rows > budget->limit && spans > 1;
}

static void check_accounts(const struct sched *s) {
    uint64_t pages = s->kv.pages.n_free, slots = s->kv.slots.n_free, named = 0;
    bool held[FAKE_MAX_PAGES] = {0};
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        const struct seq *seq = s->seqs[rank];
        slots += seq->kv.resident;
        seen.followers += seq->following;
        for (uint32_t g = 0; g < s->kv.layout.n_groups; g++) {
            uint32_t owned = seq->kv.end - seq->kv.first[g], window = s->kv.layout.window[g];
            assert_true(!window || owned <= CEIL_DIV(window, KV_PAGE_TOKENS) + 1);
            for (uint32_t p = seq->kv.first[g]; p < seq->kv.end; p++)
                held[seq->kv.lists[g][p]] = true;
            if (g < seq->kv.n_sources)
                held[seq->kv.sources[g]] = true;
            named += owned;
        }
        if (rank == 0 || seq->id.link != s->seqs[rank - 1]->id.link)
            check_rows(s, seq);
    }
    for (uint32_t page = 0; page < s->kv.pages.size; page++)
        pages += held[page];
    assert_int_equal(pages, s->kv.pages.size);
    assert_true(named <= UINT64_C(2) * s->kv.pages.size); /* which sizes the step's tables */
    assert_int_equal(slots, s->kv.slots.size);
}

static void run_world(struct world *w) {
    for (uint32_t round = 0; w->now != SCHED_NEVER; round++) {
        assert_true(round < MAX_ROUNDS);
        for (uint32_t i = 0; i < w->n_requests; i++)
            play_router(w, &w->requests[i]);
        while (w->n_committed < w->n_launched - w->awaits_masks &&
               w->done_at[w->n_committed % STEPS_IN_FLIGHT] <= w->now) {
            const struct fake_results *done = &w->results[w->n_committed++ % STEPS_IN_FLIGHT];
            sched_commit(w->sched,
                         &(struct step_result){done->sampled, .readouts = done->readouts[0]},
                         w->now);
        }
        if (sched_masks_due(w->sched)) {
            sched_write_masks(w->sched, w->model.masks[0]);
            fake_model_sample(&w->model, &w->results[(w->n_launched - 1) % STEPS_IN_FLIGHT]);
            w->awaits_masks = false;
        }
        uint64_t wake;
        const struct step *step = sched_plan(w->sched, w->now, &wake);
        check_accounts(w->sched);
        if (step)
            launch(w, step);
        else
            w->now = MAX(w->now, MIN(wake, next_event(w)));
    }
}

static uint64_t running_seed;

static void every_request_ends_once_with_its_own_tokens(void **state) {
    (void)state;
    for (running_seed = 1; running_seed <= SCHEDULES; running_seed++) {
        struct world *w = xcalloc(1, sizeof *w);
        w->rng.seed = running_seed;
        w->now = 1;
        invent_world(w);
        run_world(w);
        for (uint32_t i = 0; i < w->n_requests; i++)
            assert_true(w->requests[i].ended || w->requests[i].cancelled);
        Pb__Load load = sched_load(w->sched);
        assert_int_equal(load.running + load.waiting + load.kv_pages_used, 0);
        assert_int_equal(w->sched->kv.snapshots.n_free, w->model.info.n_snapshots);
        assert_int_equal(load.steps, w->n_launched);
        seen.preemptions += load.preemptions;
        sched_free(w->sched);
        free(w);
    }
    const uint64_t counts[] = {seen.preemptions,
                               seen.rows_asked_again,
                               seen.overlapped_steps,
                               seen.tokens_on_device,
                               seen.resumed,
                               seen.cancelled,
                               seen.hits,
                               seen.page_loads,
                               seen.slot_loads,
                               seen.skipped,
                               seen.late_masks,
                               seen.followers,
                               seen.replays,
                               seen.grid_hits,
                               seen.packed_wholes,
                               seen.overdrafts,
                               seen.finishes[PB__FINISH__FINISH_READOUT],
                               seen.finishes[PB__FINISH__FINISH_STOP],
                               seen.finishes[PB__FINISH__FINISH_LENGTH],
                               seen.finishes[PB__FINISH__FINISH_REFUSED],
                               seen.finishes[PB__FINISH__FINISH_FAILED],
                               seen.finishes[PB__FINISH__FINISH_NOT_FINITE]};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        assert_in_range(counts[i], SCHEDULES / 40, UINT32_MAX);
    print_message("%" PRIu64 " tokens, %" PRIu64 " preemptions, %" PRIu64 " spans asked again\n",
                  seen.finishes[PB__FINISH__FINISH_NONE], seen.preemptions, seen.rows_asked_again);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_request_ends_once_with_its_own_tokens)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    if (running_seed <= SCHEDULES)
        print_error("the schedule of seed %" PRIu64 " failed\n", running_seed);
    return failures;
}
