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

struct linear_attention linear_attention_load(const struct model *m, struct weights *w, float eps) {
    uint32_t channels = deltanet_channels(&m->recurrence), heads = m->recurrence.v_heads;
    const struct {
        const char *name;
        uint32_t rows;
    } parts[] = {{"linear_attn.in_proj_qkv.weight", channels},
                 {"linear_attn.in_proj_z.weight", value_width(m)},
                 {"linear_attn.in_proj_b.weight", heads},
                 {"linear_attn.in_proj_a.weight", heads}};
    struct linear_attention a = {.net = m->recurrence};
    a.in = weights_room(w, parts[0].name, projected_width(m), m->hidden);
    for (uint32_t i = 0, at = 0; i < COUNT_OF(parts); at += parts[i++].rows)
        weights_fill_matrix(w, parts[i].name, tensor_rows(a.in, at, parts[i].rows));

    a.net.taps = device_tensor(m->dev, DTYPE_F32, 1, channels * DELTANET_TAPS);
    weights_fill_cut(w, "linear_attn.conv1d.weight",
                     tensor_reshape(a.net.taps, channels, DELTANET_TAPS),
                     (struct cut){{3, {channels, 1, DELTANET_TAPS}}, .cols = DELTANET_TAPS});
    a.net.a_log = device_tensor(m->dev, DTYPE_F32, 1, heads);
    a.net.dt_bias = device_tensor(m->dev, DTYPE_F32, 1, heads);
    weights_fill_bias(w, "linear_attn.A_log", a.net.a_log);
    weights_fill_bias(w, "linear_attn.dt_bias", a.net.dt_bias);
    a.net.norm = weights_norm(w, "linear_attn.norm", DELTANET_DIM, NORM_RMS, eps, false);
    a.out = weights_matrix(w, "linear_attn.out_proj.weight", m->hidden, value_width(m));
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
                          const struct linear_attention *a,
                          const struct linear_attention_buffers *buffers) {
    struct device *d = m->dev;
    struct deltanet_op op = {
        .y = batch_rows(b, buffers->mixed),
        .x = batch_rows(b, buffers->projected),
        .net = a->net,
        .states = b->recurrent[index].states,
        .recent = b->recurrent[index].recent,
        .scratch = buffers->scratch,
    };
    d->op->linear(d, &(struct linear_op){.y = op.x, .x = m->normed, .w = a->in});
    for (const struct seq_run *run = b->runs; run < b->runs + b->n_runs; run++) {
        op.seqs = b->recurrent_seqs + run->first;
        op.n_seqs = run->n;
        op.max_len = run->max_len;
        d->op->deltanet(d, &op);
    }
    residual_add(m, b, op.y, a->out, 1);
}
