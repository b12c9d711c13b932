#include "worker/runner.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "worker/memory_plan.h"
#include "worker/state_memory.h"
#include "worker/step_tables.h"

enum { MAX_GRAPH_SEQS = 512 };

/* Comes back from the device in one copy. */
struct results {
    uint32_t experts_touched; /* since the start, wrapping */
    struct sampled sampled[];
};

/* The host's side of one step in flight. */
struct flight {
    void *tables, *rows;
    struct results *results;
    float *logits;
};

struct step_size {
    uint32_t n_tokens, n_seqs, n_single, max_q_len, n_samples;
};

/* What rank 0 sends the other ranks for a step, before its tables. One of no tokens ends them. */
struct order {
    struct step_size size;
    uint32_t graph; /* its width, or 0 */
    uint32_t table_bytes;
    struct step_extras extras;
};

struct runner {
    struct device *dev;
    struct model *model;
    struct runner_info info;

    struct state_memory state;
    void *tables;
    struct tensor rows, logits, scores;
    struct sampler_state sampler;
    struct results *results;
    struct graph *graphs[MAX_GRAPH_SEQS + 1]; /* by number of one-token sequences */

    struct flight flights[STEPS_IN_FLIGHT];
    uint64_t launched, collected;
    uint32_t experts_touched;
    bool ready;
};

_Static_assert((int)STEPS_IN_FLIGHT <= (int)DEVICE_FENCES, "each step in flight needs a fence");

static uint32_t widest_step(const struct runner *r) {
    return MIN(r->info.max_seqs, r->info.max_batched_tokens);
}

static size_t results_bytes(uint32_t n) {
    return sizeof(struct results) + n * sizeof(struct sampled);
}

static struct step_tables tables_of(const struct runner *r, void *base, struct step_size size) {
    return step_tables_at(base, r->info.kv.n_groups, size.n_tokens, size.n_seqs);
}

/* The part of a step that a graph can stand for, unless it has rounds. */
static void queue_step(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    const struct model *m = r->model;
    const struct step_extras *x = &order->extras;
    struct step_size size = order->size;
    struct step_tables t = tables_of(r, r->tables, size);
    struct layer_cache caches[MODEL_MAX_LAYERS];
    struct layer_state recurrent[MODEL_MAX_LAYERS];
    struct recurrent_round rounds[STEP_MAX_SNAPSHOTS];
    for (uint32_t i = 0; i < m->n_caches; i++) {
        caches[i] = state_memory_cache(&r->state, i);
        caches[i].rows = t.cache_rows[r->state.places[i].group];
        caches[i].seqs = t.attention[r->state.places[i].group];
    }
    for (uint32_t i = 0; i < m->n_recurrent; i++)
        recurrent[i] = state_memory_recurrent(&r->state, i);
    for (uint32_t i = 0; i < x->n_rounds; i++)
        rounds[i] =
            (struct recurrent_round){step_tables_copies(&t, x->rounds[i].saves),
                                     (struct deltanet_seq *)(t.tail + x->rounds[i].rest.word),
                                     x->rounds[i].rest.n, x->rounds[i].max_len};
    d->op->feed(d, &(struct feed_op){t.tokens, t.feeds, size.n_seqs, r->sampler});
    struct batch batch = {.n_tokens = size.n_tokens,
                          .positions = t.positions,
                          .page_table = t.tail,
                          .recurrent_seqs = t.recurrent,
                          .live_tokens = t.live_tokens,
                          .experts_touched = &r->results->experts_touched,
                          .caches = caches,
                          .recurrent = recurrent,
                          .rounds = rounds,
                          .n_rounds = x->n_rounds};
    if (size.n_single)
        batch.runs[batch.n_runs++] = (struct seq_run){0, size.n_single, 1};
    if (size.n_seqs > size.n_single)
        batch.runs[batch.n_runs++] =
            (struct seq_run){size.n_single, size.n_seqs - size.n_single, size.max_q_len};
    model_embed(m, &batch, t.tokens, r->rows, t.row_of);
    m->run_layers(m, &batch);
    struct tensor logits = tensor_rows(r->logits, 0, size.n_samples);
    model_finish(m, &batch, t.sample_tokens, size.n_samples);
    model_logits(m, logits, r->scores.data);
    /* Every rank samples the same token, and so has it for the next step. */
    if (size.n_samples)
        d->op->sample(d, &(struct sample_op){r->results->sampled, logits, r->scores, t.samples,
                                             (const struct token_bias *)t.tail, r->sampler});
}

