#include "worker/models/layers.h"

#include <stdio.h>

#include "lib/checkpoint/settings.h"

enum { MAX_HEADS = 1024, MAX_HEAD_DIM = 256, MAX_VOCAB = 1 << 22, MAX_POSITIONS = 1 << 24 };

/* Queries, keys, values, and then any gates. */
static uint32_t projected_width(const struct model *m) {
    return ((m->gated ? 2 : 1) * m->heads.q + 2 * m->heads.kv) * m->heads.dim;
}

bool decoder_configure(struct model *m, const struct model_source *src, const struct fields *text,
                       const struct decoder_traits *traits) {
    struct device *d = m->dev = src->dev;
    struct heads *h = &m->heads;
    m->vocab = setting_count(text, "vocab_size", MAX_VOCAB, traits->vocab);
    m->hidden = setting_width(text, "hidden_size", NORM_MAX_COLS, traits->hidden);
    m->n_layers = setting_count(text, "num_hidden_layers", MODEL_MAX_LAYERS, traits->n_layers);
    m->max_positions =
        setting_count(text, "max_position_embeddings", MAX_POSITIONS, traits->max_positions);
    h->q = setting_count(text, "num_attention_heads", MAX_HEADS, traits->heads);
    h->kv = setting_count(text, "num_key_value_heads", h->q,
                          traits->kv_heads ? traits->kv_heads : h->q);
    h->dim = setting_width(text, "head_dim", MAX_HEAD_DIM,
                           traits->head_dim ? traits->head_dim : m->hidden / h->q);
    if (h->q % h->kv || !h->dim)
        fields_fail(text, "num_attention_heads",
                    "must be a multiple of num_key_value_heads, and at most hidden_size");
    setting_only(text, "hidden_act", "silu");
    setting_off(text, "attention_bias");
    if (text->err->code != ST_OK || device_check_head_dim(d, h->dim, text->err) != ST_OK)
        return false;

    struct deltanet *net = &m->recurrence;
    struct shard_limits limits = {h->q,    h->kv, net->v_heads, net->k_heads, traits->narrowest_mlp,
                                  m->vocab};
    if (shard_check(&limits, d->group.size, text->err) != ST_OK)
        return false;
    m->q_heads = shard_heads(&d->group, h->q);
    m->kv_heads = shard_heads(&d->group, h->kv);
    m->k_heads = shard_heads(&d->group, net->k_heads);
    m->v_heads = shard_heads(&d->group, net->v_heads);
    m->tokens = shard_vocab(&d->group, m->vocab);
    *h = (struct heads){m->q_heads.n, m->kv_heads.n, h->dim};
    *net = (struct deltanet){.k_heads = m->k_heads.n, .v_heads = m->v_heads.n};

    m->n_caches = m->n_layers;
    m->gated = traits->gated;
    m->rope = rope_load(d, text, h->dim, &traits->rope);
    m->residual = device_tensor(d, DTYPE_F32, src->max_tokens, m->hidden);
    m->normed = device_tensor(d, d->act, src->max_tokens, m->hidden);
    m->qkv = device_tensor(d, d->act, src->max_tokens, projected_width(m));
    m->attended = device_tensor(d, d->act, src->max_tokens, h->q * h->dim);
    return text->err->code == ST_OK;
}

void decoder_load_vocabulary(struct model *m, struct weights *w, bool tied, bool padded) {
    struct cut cut = cut_rows(m->tokens, m->hidden);
    cut.may_be_longer = padded;
    m->embeddings = weights_cut(w, "embed_tokens.weight", m->tokens.n, m->hidden, cut);
    weights_scope(w, "%s", "");
    m->head = tied && !weights_has(w, "lm_head.weight")
                  ? m->embeddings
                  : weights_cut(w, "lm_head.weight", m->tokens.n, m->hidden, cut);
}

/* With gates, q_proj holds each head's queries and then its gates. */
static void fill_queries(const struct model *m, struct weights *w, struct tensor qkv) {
    uint32_t dim = m->heads.dim, parts = m->gated ? 2 : 1, width = m->heads.q * dim;
    struct cut cut = cut_rows(shard_scale(m->q_heads, parts * dim), m->hidden);
    for (uint32_t i = 0; i < parts * m->heads.q; i++, cut.first_row += dim) {
        uint32_t at = (i % parts ? qkv.rows - width : 0) + i / parts * dim;
        weights_fill_cut(w, "self_attn.q_proj.weight", tensor_rows(qkv, at, dim), cut);
    }
}

