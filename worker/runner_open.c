#include "worker/runner_state.h"

#include <stdlib.h>

#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "worker/memory_plan.h"

enum {
    BIDIRECTIONAL_TOKENS = 32768, /* the default length, since a step must hold all of it */
    /* Enough for a GPU's full speed, and a quarter of the pause that a whole step gives a stream.
     */
    STREAM_TOKENS = 2048,
    FEW_SEQS = 8,
    MAX_STAGERS = 4,
};

static void reserve_scratch(struct runner *r, bool keep_logits) {
    struct device *d = r->dev;
    uint32_t vocab = r->model->vocab, slots = r->info.max_seqs, width = runner_most_seqs(r);
    uint32_t samples = r->info.readout_rows ? 0 : width;
    size_t mask_bytes = samples * mask_words(vocab) * sizeof *r->masks;
    bool leads = d->group.rank == 0;
    r->rows = device_tensor(d, d->act, leads ? runner_most_tokens(&r->info) : 0, r->model->hidden);
    r->logits = device_tensor(d, DTYPE_F32, samples, vocab);
    r->scores = device_tensor(d, DTYPE_F32, samples, vocab + 8 * d->group.size);
    r->readouts = device_tensor(d, DTYPE_F32, width, MAX_READOUT_ROWS);
    r->masks = device_alloc(d, mask_bytes);
    r->sampler.vocab = vocab;
    r->sampler.last_token = device_alloc(d, slots * sizeof(int32_t));
    r->sampler.counts = device_alloc(d, samples ? sizeof(uint32_t) * slots * vocab : 0);
    r->results = device_alloc(d, results_bytes(width));
    for (struct flight *f = r->flights; f < r->flights + STEPS_IN_FLIGHT; f++) {
        f->rows = device_alloc_host(d, tensor_bytes(r->rows));
        f->results = device_alloc_host(d, results_bytes(width));
        f->masks = device_alloc_host(d, mask_bytes);
        f->readouts = device_alloc_host(d, tensor_bytes(r->readouts));
        f->logits =
            keep_logits && leads ? device_alloc_host(d, sizeof(float) * samples * vocab) : NULL;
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
        runner_share(r, limits[i], sizeof theirs); /* which also notices a rank that has gone */
    }
    return device_status(r->dev, err);
}

static enum status reserve_state(struct runner *r, const struct runner_config *config,
                                 struct error *err) {
    struct device *d = r->dev;
    const struct model *m = r->model;
    struct runner_info *info = &r->info;
    state_memory_plan(&r->state, m, info);
    info->recurrent = m->n_recurrent > 0;
    struct memory_facts facts = {
        .is_gpu = d->is_gpu,
        .ranks = d->group.size,
        .sharers = d->sharers,
        .allocated = d->allocated,
        .page_bytes = state_memory_page_bytes(&r->state),
        .slot_bytes = state_memory_slot_bytes(&r->state),
        .max_positions = m->max_positions,
    };
    if (info->bidirectional && !config->max_model_len)
        facts.max_positions = MIN(facts.max_positions, info->max_model_len);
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
    if (d->group.rank == 0 && d->is_gpu && !config->max_seqs && !config->kv_pages &&
        !config->kv_bytes && info->max_seqs < FEW_SEQS)
        log_warning("the model nearly fills its share of the GPU, so only %u requests run at once; "
                    "raise --gpu-memory-utilization or --tensor-parallel-size",
                    info->max_seqs);
    return ST_OK;
}

/* A step that is all padding changes no state, but loads every kernel that its size uses. */
static enum status rehearse(struct runner *r, struct order order, struct error *err) {
    struct step_tables t = step_tables_at(r->flights[0].tables, r->info.kv.n_groups, order.size);
    size_t bytes = step_tables_fill(&t, &r->info.kv, &(struct step){0}, &order.extras);
    r->dev->op->upload(r->dev, r->tables, r->flights[0].tables, bytes);
    pass_queue(r, &order);
    return device_finish(r->dev, err);
}

