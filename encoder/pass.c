/* The diagram of towers/tower.h, run. Biases, activations and residual sums are folded into the
 * products. */
#include "encoder/pass.h"

static uint32_t square(uint32_t side) {
    return side * side;
}

void pass_init(struct pass *p, const struct tower *t, uint32_t max_patches) {
    struct device *d = t->dev;
    uint32_t n = max_patches, joined = square(t->early_fold), folded = square(tower_fold(t));
    uint32_t projected = t->projector.contract.weight.cols;
    uint32_t hidden =
        MAX(t->layers[0].mlp.contract.weight.cols,
            MAX(CEIL_DIV(t->early.mlp.contract.weight.cols, joined), CEIL_DIV(projected, folded)));
    *p = (struct pass){.tower = t, .max_patches = n};
    p->inputs = pass_inputs_new(p, false);
    p->values = device_tensor(d, d->act, n, t->patch_embedding.weight.cols);
    p->x = device_tensor(d, d->act, n, t->width);
    p->normed = device_tensor(d, d->act, n, t->width);
    p->qkv = device_tensor(d, d->act, n, 3 * t->width);
    p->hidden = device_tensor(d, d->act, n, hidden);
    p->rows = device_tensor(d, d->act, n / folded, t->projector.contract.weight.rows);
    if (joined > 1)
        p->joined_x = device_tensor(d, d->act, n / joined, t->width);
    if (activation_is_gated(t->projector.act))
        p->scratch = device_tensor(d, d->act, n / folded, 2 * projected).data;
}

static void apply(const struct pass *p, struct linear_op op, struct affine a) {
    op.w = a.weight;
    op.bias = a.bias;
    op.scratch = p->scratch;
    p->tower->dev->op->linear(p->tower->dev, &op);
}

/* Returns norm(x), written over `room`. */
static struct tensor normalise(const struct pass *p, struct tensor room, struct tensor x,
                               const struct norm *norm) {
    struct norm_op op = {.y = tensor_reshape(room, x.rows, x.cols), .x = x, .norm = *norm};
    p->tower->dev->op->norm(p->tower->dev, &op);
    return op.y;
}

static void add_attention(const struct pass *p, struct tensor x, const struct tower_attention *a,
                          uint32_t window) {
    const struct tower *t = p->tower;
    struct device *d = t->dev;
    uint32_t joined = p->n_patches / x.rows;
    struct tensor normed = normalise(p, p->normed, x, &a->norm);
    struct tensor qkv = tensor_rows(p->qkv, 0, x.rows);
    apply(p, (struct linear_op){.y = qkv, .x = normed}, a->qkv);
    if (t->rope.pairs)
        d->op->rope_store(d, &(struct rope_store_op){.qkv = qkv,
                                                     .heads = t->heads,
                                                     .rope = t->rope,
                                                     .positions = p->inputs.positions});
    d->op->attention(d, &(struct attention_op){
                            .y = normed,
                            .q = tensor_cols(qkv, 0, t->width),
                            .k = tensor_cols(qkv, t->width, t->width),
                            .v = tensor_cols(qkv, 2 * t->width, t->width),
                            .heads = t->heads,
                            .seqs = joined > 1 ? p->inputs.joined_seqs : p->inputs.seqs,
                            .n_seqs = p->n_tiles,
                            .max_q_len = p->longest / joined,
                            .window = window,
                        });
    apply(p, (struct linear_op){.y = x, .x = normed, .accumulate = true}, a->out);
}

/* y (+)= mlp(x), where as many rows of x are joined as give one row of y. */
static void run_mlp(const struct pass *p, struct tensor y, struct tensor x,
                    const struct tower_mlp *mlp, bool accumulate) {
    x = tensor_reshape(x, y.rows, x.rows / y.rows * x.cols);
    if (mlp->norm.gain.data)
        x = normalise(p, p->normed, x, &mlp->norm);
    if (mlp->expand.weight.data) {
        struct tensor hidden = tensor_reshape(p->hidden, y.rows, mlp->contract.weight.cols);
        apply(p, (struct linear_op){.y = hidden, .x = x, .act = mlp->act}, mlp->expand);
        x = hidden;
    }
    apply(p, (struct linear_op){.y = y, .x = x, .accumulate = accumulate}, mlp->contract);
}

static void embed_patches(const struct pass *p, struct tensor x) {
    const struct tower *t = p->tower;
    struct patchify_op op = t->patchify;
    op.values = tensor_rows(p->values, 0, x.rows);
    op.places = x;
    op.pixels = p->inputs.pixels;
    op.patches = p->inputs.patches;
    t->dev->op->patchify(t->dev, &op);
    apply(p, (struct linear_op){.y = x, .x = op.values, .accumulate = true}, t->patch_embedding);
}

struct tensor pass_rows(const struct pass *p) {
    return tensor_rows(p->rows, 0, p->n_patches / square(tower_fold(p->tower)));
}

void pass_run_stage(const struct pass *p, uint32_t layer) {
    const struct tower *t = p->tower;
    bool merges = t->early_fold > 1;
    struct tensor joined = tensor_rows(p->joined_x, 0, p->n_patches / square(t->early_fold));
    struct tensor x =
        merges && layer > t->early_after ? joined : tensor_rows(p->x, 0, p->n_patches);
    if (layer == 0)
        embed_patches(p, x);

    add_attention(p, x, &t->layers[layer].attention, 0);
    run_mlp(p, x, x, &t->layers[layer].mlp, true);

    if (merges && layer == t->early_after) {
        add_attention(p, x, &t->early.attention, square(t->early_fold));
        t->dev->op->pool(t->dev, &(struct pool_op){joined, x});
        run_mlp(p, joined, x, &t->early.mlp, true);
        x = joined;
    }
    if (layer + 1 == t->n_layers)
        run_mlp(p, pass_rows(p), normalise(p, p->qkv, x, &t->final_norm), &t->projector, false);
}