struct self_attention self_attention_load(const struct model *m, struct weights *w,
                                          struct rope rope) {
    uint32_t q = m->heads.q * m->heads.dim, kv = m->heads.kv * m->heads.dim;
    struct self_attention a = {.rope = rope};
    a.qkv = weights_room(w, "self_attn.q_proj.weight", projected_width(m), m->hidden);
    fill_queries(m, w, a.qkv);
    struct cut cut = cut_rows(shard_scale(m->kv_heads, m->heads.dim), m->hidden);
    weights_fill_cut(w, "self_attn.k_proj.weight", tensor_rows(a.qkv, q, kv), cut);
    weights_fill_cut(w, "self_attn.v_proj.weight", tensor_rows(a.qkv, q + kv, kv), cut);
    a.out = weights_cut(w, "self_attn.o_proj.weight", m->hidden, q,
                        cut_cols(m->hidden, shard_scale(m->q_heads, m->heads.dim)));
    return a;
}

void residual_add(const struct model *m, const struct batch *b, struct tensor x, struct tensor w,
                  float scale) {
    m->dev->op->linear(
        m->dev,
        &(struct linear_op){
            .y = batch_rows(b, m->residual), .x = x, .w = w, .scale = scale, .accumulate = true});
}

void self_attention_run(const struct model *m, const struct batch *b, uint32_t index,
                        const struct self_attention *a) {
    struct device *d = m->dev;
    const struct layer_cache *cache = &b->caches[index];
    struct tensor qkv = batch_rows(b, m->qkv);
    d->op->linear(d, &(struct linear_op){.y = qkv, .x = m->normed, .w = a->qkv});
    d->op->rope_store(d, &(struct rope_store_op){qkv, cache->k, cache->v, m->heads, a->rope,
                                                 a->q_norm, a->k_norm, b->positions, cache->rows});
    struct attention_op op = {
        .y = m->attended,
        .q = qkv,
        .k = cache->k,
        .v = cache->v,
        .heads = m->heads,
        .page_table = b->page_table,
        .causal = !b->bidirectional,
        .window = m->window[index],
    };
    if (b->bidirectional) {
        op.k = tensor_cols(qkv, op.y.cols, m->heads.kv * m->heads.dim);
        op.v = tensor_cols(qkv, op.y.cols + op.k.cols, op.k.cols);
        op.page_table = NULL;
    }
    if (m->gated)
        op.gate = tensor_cols(qkv, qkv.cols - op.y.cols, op.y.cols);
    for (const struct seq_run *run = b->runs; run < b->runs + b->n_runs; run++) {
        op.seqs = cache->seqs + run->first;
        op.n_seqs = run->n;
        op.max_q_len = run->max_len;
        d->op->attention(d, &op);
    }
    residual_add(m, b, m->attended, a->out, 1);
}

static void fill_mlp(struct weights *w, const char *name, struct mlp mlp, struct shard width) {
    static const char *const parts[] = {"gate", "up", "down"};
    for (uint32_t i = 0; i < 3; i++) {
        char part[96];
        snprintf(part, sizeof part, "%s.%s_proj.weight", name, parts[i]);
        if (i < 2)
            weights_fill_cut(w, part, tensor_rows(mlp.gate_up, i * width.n, width.n),
                             cut_rows(width, mlp.down.rows));
        else
            weights_fill_cut(w, part, mlp.down, cut_cols(mlp.down.rows, width));
    }
}

/* Room for `count` MLPs, one under another, in the type of the tensor called `like`. */
static struct mlp mlp_room(const struct model *m, struct weights *w, const char *like,
                           uint32_t count, uint32_t width) {
    struct mlp mlp;
    mlp.gate_up = weights_room(w, like, count * 2 * width, m->hidden);
    mlp.down = weights_room(w, like, count * m->hidden, width);
    return mlp;
}

struct mlp mlp_load(const struct model *m, struct weights *w, const char *name, uint32_t width) {
    char like[96];
    snprintf(like, sizeof like, "%s.gate_proj.weight", name);
    struct shard shard = shard_width(&m->dev->group, width);
    struct mlp mlp = mlp_room(m, w, like, 1, shard.n);
    fill_mlp(w, name, mlp, shard);
    return mlp;
}

struct mlp_buffers mlp_buffers_new(const struct model *m, uint32_t width) {
    struct tensor hidden =
        device_tensor(m->dev, m->dev->act, m->normed.rows, shard_width(&m->dev->group, width).n);
    return (struct mlp_buffers){hidden, device_alloc(m->dev, 2 * tensor_bytes(hidden))};
}

void mlp_run(const struct model *m, const struct batch *b, const struct mlp *mlp,
             const struct mlp_buffers *buffers, float scale) {
    struct device *d = m->dev;
    d->op->linear(d, &(struct linear_op){.y = batch_rows(b, buffers->hidden),
                                         .x = m->normed,
                                         .w = mlp->gate_up,
                                         .act = ACT_SWIGLU,
                                         .scratch = buffers->scratch});
    residual_add(m, b, buffers->hidden, mlp->down, scale);
}

static struct mlp experts_from(const struct model *m, const struct experts *e, uint32_t first,
                               uint32_t n) {
    return (struct mlp){tensor_rows(e->gate_up, first * 2 * e->width, n * 2 * e->width),
                        tensor_rows(e->down, first * m->hidden, n * m->hidden)};
}

