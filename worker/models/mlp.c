#include "worker/models/mlp.h"

#include "worker/models/layers.h"

static struct shard own_width(const struct model *m, uint32_t width) {
    return shard_width(&m->dev->group, width, m->grain);
}

static struct tensor_name projection(const char *mlp, const char *part) {
    return tensor_name("%s.%s_proj.weight", mlp, part);
}

static void fill_mlp(struct weights *w, const char *name, struct mlp mlp, struct shard width) {
    struct tensor_name gate = projection(name, "gate"), up = projection(name, "up"),
                       down = projection(name, "down");
    struct cut rows = cut_rows(width, mlp.down.rows);
    weights_fill_cut(w, gate.text, tensor_rows(mlp.gate_up, 0, width.n), rows);
    weights_fill_cut(w, up.text, tensor_rows(mlp.gate_up, width.n, width.n), rows);
    weights_fill_cut(w, down.text, mlp.down, cut_cols(mlp.down.rows, width));
}

struct mlp mlp_load(const struct model *m, struct weights *w, const char *name, uint32_t width) {
    struct tensor_name gate = projection(name, "gate"), down = projection(name, "down");
    struct shard shard = own_width(m, width);
    struct mlp mlp;
    mlp.gate_up = weights_product_room(w, gate.text, 2 * shard.n, m->hidden);
    mlp.down = weights_product_room(w, down.text, m->hidden, shard.n);
    fill_mlp(w, name, mlp, shard);
    return mlp;
}

struct mlp_buffers mlp_buffers_new(const struct model *m, uint32_t width) {
    struct tensor hidden =
        device_tensor(m->dev, m->dev->act, m->normed.rows, own_width(m, width).n);
    return (struct mlp_buffers){hidden, device_alloc(m->dev, 2 * tensor_bytes(hidden))};
}

void mlp_run(const struct model *m, const struct batch *b, const struct norm *norm,
             const struct mlp *mlp, const struct mlp_buffers *buffers, float scale) {
    project(m, b, norm,
            (struct linear_op){.y = batch_rows(b, buffers->hidden),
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

/* All of their matrices take the format of the one called `like`. */
static void make_room(const struct model *m, struct weights *w, struct experts *e,
                      const char *like) {
    uint32_t n = e->count + e->shared;
    e->gate_up = weights_product_room(w, like, n * 2 * e->width, m->hidden);
    e->down = weights_product_room(w, like, n * m->hidden, e->width);
    e->router = weights_room(w, "mlp.gate.weight", n, m->hidden);
}

static void fill_shared(const struct model *m, struct weights *w, const struct experts *e,
                        uint32_t index, struct shard width) {
    weights_fill_matrix(w, "mlp.shared_expert_gate.weight", tensor_rows(e->router, index, 1));
    fill_mlp(w, "mlp.shared_expert", experts_from(m, e, index, 1), width);
}

static void note_scratch(const struct model *m, const struct experts *e,
                         struct expert_buffers *buffers) {
    size_t bytes = m->dev->op->experts_scratch(e, m->normed.rows);
    buffers->scratch_bytes = MAX(buffers->scratch_bytes, bytes);
}

void experts_load(const struct model *m, struct weights *w, struct expert_block *block,
                  struct expert_buffers *buffers) {
    struct experts *e = &block->routed;
    struct shard width = own_width(m, e->width);
    e->width = width.n;
    bool stacked =
        weights_has(w, "mlp.experts.gate_up_proj") || weights_has(w, "mlp.experts.down_proj");
    const char *like = stacked ? "mlp.experts.gate_up_proj" : "mlp.experts.0.gate_proj.weight";
    const char *shared = "mlp.shared_expert.gate_proj.weight";
    if (e->shared && weights_is_f8(w, like) && !weights_is_f8(w, shared)) {
        e->shared = false;
        block->apart = (struct experts){1, 1, e->width, .routing = ROUTE_SIGMOID};
        make_room(m, w, &block->apart, shared);
        fill_shared(m, w, &block->apart, 0, width);
        note_scratch(m, &block->apart, buffers);
    }
    make_room(m, w, e, like);
    weights_fill_matrix(w, "mlp.gate.weight", tensor_rows(e->router, 0, e->count));
    if (stacked)
        fill_stacked(m, w, e, width);
    for (uint32_t i = 0; !stacked && i < e->count; i++) {
        struct tensor_name name = tensor_name("mlp.experts.%u", i);
        fill_mlp(w, name.text, experts_from(m, e, i, 1), width);
    }
    if (e->shared)
        fill_shared(m, w, e, e->count, width);
    note_scratch(m, e, buffers);
}

void expert_buffers_reserve(const struct model *m, struct expert_buffers *buffers) {
    buffers->scratch = device_alloc(m->dev, buffers->scratch_bytes);
    buffers->uncounted = device_alloc(m->dev, sizeof *buffers->uncounted);
}

void experts_run(const struct model *m, const struct batch *b, const struct expert_block *block,
                 const struct expert_buffers *buffers, float scale) {
    struct experts_op op = {
        batch_rows(b, m->residual), m->normed,       block->routed, scale, b->live_tokens,
        b->experts_touched,         buffers->scratch};
    m->dev->op->experts(m->dev, &op);
    op.experts = block->apart;
    op.touched = buffers->uncounted;
    if (op.experts.count)
        m->dev->op->experts(m->dev, &op);
}
