#include "worker/runner.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "worker/kv_plan.h"
#include "worker/memory_plan.h"
#include "worker/models/model.h"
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
};

struct runner {
    struct device *dev;
    struct model *model;
    struct runner_info info;

    struct kv_place places[MODEL_MAX_LAYERS];
    struct tensor k_planes[MODEL_MAX_LAYERS], v_planes[MODEL_MAX_LAYERS];
    struct layer_state recurrent[MODEL_MAX_LAYERS];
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

/* Everything a step does between its upload and its download. */
static void queue_step(struct runner *r, struct step_size size) {
    struct device *d = r->dev;
    const struct model *m = r->model;
    struct step_tables t =
        step_tables_at(r->tables, r->info.kv.n_groups, size.n_tokens, size.n_seqs);
    struct layer_cache caches[MODEL_MAX_LAYERS];
    for (uint32_t i = 0; i < m->n_caches; i++) {
        struct kv_place at = r->places[i];
        caches[i] = (struct layer_cache){r->k_planes[at.plane], r->v_planes[at.plane],
                                         t.cache_rows[at.group], t.attention[at.group]};
    }
    d->op->feed(d, &(struct feed_op){t.tokens, t.feeds, size.n_seqs, r->sampler});
    struct batch batch = {.n_tokens = size.n_tokens,
                          .positions = t.positions,
                          .page_table = t.tail,
                          .recurrent_seqs = t.recurrent,
                          .live_tokens = t.live_tokens,
                          .experts_touched = &r->results->experts_touched,
                          .caches = caches,
                          .recurrent = r->recurrent};
    if (size.n_single)
        batch.runs[batch.n_runs++] = (struct seq_run){0, size.n_single, 1};
    if (size.n_seqs > size.n_single)
        batch.runs[batch.n_runs++] =
            (struct seq_run){size.n_single, size.n_seqs - size.n_single, size.max_q_len};
    model_embed(m, &batch, t.tokens, r->rows, t.row_of);
    m->run_layers(m, &batch);
    struct tensor logits = tensor_rows(r->logits, 0, size.n_samples);
    model_logits(m, &batch, logits, t.sample_tokens, r->scores.data);
    /* Every rank samples the same token, and so has it for the next step. */
    if (size.n_samples)
        d->op->sample(d, &(struct sample_op){r->results->sampled, logits, r->scores, t.samples,
                                             (const struct token_bias *)t.tail, r->sampler});
}

static size_t fill_tables(struct runner *r, struct flight *f, const struct step *step,
                          struct step_size size) {
    struct step_tables t =
        step_tables_at(f->tables, r->info.kv.n_groups, size.n_tokens, size.n_seqs);
    return step_tables_fill(&t, &r->info.kv, step);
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

static struct step_size decode_size(uint32_t n) {
    return (struct step_size){n, n, n, 1, n};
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
        if (order->graph)
            d->op->replay(d, r->graphs[order->graph]);
        else
            queue_step(r, order->size);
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
    if (order.size.max_q_len == 1 && width <= MAX_GRAPH_SEQS && r->graphs[width])
        order.graph = width;
    log_debug("step: %u sequences, %u tokens, graph %u", step->n_seqs, order.size.n_tokens,
              order.graph);
    order.table_bytes =
        (uint32_t)fill_tables(r, f, step, order.graph ? decode_size(width) : order.size);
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
    uint32_t *limits[] = {&r->info.kv_pages, &r->info.max_seqs, &r->info.max_model_len};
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
    uint32_t planes = kv_plan_layers(m->window, m->n_caches, &info->kv, r->places);
    uint32_t width = m->heads.kv * m->heads.dim;
    uint32_t channels = deltanet_channels(&m->recurrence);
    size_t state_bytes = sizeof(float) * m->recurrence.v_heads * DELTANET_DIM * DELTANET_DIM;
    struct memory_facts facts = {
        .is_gpu = d->is_gpu,
        .ranks = d->group.size,
        .sharers = d->sharers,
        .allocated = d->allocated,
        .page_bytes = dtype_size(d->act) * 2 * planes * KV_PAGE_TOKENS * width,
        .slot_bytes =
            m->n_recurrent * (state_bytes + dtype_size(d->act) * DELTANET_TAPS * channels),
        .max_positions = m->max_positions,
    };
    if (d->op->memory)
        d->op->memory(d, &facts.total, &facts.available);
    TRY(memory_plan(config, &facts, info, err));
    TRY(agree_on_limits(r, err));

    for (uint32_t p = 0; p < planes; p++) {
        r->k_planes[p] = device_tensor(d, d->act, info->kv_pages * KV_PAGE_TOKENS, width);
        r->v_planes[p] = device_tensor(d, d->act, info->kv_pages * KV_PAGE_TOKENS, width);
    }
    for (uint32_t i = 0; i < m->n_recurrent; i++) {
        r->recurrent[i].states = device_alloc(d, info->max_seqs * state_bytes);
        r->recurrent[i].recent = device_tensor(d, d->act, info->max_seqs * DELTANET_TAPS, channels);
    }
    size_t bytes = step_tables_capacity(info->kv.n_groups, info->max_batched_tokens, widest_step(r),
                                        info->kv_pages);
    r->tables = device_alloc(d, bytes);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        r->flights[i].tables = device_alloc_host(d, bytes);
    TRY(device_status(d, err));
    if (d->group.rank == 0)
        log_info(
            "memory on %s%s: %.0f MiB of weights and scratch, %.0f MiB in %u KV pages, %.0f MiB of "
            "recurrent state; up to %u sequences of %u tokens, %u tokens a step",
            d->name, d->group.size > 1 ? ", for each rank" : "", mebibytes(facts.allocated),
            mebibytes(info->kv_pages * facts.page_bytes), info->kv_pages,
            mebibytes(info->max_seqs * facts.slot_bytes), info->max_seqs, info->max_model_len,
            info->max_batched_tokens);
    return ST_OK;
}

/* A step that is all padding changes no state, but loads every kernel that its size uses. */
static enum status rehearse(struct runner *r, struct step_size size, struct error *err) {
    struct flight *f = &r->flights[0];
    r->dev->op->upload(r->dev, r->tables, f->tables, fill_tables(r, f, &(struct step){0}, size));
    queue_step(r, size);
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
        queue_step(r, decode_size(n));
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
