#include "worker/models/layers.h"

#include <stdio.h>

#include "lib/checkpoint/settings.h"
#include "worker/models/rope.h"

enum { MAX_HEADS = 1024, MAX_HEAD_DIM = 256, MAX_VOCAB = 1 << 22, MAX_POSITIONS = 1 << 24 };

bool decoder_configure(struct model *m, const struct model_source *src, const struct fields *text,
                       const struct decoder_defaults *defaults) {
    struct device *d = m->dev = src->dev;
    struct heads *h = &m->heads;
    m->vocab = setting_count(text, "vocab_size", MAX_VOCAB, defaults->vocab);
    m->hidden = setting_width(text, "hidden_size", NORM_MAX_COLS, defaults->hidden);
    m->n_layers = setting_count(text, "num_hidden_layers", MODEL_MAX_LAYERS, defaults->n_layers);
    m->max_positions =
        setting_count(text, "max_position_embeddings", MAX_POSITIONS, defaults->max_positions);
    h->q = setting_count(text, "num_attention_heads", MAX_HEADS, defaults->heads);
    h->kv = setting_count(text, "num_key_value_heads", h->q, h->q);
    h->dim = setting_width(text, "head_dim", MAX_HEAD_DIM,
                           defaults->head_dim ? defaults->head_dim : m->hidden / h->q);
    if (h->q % h->kv || !h->dim)
        fields_fail(text, "num_attention_heads",
                    "must be a multiple of num_key_value_heads, and at most hidden_size");
    setting_only(text, "hidden_act", "silu");
    setting_off(text, "attention_bias");
    if (text->err->code != ST_OK || device_check_head_dim(d, h->dim, text->err) != ST_OK)
        return false;

    float frequencies[MAX_HEAD_DIM / 2];
    rope_frequencies(text, h->dim, frequencies);
    m->frequencies = device_constant(d, frequencies, h->dim / 2 * sizeof(float));
    m->residual = device_tensor(d, DTYPE_F32, src->max_tokens, m->hidden);
    m->normed = device_tensor(d, d->act, src->max_tokens, m->hidden);
    m->qkv = device_tensor(d, d->act, src->max_tokens, (h->q + 2 * h->kv) * h->dim);
    m->attended = device_tensor(d, d->act, src->max_tokens, h->q * h->dim);
    return text->err->code == ST_OK;
}

void decoder_load_vocabulary(struct model *m, struct weights *w, bool tied) {
    m->embeddings = weights_matrix(w, "embed_tokens.weight", m->vocab, m->hidden);
    weights_scope(w, "%s", "");
    m->head = tied && !weights_has(w, "lm_head.weight")
                  ? m->embeddings
                  : weights_matrix(w, "lm_head.weight", m->vocab, m->hidden);
}

struct self_attention self_attention_load(const struct model *m, struct weights *w,
                                          enum rope_style rope) {
    uint32_t q = m->heads.q * m->heads.dim, kv = m->heads.kv * m->heads.dim;
    struct tensor qkv = weights_room(w, "self_attn.q_proj.weight", q + 2 * kv, m->hidden);
    weights_fill_matrix(w, "self_attn.q_proj.weight", tensor_rows(qkv, 0, q));
    weights_fill_matrix(w, "self_attn.k_proj.weight", tensor_rows(qkv, q, kv));
    weights_fill_matrix(w, "self_attn.v_proj.weight", tensor_rows(qkv, q + kv, kv));
    return (struct self_attention){qkv, weights_matrix(w, "self_attn.o_proj.weight", m->hidden, q),
                                   rope};
}

static struct tensor live(struct tensor t, const struct batch *b) {
    return tensor_rows(t, 0, b->n_tokens);
}

