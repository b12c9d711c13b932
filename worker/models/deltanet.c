#include "worker/models/deltanet.h"

#include "lib/checkpoint/settings.h"
#include "worker/models/layers.h"

enum { MAX_HEADS = 256 };

void linear_attention_configure(struct model *m, const struct fields *text) {
    struct deltanet *net = &m->recurrence;
    net->k_heads = setting_count(text, "linear_num_key_heads", MAX_HEADS, 16);
    net->v_heads = setting_count(text, "linear_num_value_heads", MAX_HEADS, 32);
    if (net->v_heads % net->k_heads)
        fields_fail(text, "linear_num_value_heads", "must be a multiple of linear_num_key_heads");
    fields_int(text, "linear_key_head_dim", DELTANET_DIM, DELTANET_DIM, 0);
    fields_int(text, "linear_value_head_dim", DELTANET_DIM, DELTANET_DIM, 0);
    fields_int(text, "linear_conv_kernel_dim", DELTANET_TAPS, DELTANET_TAPS, 0);
}

static uint32_t value_width(const struct model *m) {
    return m->recurrence.v_heads * DELTANET_DIM;
}

static uint32_t projected_width(const struct model *m) {
    return deltanet_channels(&m->recurrence) + value_width(m) + 2 * m->recurrence.v_heads;
}

/* This rank's queries, keys and values from the channels of in_proj_qkv and of the convolution. */
static void fill_channels(const struct model *m, struct weights *w,
                          const struct linear_attention *a) {
    struct shard keys = shard_scale(m->k_heads, DELTANET_DIM);
    const struct shard parts[] = {keys, keys, shard_scale(m->v_heads, DELTANET_DIM)};
    struct shard stored = {.total = 2 * keys.total + parts[2].total};
    struct tensor taps = tensor_reshape(a->net.taps, deltanet_channels(&a->net), DELTANET_TAPS);
    for (uint32_t i = 0; i < COUNT_OF(parts); i++) {
        stored.first = i * keys.total + parts[i].first;
        weights_fill_cut(w, "linear_attn.in_proj_qkv.weight",
                         tensor_rows(a->in, i * keys.n, parts[i].n), cut_rows(stored, m->hidden));
        weights_fill_cut(w, "linear_attn.conv1d.weight", tensor_rows(taps, i * keys.n, parts[i].n),
                         (struct cut){{3, {stored.total, 1, DELTANET_TAPS}},
                                      .cols = DELTANET_TAPS,
                                      .first_row = stored.first});
    }
}

static struct tensor head_values_load(const struct model *m, struct weights *w, const char *name) {
    struct shard heads = m->v_heads;
    struct tensor t = device_tensor(m->dev, DTYPE_F32, 1, heads.n);
    weights_fill_cut(
        w, name, t,
        (struct cut){{1, {heads.total}}, .cols = heads.total, .first_col = heads.first});
    return t;
}

struct linear_attention linear_attention_load(const struct model *m, struct weights *w, float eps) {
    uint32_t channels = deltanet_channels(&m->recurrence), heads = m->v_heads.n;
    struct shard values = shard_scale(m->v_heads, DELTANET_DIM);
    struct linear_attention a = {.net = m->recurrence};
    const char *like = "linear_attn.in_proj_qkv.weight", *b = "linear_attn.in_proj_b.weight";
    bool apart = weights_is_f8(w, like);
    a.in = weights_product_room(w, like, projected_width(m) - (apart ? 2 * heads : 0), m->hidden);
    if (apart)
        a.gates = weights_room(w, b, 2 * heads, m->hidden);
    a.net.taps = device_tensor(m->dev, DTYPE_F32, 1, channels * DELTANET_TAPS);
    fill_channels(m, w, &a);
    weights_fill_cut(w, "linear_attn.in_proj_z.weight", tensor_rows(a.in, channels, values.n),
                     cut_rows(values, m->hidden));
    struct tensor gates = apart ? a.gates : tensor_rows(a.in, channels + values.n, 2 * heads);
    struct cut cut = cut_rows(m->v_heads, m->hidden);
    weights_fill_cut(w, b, tensor_rows(gates, 0, heads), cut);
    weights_fill_cut(w, "linear_attn.in_proj_a.weight", tensor_rows(gates, heads, heads), cut);

    a.net.a_log = head_values_load(m, w, "linear_attn.A_log");
    a.net.dt_bias = head_values_load(m, w, "linear_attn.dt_bias");
    a.net.norm = weights_norm(w, "linear_attn.norm", DELTANET_DIM, NORM_RMS, eps, false);
    a.out = output_projection_load(m, w, "linear_attn.out_proj.weight", values);
    return a;
}

struct linear_attention_buffers linear_attention_buffers_new(const struct model *m) {
    struct device *d = m->dev;
    struct linear_attention_buffers buffers;
    buffers.projected = device_tensor(d, d->act, m->normed.rows, projected_width(m));
    buffers.mixed = device_tensor(d, d->act, m->normed.rows, value_width(m));
    buffers.scratch = device_alloc(d, d->op->deltanet_scratch(&m->recurrence, m->normed.rows));
    return buffers;
}

void linear_attention_run(const struct model *m, const struct batch *b, uint32_t index,
                          const struct norm *norm, const struct linear_attention *a,
                          const struct linear_attention_buffers *buffers) {
    struct device *d = m->dev;
    const struct layer_state *state = &b->recurrent[index];
    uint32_t channels = deltanet_channels(&a->net);
    struct deltanet_op op = {
        .y = batch_rows(b, buffers->mixed),
        .x = batch_rows(b, buffers->projected),
        .net = a->net,
        .states = state->states.data,
        .recent = {state->recent.data, d->act, state->recent.count * DELTANET_TAPS, channels,
                   .stride = channels},
        .scratch = buffers->scratch,
    };
    /* The small product first, so that the large one's weights are on their way meanwhile. */
    if (a->gates.data)
        project(
            m, b, norm,
            (struct linear_op){.y = tensor_cols(op.x, a->in.rows, a->gates.rows), .w = a->gates});
    project(m, b, a->gates.data ? NULL : norm,
            (struct linear_op){.y = tensor_cols(op.x, 0, a->in.rows), .w = a->in});
    for (const struct seq_run *run = b->runs; run < b->runs + b->n_runs; run++) {
        op.seqs = b->recurrent_seqs + run->first;
        op.n_seqs = run->n;
        op.max_len = run->max_len;
        d->op->deltanet(d, &op);
    }
    for (const struct recurrent_round *round = b->rounds; round < b->rounds + b->n_rounds;
         round++) {
        d->op->copy_blocks(d, state->states, round->saves);
        d->op->copy_blocks(d, state->recent, round->saves);
        op.seqs = round->seqs;
        op.n_seqs = round->n_seqs;
        op.max_len = round->max_len;
        if (op.n_seqs)
            d->op->deltanet(d, &op);
    }
    residual_add(m, b, op.y, a->out, 1);
}