/* Graphs of prompts, and of steps that wait for masks, are recorded as they come to be needed. */
static enum status warm_up(struct runner *r, struct error *err) {
    bool generates = !r->info.readout_rows;
    for (uint32_t n = r->info.max_batched_tokens; n > 1; n = n > 1024 ? n / 2 : n * 3 / 4)
        TRY(rehearse(r, (struct order){.size = {n, 1, 0, n, generates, !generates}}, err));
    for (uint32_t n = 1; generates && n <= runner_most_seqs(r);) {
        struct order order = {.size = decode_size(n), .replayable = true};
        if (!graphs_pad(&r->graphs, &order.size, runner_most_seqs(r), runner_most_seqs(r)))
            break;
        TRY(rehearse(r, order, err));
        TRY(rehearse(r, order, err));
        n = order.size.n_seqs + 1;
    }
    return ST_OK;
}

/* What must be known before the model is loaded, and what the memory plan then lowers. */
static void choose_limits(struct runner *r, const struct checkpoint *ckpt,
                          const struct runner_config *config) {
    struct runner_info *info = &r->info;
    bool gpu = r->dev->is_gpu;
    info->device = r->dev->name;
    info->deterministic = r->dev->deterministic;
    info->bidirectional = ckpt->bidirectional;
    info->caching = config->caching && !info->bidirectional;
    info->max_seqs = config->max_seqs ? config->max_seqs : gpu ? 256 : 64;
    info->max_model_len = config->max_model_len ? config->max_model_len : BIDIRECTIONAL_TOKENS;
    info->max_batched_tokens = config->max_batched_tokens ? config->max_batched_tokens
                               : gpu                      ? 8192
                                                          : 512;
    if (!config->max_batched_tokens && gpu)
        info->stream_tokens = MAX((uint32_t)STREAM_TOKENS, 2 * info->max_seqs);
    if (info->deterministic)
        info->max_batched_tokens = ROUND_UP(info->max_batched_tokens, DETERMINISTIC_GRID);
}

static enum status start(struct runner *r, const struct checkpoint *ckpt,
                         const struct device_options *device, const struct runner_config *config,
                         struct error *err) {
    struct runner_info *info = &r->info;
    choose_limits(r, ckpt, config);
    r->graphs = (struct graphs){.on_gpu = r->dev->is_gpu, .eager = device->enforce_eager};
    r->model =
        model_load(ckpt, r->dev, device->load_format == LOAD_DUMMY, runner_most_tokens(info), err);
    if (!r->model)
        return err->code;
    info->vocab_size = r->model->vocab;
    info->hidden = r->model->hidden;
    info->max_positions = r->model->max_positions;
    info->readout_rows = r->model->readout.rows;
    r->row_places = xcalloc(runner_most_tokens(info), sizeof *r->row_places);
    reserve_scratch(r, config->keep_logits);
    TRY(device_status(r->dev, err));
    TRY(reserve_state(r, config, err));
    return r->dev->is_gpu ? warm_up(r, err) : ST_OK;
}

struct runner *runner_open(const struct checkpoint *ckpt, const struct device_options *device,
                           const struct runner_config *config, struct error *err) {
    struct runner *r = xcalloc(1, sizeof *r);
    r->dev = device_open(device, config->group, err);
    bool stages = r->dev && r->dev->is_gpu && r->dev->group.rank == 0;
    r->stagers = team_new(stages ? MIN(team_cores(1), (uint32_t)MAX_STAGERS) : 1);
    r->ready = r->dev && start(r, ckpt, device, config, err) == ST_OK;
    if (r->ready)
        return r;
    runner_close(r);
    return NULL;
}

void runner_close(struct runner *r) {
    if (!r)
        return;
    if (r->unsampled.n_masks)
        runner_sample(r); /* the other ranks wait for that */
    if (r->ready && r->dev->group.rank == 0 && r->dev->error.code == ST_OK)
        runner_share(r, &(struct order){0}, sizeof(struct order));
    graphs_fini(&r->graphs);
    team_free(r->stagers);
    free(r->row_places);
    free(r->model);
    device_close(r->dev);
    free(r);
}