static struct step_size decode_size(uint32_t n) {
    return (struct step_size){n, n, n, 1, n};
}

/* The size that the tables are laid out for. */
static struct step_size padded_size(const struct order *order) {
    return order->graph ? decode_size(order->graph) : order->size;
}

static void fill_tables(struct runner *r, struct flight *f, const struct step *step,
                        struct order *order) {
    struct step_tables t = tables_of(r, f->tables, padded_size(order));
    order->table_bytes = (uint32_t)step_tables_fill(&t, &r->info.kv, step, &order->extras);
}

/* The step, between what it loads from the prefix cache and what it saves there. */
static void queue_order(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    const struct step_extras *x = &order->extras;
    struct step_tables t = tables_of(r, r->tables, padded_size(order));
    d->op->copy_blocks(d, r->state.pages, step_tables_copies(&t, x->page_loads));
    d->op->copy_blocks(d, r->state.states, step_tables_copies(&t, x->slot_loads));
    d->op->copy_blocks(d, r->state.recent, step_tables_copies(&t, x->slot_loads));
    if (x->skipped.n)
        d->op->feed(d, &(struct feed_op){(int32_t *)t.tail,
                                         (struct feed_seq *)(t.tail + x->skipped.word),
                                         x->skipped.n, r->sampler});
    if (order->graph)
        d->op->replay(d, r->graphs[order->graph]);
    else
        queue_step(r, order);
    d->op->copy_blocks(d, r->state.pages, step_tables_copies(&t, x->page_saves));
}

/* Piece by piece, so that one is on its way while the next is being copied. */
static void upload_rows(struct runner *r, struct flight *f, const struct step *step) {
    struct tensor staged = r->rows;
    staged.data = f->rows;
    for (uint32_t i = 0, next = 0; i < step->n_rows; next += step->rows[i++].n) {
        const struct step_rows *rows = &step->rows[i];
        struct tensor piece = tensor_rows(staged, next, rows->n);
        dtype_convert(piece.data, piece.type, rows->data, rows->type, (size_t)rows->n * piece.cols);
        r->dev->op->upload(r->dev, tensor_row(r->rows, next), piece.data, tensor_bytes(piece));
    }
}

static struct step_size measure(const struct step *step) {
    struct step_size size = {.n_seqs = step->n_seqs};
    for (uint32_t s = 0; s < step->n_seqs; s++) {
        size.n_tokens += step->seqs[s].n_new;
        size.n_single += size.n_tokens == s + 1;
        size.max_q_len = MAX(size.max_q_len, step->seqs[s].n_new);
        size.n_samples += step->seqs[s].sample;
    }
    return size;
}

/* The next size that has a graph. */
static uint32_t graph_width(const struct runner *r, uint32_t n) {
    uint32_t grain = n <= 2 ? 1 : n <= 4 ? 4 : n <= 64 ? 8 : 32;
    return MIN(ROUND_UP(n, grain), widest_step(r));
}

static void share(struct runner *r, void *data, size_t bytes) {
    struct device *d = r->dev;
    if (!group_broadcast(&d->group, data, bytes) && d->error.code == ST_OK)
        error_set(&d->error, ST_DEVICE, "a rank of the tensor-parallel group has gone");
}

static struct flight *next_flight(struct runner *r) {
    assert(r->launched - r->collected < STEPS_IN_FLIGHT);
    return &r->flights[r->launched % STEPS_IN_FLIGHT];
}

/* The tables are in rank 0's flight, and come to the same place in the others. */
static void carry_out(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    struct flight *f = next_flight(r);
    share(r, f->tables, order->table_bytes);
    if (d->error.code == ST_OK) {
        d->op->upload(d, r->tables, f->tables, order->table_bytes);
        queue_order(r, order);
    }
    d->op->download(d, f->results, r->results, results_bytes(order->size.n_samples));
    for (size_t i = 0; f->logits && i < order->size.n_samples; i++)
        d->op->download(d, f->logits + i * r->logits.cols, tensor_row(r->logits, i),
                        r->logits.cols * sizeof(float));
    d->op->fence_set(d, r->launched++ % STEPS_IN_FLIGHT);
}