static void fill_stacked(const struct model *m, struct weights *w, const struct experts *e,
                         struct shard width) {
    struct mlp all = experts_from(m, e, 0, e->count);
    struct cut cut = {{3, {e->count, UINT64_C(2) * width.total, m->hidden}},
                      .cols = m->hidden,
                      .first_row = width.first};
    for (uint32_t i = 0; i < 2 * e->count; i++, cut.first_row += width.total)
        weights_fill_cut(w, "mlp.experts.gate_up_proj",
                         tensor_rows(all.gate_up, i * width.n, width.n), cut);
    weights_fill_cut(w, "mlp.experts.down_proj", all.down,
                     (struct cut){{3, {e->count, m->hidden, width.total}},
                                  .cols = width.total,
                                  .first_col = width.first});
}

void experts_load(const struct model *m, struct weights *w, struct experts *e) {
    struct shard width = shard_width(&m->dev->group, e->width);
    e->width = width.n;
    bool stacked =
        weights_has(w, "mlp.experts.gate_up_proj") || weights_has(w, "mlp.experts.down_proj");
    struct mlp all =
        mlp_room(m, w, stacked ? "mlp.experts.gate_up_proj" : "mlp.experts.0.gate_proj.weight",
                 e->count + e->shared, e->width);
    e->gate_up = all.gate_up;
    e->down = all.down;
    e->router = weights_room(w, "mlp.gate.weight", e->count + e->shared, m->hidden);
    weights_fill_matrix(w, "mlp.gate.weight", tensor_rows(e->router, 0, e->count));
    if (stacked)
        fill_stacked(m, w, e, width);
    for (uint32_t i = 0; !stacked && i < e->count; i++) {
        char name[32];
        snprintf(name, sizeof name, "mlp.experts.%u", i);
        fill_mlp(w, name, experts_from(m, e, i, 1), width);
    }
    if (e->shared) {
        weights_fill_matrix(w, "mlp.shared_expert_gate.weight",
                            tensor_rows(e->router, e->count, 1));
        fill_mlp(w, "mlp.shared_expert", experts_from(m, e, e->count, 1), width);
    }
}

void *experts_scratch_new(const struct model *m, const struct experts *e) {
    return device_alloc(m->dev, m->dev->op->experts_scratch(e, m->normed.rows));
}

void experts_run(const struct model *m, const struct batch *b, const struct experts *e,
                 void *scratch, float scale) {
    m->dev->op->experts(m->dev,
                        &(struct experts_op){batch_rows(b, m->residual), m->normed, *e, scale,
                                             b->live_tokens, b->experts_touched, scratch});
}

static void sum_parts(const struct model *m, const struct batch *b) {
    if (m->dev->group.size > 1)
        m->dev->op->all_reduce(m->dev, m->residual.data, (size_t)b->n_tokens * m->hidden);
}

void norm_run(const struct model *m, const struct batch *b, const struct norm *norm) {
    struct device *d = m->dev;
    sum_parts(m, b);
    d->op->norm(d,
                &(struct norm_op){.y = batch_rows(b, m->normed), .x = m->residual, .norm = *norm});
    if (d->group.rank > 0)
        d->op->clear(d, batch_rows(b, m->residual));
}

void model_embed(const struct model *m, const struct batch *b, const int32_t *tokens,
                 struct tensor rows, const int32_t *row_of) {
    rows.rows = m->dev->group.rank == 0 ? rows.rows : 0;
    m->dev->op->embed(m->dev, &(struct embed_op){batch_rows(b, m->residual), m->embeddings, rows,
                                                 tokens, row_of, m->tokens.first});
}

void model_finish(const struct model *m, const struct batch *b, const int32_t *index, uint32_t n) {
    if (!n)
        return;
    sum_parts(m, b);
    m->dev->op->norm(
        m->dev, &(struct norm_op){tensor_rows(m->normed, 0, n), m->residual, m->final_norm, index});
}

void model_logits(const struct model *m, struct tensor logits, float *scratch) {
    struct device *d = m->dev;
    struct group g = d->group;
    uint32_t n = logits.rows, stride = shard_vocab_stride(g.size, m->vocab);
    if (!n)
        return;
    struct tensor parts = {.data = scratch,
                           .type = DTYPE_F32,
                           .rows = g.size * n,
                           .cols = m->tokens.n,
                           .stride = stride};
    d->op->linear(d,
                  &(struct linear_op){.y = g.size > 1 ? tensor_rows(parts, g.rank * n, n) : logits,
                                      .x = m->normed,
                                      .w = m->head});
    if (g.size == 1)
        return;
    d->op->all_gather(d, scratch, (size_t)n * stride);
    for (g.rank = 0; g.rank < g.size; g.rank++) {
        struct shard tokens = shard_vocab(&g, m->vocab);
        d->op->copy(d, tensor_cols(logits, tokens.first, tokens.n),
                    tensor_rows(parts, g.rank * n, n));
    }
}
