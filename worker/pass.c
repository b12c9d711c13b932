#include "worker/runner_state.h"

struct pass {
    struct runner *r;
    const struct order *order;
};

static struct step_tables tables_on_device(const struct runner *r, struct step_size size) {
    return step_tables_at(r->tables, r->info.kv.n_groups, size);
}

void pass_sample(struct runner *r, struct step_size size) {
    struct step_tables t = tables_on_device(r, size);
    /* Every rank samples the same token, and so has it for the next step. */
    r->dev->op->sample(
        r->dev, &(struct sample_op){r->results->sampled, tensor_rows(r->logits, 0, size.n_samples),
                                    r->scores, t.samples, (const struct token_bias *)t.tail,
                                    r->sampler, r->masks});
}

/* Each row of the head is on one rank, and the others add zero to its logit. */
static void queue_readouts(struct runner *r, const struct step_tables *t) {
    struct device *d = r->dev;
    const struct model *m = r->model;
    bool from_head = !r->info.readout_rows;
    struct readout_op op = {.y = tensor_rows(r->readouts, 0, t->size.n_readouts),
                            .x = tensor_rows(m->normed, t->size.n_samples, t->size.n_readouts),
                            .table = from_head ? m->head : m->readout,
                            .seqs = t->readouts,
                            .ids = t->tail,
                            .first_id = from_head ? m->tokens.first : 0};
    d->op->readout(d, &op);
    if (from_head && d->group.size > 1)
        d->op->all_reduce(d, op.y.data, op.y.rows * op.y.stride);
}

static void queue_model(struct runner *r, const struct step_tables *t,
                        const struct step_extras *x) {
    const struct model *m = r->model;
    struct step_size size = t->size;
    struct layer_cache caches[MODEL_MAX_LAYERS];
    struct layer_state recurrent[MODEL_MAX_LAYERS];
    struct recurrent_round rounds[STEP_MAX_SNAPSHOTS];
    bool cached = !r->info.bidirectional;
    for (uint32_t i = 0; i < m->n_caches; i++) {
        caches[i] = state_memory_cache(&r->state, i);
        caches[i].rows = cached ? t->cache_rows[r->state.places[i].group] : NULL;
        caches[i].seqs = t->attention[r->state.places[i].group];
    }
    for (uint32_t i = 0; i < m->n_recurrent; i++)
        recurrent[i] = state_memory_recurrent(&r->state, i);
    for (uint32_t i = 0; i < x->n_rounds; i++)
        rounds[i] = (struct recurrent_round){
            step_tables_copies(t, x->rounds[i].saves),
            (struct deltanet_seq *)(t->tail + x->rounds[i].rest.word), x->rounds[i].rest.n,
            MAX(x->rounds[i].max_len, size.n_single ? 1 : 2)};
    struct batch batch = {.n_tokens = size.n_tokens,
                          .bidirectional = r->info.bidirectional,
                          .positions = t->positions,
                          .page_table = cached ? t->tail : NULL,
                          .recurrent_seqs = t->recurrent,
                          .live_tokens = t->live_tokens,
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
    model_embed(m, &batch, t->tokens, r->rows, t->row_of);
    m->run_layers(m, &batch);
    model_finish(m, &batch, t->last_tokens, size.n_samples + size.n_readouts);
}

/* The part of a step that a graph can stand for, unless it has rounds. */
static void queue_forward(const void *context) {
    const struct pass *pass = context;
    struct runner *r = pass->r;
    struct device *d = r->dev;
    struct step_size size = pass->order->size;
    struct step_tables t = tables_on_device(r, size);
    d->op->feed(d, &(struct feed_op){t.tokens, t.feeds, size.n_seqs, r->sampler});
    queue_model(r, &t, &pass->order->extras);
    if (size.n_readouts)
        queue_readouts(r, &t);
    model_logits(r->model, tensor_rows(r->logits, 0, size.n_samples), r->scores.data);
    if (size.n_samples && !pass->order->n_masks)
        pass_sample(r, size);
}

/* The step comes between what it loads from the prefix cache and what it saves there. */
void pass_queue(struct runner *r, const struct order *order) {
    struct device *d = r->dev;
    const struct step_extras *x = &order->extras;
    struct step_tables t = tables_on_device(r, order->size);
    struct pass pass = {r, order};
    d->decoding = order->size.n_single == order->size.n_seqs;
    d->op->copy_blocks(d, r->state.pages, step_tables_copies(&t, x->page_loads));
    d->op->copy_blocks(d, r->state.states, step_tables_copies(&t, x->slot_loads));
    d->op->copy_blocks(d, r->state.recent, step_tables_copies(&t, x->slot_loads));
    if (x->skipped.n)
        d->op->feed(d, &(struct feed_op){(int32_t *)t.tail,
                                         (struct feed_seq *)(t.tail + x->skipped.word),
                                         x->skipped.n, r->sampler});
    if (order->replayable)
        graphs_run(&r->graphs, d, order->size, order->n_masks > 0, queue_forward, &pass);
    else
        queue_forward(&pass);
    d->op->copy_blocks(d, r->state.pages, step_tables_copies(&t, x->page_saves));
}