void runner_launch(struct runner *r, const struct step *step) {
    struct flight *f = next_flight(r);
    struct order order = {.size = measure(step)};
    assert(order.size.n_tokens <= r->info.max_batched_tokens && step->n_seqs <= widest_step(r));
    uint32_t width = graph_width(r, step->n_seqs);
    bool pauses = false;
    for (uint32_t s = 0; s < step->n_seqs; s++)
        pauses |= step->seqs[s].n_snapshots > 0;
    if (order.size.max_q_len == 1 && !pauses && width <= MAX_GRAPH_SEQS && r->graphs[width])
        order.graph = width;
    log_debug("step: %u sequences, %u tokens, graph %u", step->n_seqs, order.size.n_tokens,
              order.graph);
    fill_tables(r, f, step, &order);
    upload_rows(r, f, step);
    share(r, &order, sizeof order);
    carry_out(r, &order);
}

enum status runner_follow(struct runner *r, struct error *err) {
    for (;;) {
        struct order order = {0};
        struct step_result result;
        share(r, &order, sizeof order);
        if (!order.size.n_tokens)
            return device_status(r->dev, err);
        if (r->launched - r->collected == STEPS_IN_FLIGHT)
            TRY(runner_collect(r, &result, err));
        carry_out(r, &order);
    }
}

bool runner_ready(struct runner *r) {
    return r->dev->op->fence_passed(r->dev, r->collected % STEPS_IN_FLIGHT);
}

enum status runner_collect(struct runner *r, struct step_result *out, struct error *err) {
    assert(r->collected < r->launched);
    uint32_t index = r->collected++ % STEPS_IN_FLIGHT;
    const struct flight *f = &r->flights[index];
    r->dev->op->fence_wait(r->dev, index);
    *out = (struct step_result){f->results->sampled, f->logits, r->model->expert_blocks,
                                f->results->experts_touched - r->experts_touched};
    r->experts_touched = f->results->experts_touched;
    return device_status(r->dev, err);
}

static void reserve_scratch(struct runner *r, bool keep_logits) {
    struct device *d = r->dev;
    uint32_t vocab = r->model->vocab, slots = r->info.max_seqs, width = widest_step(r);
    bool leads = d->group.rank == 0;
    r->rows = device_tensor(d, d->act, leads ? r->info.max_batched_tokens : 0, r->model->hidden);
    r->logits = device_tensor(d, DTYPE_F32, width, vocab);
    r->scores = device_tensor(d, DTYPE_F32, width, vocab + 8 * d->group.size);
    r->sampler.vocab = vocab;
    r->sampler.last_token = device_alloc(d, slots * sizeof(int32_t));
    r->sampler.counts = device_alloc(d, sizeof(uint32_t) * slots * vocab);
    r->results = device_alloc(d, results_bytes(width));
    for (struct flight *f = r->flights; f < r->flights + STEPS_IN_FLIGHT; f++) {
        f->rows = device_alloc_host(d, tensor_bytes(r->rows));
        f->results = device_alloc_host(d, results_bytes(width));
        f->logits =
            keep_logits && leads ? device_alloc_host(d, sizeof(float) * width * vocab) : NULL;
    }
}

/* Cards differ in what is left of them, and the least has to do for all. */
static enum status agree_on_limits(struct runner *r, struct error *err) {
    const struct group *g = &r->dev->group;
    uint32_t *limits[] = {&r->info.kv_pages, &r->info.max_seqs, &r->info.max_model_len,
                          &r->info.n_snapshots};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        uint32_t theirs;
        if (g->rank > 0)
            group_send(g->sockets[0], limits[i], sizeof theirs);
        for (uint32_t rank = 1; g->rank == 0 && rank < g->size; rank++)
            if (group_receive(g->sockets[rank], &theirs, sizeof theirs))
                *limits[i] = MIN(*limits[i], theirs);
        share(r, limits[i], sizeof theirs); /* which also notices a rank that has gone */
    }
    return device_status(r->dev, err);
}

