#include "worker/models/layers.h"

#include "lib/checkpoint/settings.h"

enum { MAX_HEADS = 1024, MAX_HEAD_DIM = 256, MAX_VOCAB = 1 << 22, MAX_POSITIONS = 1 << 24 };

/* Queries, keys, values, and then any gates. */
static uint32_t projected_width(const struct model *m) {
    return ((m->gated ? 2 : 1) * m->heads.q + 2 * m->heads.kv) * m->heads.dim;
}

static void check_grain(const struct model *m, const struct fields *text,
                        const struct decoder_traits *traits) {
    struct heads h = m->heads;
    uint32_t widths[] = {m->hidden, traits->narrowest_mlp, (traits->gated ? 1 : h.kv) * h.dim};
    for (size_t i = 0; i < COUNT_OF(widths) && text->err->code == ST_OK; i++)
        if (widths[i] % m->grain)
            error_set(text->err, ST_INVALID,
                      "config.json: with this quantization_config, the widths of the hidden state, "
                      "the MLPs and the heads must be multiples of %u, and one is %u",
                      m->grain, widths[i]);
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
    m->grain = weights_grain(src->weights);
    check_grain(m, text, traits);
    if (text->err->code != ST_OK || device_check_head_dim(d, h->dim, text->err) != ST_OK)
        return false;

    struct deltanet *net = &m->recurrence;
    struct shard_limits limits = {
        h->q, h->kv, net->v_heads, net->k_heads, traits->narrowest_mlp, m->vocab, h->dim, m->grain};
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

void decoder_load_vocabulary(struct model *m, const struct model_source *src, bool tied,
                             bool padded) {
    struct weights *w = src->weights;
    struct cut cut = cut_rows(m->tokens, m->hidden);
    cut.may_be_longer = padded;
    m->embeddings = weights_cut(w, "embed_tokens.weight", m->tokens.n, m->hidden, cut);
    struct tensor_name embeddings = weights_name(w, "embed_tokens.weight");
    bool adapted = weights_is_adapted(w, "embed_tokens");
    weights_scope(w, "%s", "");
    cut.tied_to = tied && !weights_has(w, "lm_head.weight") ? embeddings.text : NULL;
    if (src->has_readout)
        m->readout = weights_readout(w, m->hidden);
    else if (cut.tied_to && !adapted && !weights_is_adapted(w, "lm_head"))
        m->head = m->embeddings;
    else /* adapting one of a tied pair leaves the other as it was */
        m->head = weights_cut(w, "lm_head.weight", m->tokens.n, m->hidden, cut);
}

struct tensor output_projection_load(const struct model *m, struct weights *w, const char *name,
                                     struct shard inputs) {
    struct tensor t = weights_product_room(w, name, m->hidden, inputs.n);
    weights_fill_cut(w, name, t, cut_cols(m->hidden, inputs));
    return t;
}

/* With gates, q_proj holds each head's queries and then its gates. */
static void fill_queries(const struct model *m, struct weights *w, struct tensor qkv) {
    uint32_t parts = m->gated ? 2 : 1, width = m->heads.q * m->heads.dim;
    uint32_t run = m->gated ? m->heads.dim : width;
    struct cut cut = cut_rows(shard_scale(m->q_heads, parts * m->heads.dim), m->hidden);
    for (uint32_t i = 0; i < parts * width / run; i++, cut.first_row += run) {
        uint32_t at = (i % parts ? qkv.rows - width : 0) + i / parts * run;
        weights_fill_cut(w, "self_attn.q_proj.weight", tensor_rows(qkv, at, run), cut);
    }
}

struct self_attention self_attention_load(const struct model *m, struct weights *w,
                                          struct rope rope) {
    uint32_t q = m->heads.q * m->heads.dim, kv = m->heads.kv * m->heads.dim;
    struct self_attention a = {.rope = rope};
    a.qkv = weights_product_room(w, "self_attn.q_proj.weight", projected_width(m), m->hidden);
    fill_queries(m, w, a.qkv);
    struct cut cut = cut_rows(shard_scale(m->kv_heads, m->heads.dim), m->hidden);
    weights_fill_cut(w, "self_attn.k_proj.weight", tensor_rows(a.qkv, q, kv), cut);
    weights_fill_cut(w, "self_attn.v_proj.weight", tensor_rows(a.qkv, q + kv, kv), cut);
    a.out = output_projection_load(m, w, "self_attn.o_proj.weight",
                                   shard_scale(m->q_heads, m->heads.dim));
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
                        const struct norm *norm, const struct self_attention *a) {
    struct device *d = m->dev;
    const struct layer_cache *cache = &b->caches[index];
    struct tensor qkv = batch_rows(b, m->qkv);
    project(m, b, norm, (struct linear_op){.y = qkv, .w = a->qkv});
    struct rope_store_op rope = {qkv,       cache->k,  cache->v,     m->heads,   a->rope,
                                 a->q_norm, a->k_norm, b->positions, cache->rows};
    bool fused = d->op->rope_attention && b->n_runs == 1;
    if (!fused)
        d->op->rope_store(d, &rope);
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
        if (fused)
            d->op->rope_attention(d, &rope, &op);
        else
            d->op->attention(d, &op);
    }
    residual_add(m, b, m->attended, a->out, 1);
}

static void sum_parts(const struct model *m, const struct batch *b) {
    if (m->dev->group.size > 1)
        m->dev->op->all_reduce(m->dev, m->residual.data, (size_t)b->n_tokens * m->hidden);
}

void project(const struct model *m, const struct batch *b, const struct norm *norm,
             struct linear_op op) {
    struct device *d = m->dev;
    op.x = batch_rows(b, m->normed);
    if (!norm) {
        d->op->linear(d, &op);
    } else if (d->op->norm_linear && d->group.size == 1) {
        d->op->norm_linear(d, &(struct norm_op){.y = op.x, .x = m->residual, .norm = *norm}, &op);
    } else {
        norm_run(m, b, norm);
        d->op->linear(d, &op);
    }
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
