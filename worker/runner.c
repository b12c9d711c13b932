#include "worker/runner_state.h"

#include <assert.h>

#include "lib/base/log.h"
#include "lib/compute/device.h"

_Static_assert((int)STEPS_IN_FLIGHT <= (int)DEVICE_FENCES, "each step in flight needs a fence");

struct staging {
    const struct step_rows *rows;
    const uint32_t *places; /* of each piece's first row in `to` */
    struct tensor to;
};

static void stage_piece(const void *context, uint32_t index) {
    const struct staging *s = context;
    const struct step_rows *rows = &s->rows[index];
    dtype_convert(tensor_row(s->to, s->places[index]), s->to.type, rows->data, rows->type,
                  (size_t)rows->n * s->to.cols);
}

/* The step waits for this copy, and one core takes 3 ms over the rows of five tiles. */
static void upload_rows(struct runner *r, struct flight *f, const struct step *step) {
    struct staging s = {step->rows, r->row_places, tensor_rows(r->rows, 0, 0)};
    s.to.data = f->rows;
    for (uint32_t i = 0; i < step->n_rows; s.to.rows += step->rows[i++].n)
        r->row_places[i] = s.to.rows;
    if (!s.to.rows)
        return;
    team_run(r->stagers, stage_piece, &s, step->n_rows, tensor_bytes(s.to));
    r->dev->op->upload(r->dev, r->rows.data, s.to.data, tensor_bytes(s.to));
}

/* Lengths of 1 choose the decode kernels, which some modes keep from every prompt token. */
static struct order measure(const struct runner *r, const struct step *step) {
    struct order order = {.size.n_seqs = step->n_seqs};
    struct step_size *size = &order.size;
    bool pauses = false;
    for (uint32_t s = 0; s < step->n_seqs; s++) {
        const struct step_seq *seq = &step->seqs[s];
        size->n_tokens += seq->n_new;
        size->n_single += size->n_tokens == s + 1;
        size->max_q_len = MAX(size->max_q_len, seq->n_new);
        order.n_samples += seq->sample;
        order.n_masks += seq->masked;
        order.n_readouts += seq->readout.n > 0;
        pauses |= seq->n_snapshots > 0;
    }
    if ((r->info.deterministic || r->info.bidirectional) &&
        step->seqs[0].n_past < step->seqs[0].n_prompt) {
        size->n_single = 0;
        size->max_q_len = MAX(size->max_q_len, 2);
    }
    size->n_samples = order.n_samples;
    size->n_readouts = order.n_readouts;
    uint32_t n_tokens = size->n_tokens, most_tokens = runner_most_tokens(&r->info);
    assert(n_tokens <= most_tokens && step->n_seqs <= runner_most_seqs(r));
    order.replayable = !pauses && graphs_pad(&r->graphs, size, most_tokens, runner_most_seqs(r));
    log_debug("step: %u sequences, %u tokens, graph %u", step->n_seqs, n_tokens,
              order.replayable ? size->n_tokens : 0);
    return order;
}

void runner_share(struct runner *r, void *data, size_t bytes) {
    struct device *d = r->dev;
    if (!group_broadcast(&d->group, data, bytes) && d->error.code == ST_OK)
        error_set(&d->error, ST_DEVICE, "a rank of the tensor-parallel group has gone");
}

static struct flight *next_flight(struct runner *r) {
    assert(r->launched - r->collected < STEPS_IN_FLIGHT);
    return &r->flights[r->launched % STEPS_IN_FLIGHT];
}

static void fetch_results(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    struct flight *f = next_flight(r);
    if (order->n_samples || r->model->expert_blocks)
        d->op->download(d, f->results, r->results, results_bytes(order->n_samples));
    if (order->n_readouts)
        d->op->download(d, f->readouts, r->readouts.data,
                        tensor_bytes(tensor_rows(r->readouts, 0, order->n_readouts)));
    for (size_t i = 0; f->logits && i < order->n_samples; i++)
        d->op->download(d, f->logits + i * r->logits.cols, tensor_row(r->logits, i),
                        r->logits.cols * sizeof(float));
    d->op->fence_set(d, r->launched++ % STEPS_IN_FLIGHT);
}

/* The tables are in rank 0's flight, and come to the same place in the others. */
static void carry_out(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    struct flight *f = next_flight(r);
    runner_share(r, f->tables, order->table_bytes);
    if (d->error.code == ST_OK) {
        d->op->upload(d, r->tables, f->tables, order->table_bytes);
        pass_queue(r, order);
    }
    if (order->n_masks)
        r->unsampled = *order;
    else
        fetch_results(r, order);
}

void runner_launch(struct runner *r, const struct step *step) {
    assert(!r->unsampled.n_masks);
    struct flight *f = next_flight(r);
    struct order order = measure(r, step);
    struct step_tables t = step_tables_at(f->tables, r->info.kv.n_groups, order.size);
    order.table_bytes = (uint32_t)step_tables_fill(&t, &r->info.kv, step, &order.extras);
    upload_rows(r, f, step);
    runner_share(r, &order, sizeof order);
    carry_out(r, &order);
}

uint32_t *runner_masks(struct runner *r) {
    return next_flight(r)->masks;
}

void runner_sample(struct runner *r) {
    struct device *d = r->dev;
    size_t bytes = r->unsampled.n_masks * mask_words(r->info.vocab_size) * sizeof *r->masks;
    runner_share(r, runner_masks(r), bytes);
    if (d->error.code == ST_OK) {
        d->op->upload(d, r->masks, runner_masks(r), bytes);
        pass_sample(r, r->unsampled.size);
    }
    fetch_results(r, &r->unsampled);
    r->unsampled.n_masks = 0;
}

enum status runner_follow(struct runner *r, struct error *err) {
    for (;;) {
        struct order order = {0};
        struct step_result result;
        runner_share(r, &order, sizeof order);
        if (!order.size.n_tokens)
            return device_status(r->dev, err);
        if (r->launched - r->collected == STEPS_IN_FLIGHT)
            TRY(runner_collect(r, &result, err));
        carry_out(r, &order);
        if (order.n_masks)
            runner_sample(r);
    }
}

bool runner_ready(struct runner *r) {
    return r->collected < r->launched &&
           r->dev->op->fence_passed(r->dev, r->collected % STEPS_IN_FLIGHT);
}

enum status runner_collect(struct runner *r, struct step_result *out, struct error *err) {
    assert(r->collected < r->launched);
    uint32_t index = r->collected++ % STEPS_IN_FLIGHT;
    const struct flight *f = &r->flights[index];
    r->dev->op->fence_wait(r->dev, index);
    *out =
        (struct step_result){f->results->sampled, f->logits, f->readouts, r->model->expert_blocks,
                             f->results->experts_touched - r->experts_touched};
    r->experts_touched = f->results->experts_touched;
    return device_status(r->dev, err);
}

const struct runner_info *runner_info(const struct runner *r) {
    return &r->info;
}

uint32_t runner_progress(const struct runner *r) {
    return r->dev->op->progress(r->dev);
}