static enum status reserve_state(struct runner *r, const struct runner_config *config,
                                 struct error *err) {
    struct device *d = r->dev;
    const struct model *m = r->model;
    struct runner_info *info = &r->info;
    state_memory_plan(&r->state, m, &info->kv);
    info->recurrent = m->n_recurrent > 0;
    info->caching = config->caching;
    struct memory_facts facts = {
        .is_gpu = d->is_gpu,
        .ranks = d->group.size,
        .sharers = d->sharers,
        .allocated = d->allocated,
        .page_bytes = state_memory_page_bytes(&r->state),
        .slot_bytes = state_memory_slot_bytes(&r->state),
        .max_positions = m->max_positions,
    };
    if (d->op->memory)
        d->op->memory(d, &facts.total, &facts.available);
    TRY(memory_plan(config, &facts, info, err));
    TRY(agree_on_limits(r, err));

    state_memory_reserve(&r->state, info);
    size_t bytes = step_tables_capacity(info);
    r->tables = device_alloc(d, bytes);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        r->flights[i].tables = device_alloc_host(d, bytes);
    TRY(device_status(d, err));
    if (d->group.rank == 0)
        log_info(
            "memory on %s%s: %.0f MiB of weights and scratch, %.0f MiB in %u KV pages, %.0f MiB of "
            "recurrent state with %u snapshots; up to %u sequences of %u tokens, %u tokens a step",
            d->name, d->group.size > 1 ? ", for each rank" : "", mebibytes(facts.allocated),
            mebibytes(info->kv_pages * facts.page_bytes), info->kv_pages,
            mebibytes((info->max_seqs + info->n_snapshots) * facts.slot_bytes), info->n_snapshots,
            info->max_seqs, info->max_model_len, info->max_batched_tokens);
    return ST_OK;
}

/* A step that is all padding changes no state, but loads every kernel that its size uses. */
static enum status rehearse(struct runner *r, struct step_size size, struct error *err) {
    struct flight *f = &r->flights[0];
    struct order order = {.size = size};
    fill_tables(r, f, &(struct step){0}, &order);
    r->dev->op->upload(r->dev, r->tables, f->tables, order.table_bytes);
    queue_step(r, &order);
    return device_finish(r->dev, err);
}

static enum status warm_up(struct runner *r, bool graphs, struct error *err) {
    struct device *d = r->dev;
    for (uint32_t n = r->info.max_batched_tokens; n > 1; n = n * 3 / 4)
        TRY(rehearse(r, (struct step_size){n, 1, 0, n, 1}, err));
    for (uint32_t n = 1; graphs && n <= MIN(widest_step(r), (uint32_t)MAX_GRAPH_SEQS); n++) {
        if (graph_width(r, n) != n)
            continue;
        TRY(rehearse(r, decode_size(n), err));
        d->op->record_begin(d);
        queue_step(r, &(struct order){.size = decode_size(n)});
        r->graphs[n] = d->op->record_end(d);
    }
    return device_finish(d, err);
}

static enum status start(struct runner *r, const struct checkpoint *ckpt,
                         const struct device_options *device, const struct runner_config *config,
                         struct error *err) {
    struct runner_info *info = &r->info;
    bool gpu = r->dev->is_gpu;
    info->device = r->dev->name;
    info->max_seqs = config->max_seqs ? config->max_seqs : gpu ? 256 : 64;
    info->max_batched_tokens = config->max_batched_tokens ? config->max_batched_tokens
                               : gpu                      ? 8192
                                                          : 512;
    r->model =
        model_load(ckpt, r->dev, device->load_format == LOAD_DUMMY, info->max_batched_tokens, err);
    if (!r->model)
        return err->code;
    info->vocab_size = r->model->vocab;
    info->hidden = r->model->hidden;
    info->max_positions = r->model->max_positions;
    reserve_scratch(r, config->keep_logits);
    TRY(device_status(r->dev, err));
    TRY(reserve_state(r, config, err));
    return gpu ? warm_up(r, !device->enforce_eager, err) : ST_OK;
}

struct runner *runner_open(const struct checkpoint *ckpt, const struct device_options *device,
                           const struct runner_config *config, struct error *err) {
    struct runner *r = xcalloc(1, sizeof *r);
    r->dev = device_open(device, config->group, err);
    r->ready = r->dev && start(r, ckpt, device, config, err) == ST_OK;
    if (r->ready)
        return r;
    runner_close(r);
    return NULL;
}

void runner_close(struct runner *r) {
    if (!r)
        return;
    if (r->ready && r->dev->group.rank == 0 && r->dev->error.code == ST_OK)
        share(r, &(struct order){0}, sizeof(struct order));
    free(r->model);
    device_close(r->dev);
    free(r);
}

const struct runner_info *runner_info(const struct runner *r) {
    return &r->info;
}

uint32_t runner_progress(const struct runner *r) {
    return r->dev->op->progress(r->dev);
}