void self_attention_run(const struct model *m, const struct batch *b, uint32_t layer,
                        const struct self_attention *a) {
    struct device *d = m->dev;
    const struct layer_cache *cache = &b->caches[layer];
    struct tensor qkv = live(m->qkv, b);
    d->op->linear(d, &(struct linear_op){.y = qkv, .x = m->normed, .w = a->qkv});
    d->op->rope_store(d, &(struct rope_store_op){qkv, cache->k, cache->v, m->heads, a->rope,
                                                 m->frequencies, b->positions, cache->rows});
    struct attention_op attention = {
        .y = m->attended,
        .q = qkv,
        .k = cache->k,
        .v = cache->v,
        .heads = m->heads,
        .seqs = cache->seqs,
        .n_seqs = b->n_single,
        .max_q_len = 1,
        .page_table = b->page_table,
        .causal = true,
        .window = m->window[layer],
    };
    if (attention.n_seqs)
        d->op->attention(d, &attention);
    attention.seqs += b->n_single;
    attention.n_seqs = b->n_seqs - b->n_single;
    attention.max_q_len = b->max_q_len;
    if (attention.n_seqs)
        d->op->attention(d, &attention);
    d->op->linear(
        d, &(struct linear_op){
               .y = live(m->residual, b), .x = m->attended, .w = a->out, .accumulate = true});
}

static void fill_mlp(struct weights *w, const char *name, struct mlp mlp) {
    static const char *const parts[] = {"gate", "up", "down"};
    uint32_t width = mlp.down.cols;
    for (uint32_t i = 0; i < 3; i++) {
        char part[96];
        snprintf(part, sizeof part, "%s.%s_proj.weight", name, parts[i]);
        weights_fill_matrix(w, part, i < 2 ? tensor_rows(mlp.gate_up, i * width, width) : mlp.down);
    }
}

/* Room for `count` MLPs, one under another, in the type of the one called `name`. */
static struct mlp mlp_room(const struct model *m, struct weights *w, const char *name,
                           uint32_t count, uint32_t width) {
    char like[96];
    snprintf(like, sizeof like, "%s.gate_proj.weight", name);
    struct mlp mlp;
    mlp.gate_up = weights_room(w, like, count * 2 * width, m->hidden);
    mlp.down = weights_room(w, like, count * m->hidden, width);
    return mlp;
}

struct mlp mlp_load(const struct model *m, struct weights *w, const char *name, uint32_t width) {
    struct mlp mlp = mlp_room(m, w, name, 1, width);
    fill_mlp(w, name, mlp);
    return mlp;
}

struct mlp_buffers mlp_buffers_new(const struct model *m, uint32_t width) {
    struct tensor hidden = device_tensor(m->dev, m->dev->act, m->normed.rows, width);
    return (struct mlp_buffers){hidden, device_alloc(m->dev, 2 * tensor_bytes(hidden))};
}

void mlp_run(const struct model *m, const struct batch *b, const struct mlp *mlp,
             const struct mlp_buffers *buffers, float scale) {
    struct device *d = m->dev;
    d->op->linear(d, &(struct linear_op){.y = live(buffers->hidden, b),
                                         .x = m->normed,
                                         .w = mlp->gate_up,
                                         .act = ACT_SWIGLU,
                                         .scratch = buffers->scratch});
    d->op->linear(d, &(struct linear_op){.y = live(m->residual, b),
                                         .x = buffers->hidden,
                                         .w = mlp->down,
                                         .scale = scale,
                                         .accumulate = true});
}

void experts_load(const struct model *m, struct weights *w, struct experts *e) {
    e->router = weights_matrix(w, "mlp.gate.weight", e->count, m->hidden);
    struct mlp all = mlp_room(m, w, "mlp.experts.0", e->count, e->width);
    e->gate_up = all.gate_up;
    e->down = all.down;
    for (uint32_t i = 0; i < e->count; i++) {
        char name[32];
        snprintf(name, sizeof name, "mlp.experts.%u", i);
        fill_mlp(w, name,
                 (struct mlp){tensor_rows(all.gate_up, i * 2 * e->width, 2 * e->width),
                              tensor_rows(all.down, i * m->hidden, m->hidden)});
    }
}

void experts_run(const struct model *m, const struct batch *b, const struct experts *e,
                 void *scratch, float scale) {
    m->dev->op->experts(m->dev, &(struct experts_op){live(m->residual, b), m->normed, *e, scale,
                                                     b->live_tokens, b->experts_touched, scratch});
}

void norm_run(const struct model *m, const struct batch *b, const struct norm *norm) {
    m->dev->op->norm(m->dev,
                     &(struct norm_op){.y = live(m->normed, b), .x = m->residual, .norm = *norm});
}
