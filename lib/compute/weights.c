#include "lib/compute/weights.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "lib/checkpoint/quantization.h"
#include "lib/compute/cpu/cpu.h"
#include "lib/compute/transfer.h"

#define ROOT "model."

/* A GPU widens FP8 with its scale times 2^120, as a bfloat16, which overflows beyond this. */
enum { MAX_SCALE = 255 };

struct weights {
    struct device *dev;
    const struct checkpoint *ckpt;
    struct safetensors *files; /* NULL: dummy weights */
    struct transfers *transfers;
    struct quantization quantization;
    bool rootless; /* stored names lack ROOT */
    bool warned;
    char scope[TENSOR_NAME_LEN / 2];
    struct error error;
};

struct weights *weights_open(const struct checkpoint *ckpt, struct device *d, bool dummy,
                             struct error *err) {
    struct weights *w = xcalloc(1, sizeof *w);
    w->dev = d;
    w->ckpt = ckpt;
    if (quantization_read(&w->quantization, ckpt->config, dummy, err) != ST_OK) {
        free(w);
        return NULL;
    }
    if (!dummy && d->op) {
        assert(ckpt->weights);
        w->files = ckpt->weights;
        w->transfers = transfers_open(d);
        w->rootless = ckpt->has_readout && !safetensors_has_start(w->files, ROOT);
    }
    return w;
}

enum status weights_close(struct weights *w, struct error *err) {
    const char *spoilt = transfers_close(w->transfers);
    if (spoilt && w->error.code == ST_OK)
        error_set(&w->error, ST_INVALID, "tensor %s holds a value that is not finite", spoilt);
    if (w->error.code == ST_OK && device_status(w->dev, &w->error) == ST_OK && w->files) {
        const char *surplus = safetensors_first_unused(w->files);
        if (surplus)
            error_set(&w->error, ST_INVALID,
                      "the checkpoint holds tensor %s, which config.json's model does not have",
                      surplus);
    }
    enum status status = w->error.code;
    if (status != ST_OK)
        *err = w->error;
    quantization_free(&w->quantization);
    free(w);
    return status;
}

void weights_scope(struct weights *w, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    vsnprintf(w->scope, sizeof w->scope, fmt, args);
    va_end(args);
}

struct tensor_name weights_name(const struct weights *w, const char *name) {
    struct tensor_name full = tensor_name("%s%s", w->scope, name);
    bool cut = w->rootless && strncmp(full.text, ROOT, strlen(ROOT)) == 0;
    return cut ? tensor_name("%s", full.text + strlen(ROOT)) : full;
}

static struct stored_tensor *find(const struct weights *w, const char *name) {
    struct tensor_name full = weights_name(w, name);
    return w->files ? safetensors_find(w->files, full.text) : NULL;
}

bool weights_has(const struct weights *w, const char *name) {
    return find(w, name) != NULL;
}

bool weights_is_adapted(const struct weights *w, const char *name) {
    struct tensor_name full = weights_name(w, name);
    return adapter_touches(w->ckpt->adapter, full.text);
}

void weights_skip(struct weights *w, const char *start) {
    struct tensor_name full = weights_name(w, start);
    if (w->files)
        safetensors_skip(w->files, full.text);
}

struct part {
    struct tensor to;
    struct cut cut;
    float mean, std; /* of dummy values */
    float offset;    /* added to stored values */
};

/* The scales of an FP8 tensor, as a matrix of their own. */
static struct tensor scales_of(struct tensor t) {
    bool blocks = t.scale_stride > 0;
    return (struct tensor){t.scales, DTYPE_F32, blocks ? CEIL_DIV(t.rows, SCALE_BLOCK) : t.rows,
                           blocks ? CEIL_DIV(t.cols, SCALE_BLOCK) : 1,
                           .stride = blocks ? t.scale_stride : 1};
}

static void make_up(struct device *d, const char *name, const struct part *p) {
    uint64_t seed = 0;
    for (const char *c = name; *c; c++)
        seed = rng_at(seed, (unsigned char)*c);
    if (p->to.type == DTYPE_F8) /* uniform values lie within two deviations */
        d->op->fill_random(d, &(struct random_op){scales_of(p->to), .mean = 2 * p->std / F8_MAX});
    d->op->fill_random(d, &(struct random_op){p->to, seed,
                                              p->cut.first_row * p->cut.cols + p->cut.first_col,
                                              p->cut.cols, p->mean, p->std});
}

static enum status check_stored(const struct stored_tensor *stored, const char *name,
                                const struct cut *cut, struct error *err) {
    if (!stored)
        return error_set(err, ST_INVALID, "tensor %s is missing from the checkpoint", name);
    struct shape shape = stored->shape;
    if (cut->may_be_longer)
        shape.dims[0] = MIN(shape.dims[0], cut->shape.dims[0]);
    if (!shape_equal(&shape, &cut->shape)) {
        struct tensor_name has = shape_text(&stored->shape), wanted = shape_text(&cut->shape);
        return error_set(err, ST_INVALID, "tensor %s has shape %s, but config.json implies %s",
                         name, has.text, wanted.text);
    }
    if (!stored->data)
        return error_set(err, ST_INVALID,
                         "tensor %s is %s; BF16, F16, F32 and F8_E4M3 are supported", name,
                         stored->type_name);
    return ST_OK;
}

static struct tensor on_host(const struct stored_tensor *stored, uint64_t cols) {
    return (struct tensor){(void *)stored->data, stored->type, .stride = cols};
}

static enum status check_scales(const struct stored_tensor *scales, struct error *err) {
    float bad = stored_first_beyond(scales, MAX_SCALE);
    if (bad == 0)
        return ST_OK;
    TRY(stored_check_finite(scales, err));
    return error_set(err, ST_INVALID,
                     "tensor %s holds the scale %g, and the largest supported is %d", scales->name,
                     bad, MAX_SCALE);
}

static enum status find_scales(struct weights *w, const struct stored_tensor *values,
                               struct transfer *t) {
    const struct quantization *q = &w->quantization;
    struct cut cut = {.shape = values->shape};
    uint64_t *dims = cut.shape.dims + MAX(cut.shape.rank, 2) - 2;
    if (q->scaling == SCALING_NONE || dims[1] != t->from.stride)
        return error_set(&w->error, ST_INVALID,
                         "tensor %s is F8_E4M3, which only the matrices of a checkpoint with a "
                         "quantization_config may be",
                         values->name);
    t->block = q->scaling == SCALING_BLOCKS ? SCALE_BLOCK : 0;
    dims[0] = CEIL_DIV(dims[0], MAX(t->block, 1));
    dims[1] = t->block ? CEIL_DIV(dims[1], t->block) : 1;
    struct tensor_name name = tensor_name("%s%s", values->name, q->scale_suffix);
    struct stored_tensor *scales = safetensors_find(w->files, name.text);
    TRY(check_stored(scales, name.text, &cut, &w->error));
    if (!scales->used)
        TRY(check_scales(scales, &w->error));
    scales->used = true;
    t->scales = on_host(scales, dims[1]);
    return ST_OK;
}

static void keep_eight_bits(struct weights *w, struct transfer t) {
    uint32_t side = MAX(t.block, 1);
    assert(t.first_row % side == 0 && t.first_col % side == 0);
    transfers_add(w->transfers, &(struct transfer){scales_of(t.to), t.scales, t.first_row / side,
                                                   .first_col = t.block ? t.first_col / side : 0});
    t.scales.data = NULL;
    transfers_add(w->transfers, &t);
}

static enum status read_part(struct weights *w, const char *name, const struct part *p) {
    const char *stored_name = p->cut.tied_to ? p->cut.tied_to : name;
    struct stored_tensor *stored = safetensors_find(w->files, stored_name);
    TRY(check_stored(stored, stored_name, &p->cut, &w->error));
    stored->used = true;
    struct change change = adapter_change(w->ckpt->adapter, name);
    struct transfer t = {p->to,
                         on_host(stored, p->cut.cols),
                         p->cut.first_row,
                         p->cut.first_col,
                         .update = change.update,
                         .offset = p->offset};
    if (stored->type == DTYPE_F8)
        TRY(find_scales(w, stored, &t));
    if (change.replacement) {
        t.from = on_host(change.replacement, p->cut.cols);
        t.scales.data = NULL;
    }
    t.f8_name = t.scales.data ? stored->name : NULL;
    if (p->to.type != DTYPE_F8)
        transfers_add(w->transfers, &t);
    else if (t.scales.data)
        keep_eight_bits(w, t);
    else
        return error_set(
            &w->error, ST_INVALID,
            "tensor %s is %s, but is multiplied together with FP8 ones, so it must be FP8 too",
            name, stored->type_name);
    return ST_OK;
}

static void fill(struct weights *w, const char *name, struct part p) {
    if (!p.to.data || !p.to.rows || w->error.code != ST_OK || w->dev->error.code != ST_OK)
        return;
    struct tensor_name full = weights_name(w, name);
    if (w->files)
        read_part(w, full.text, &p);
    else
        make_up(w->dev, full.text, &p);
}

/* Dummy values that keep the size of what they multiply. */
static struct part scaled_part(struct tensor to, struct cut cut) {
    return (struct part){to, cut, .std = 1 / sqrtf((float)cut.cols)};
}

static struct part matrix_part(struct tensor to) {
    return scaled_part(to, (struct cut){{2, {to.rows, to.cols}}, .cols = to.cols});
}

static struct part vector_part(struct tensor to, float mean) {
    return (struct part){to, {{1, {to.cols}}, .cols = to.cols}, .mean = mean, .std = 0.02F};
}

static struct tensor room(struct weights *w, enum dtype type, uint32_t rows, uint32_t cols) {
    if (w->error.code != ST_OK)
        return (struct tensor){.type = type, .rows = rows, .cols = cols};
    struct tensor t = device_tensor(w->dev, type, rows, cols);
    if (t.data && !w->dev->is_gpu)
        cpu_prefer_huge_pages(t);
    return t;
}

/* Tensors that are joined share their name's first word, so they share an answer too. */
static bool is_beside_adapted(const struct weights *w, const char *name) {
    struct tensor_name module = tensor_name("%.*s", (int)strcspn(name, "."), name);
    return weights_is_adapted(w, module.text);
}

/* A CPU keeps every bit, and is fastest on the fewest bytes. */
static enum dtype plain_type(const struct weights *w, bool wide) {
    return wide && !w->dev->is_gpu ? DTYPE_F32 : DTYPE_BF16;
}

struct tensor weights_room(struct weights *w, const char *like, uint32_t rows, uint32_t cols) {
    const struct stored_tensor *stored = find(w, like);
    bool wide = (stored && stored->type != DTYPE_BF16) || is_beside_adapted(w, like);
    return room(w, plain_type(w, wide), rows, cols);
}

bool weights_is_f8(const struct weights *w, const char *name) {
    if (w->quantization.scaling == SCALING_NONE)
        return false;
    const struct stored_tensor *stored = find(w, name);
    if (w->files)
        return stored && stored->type == DTYPE_F8;
    struct tensor_name module = weights_name(w, name);
    *strrchr(module.text, '.') = '\0';
    return quantization_covers(&w->quantization, module.text);
}

uint32_t weights_grain(const struct weights *w) {
    enum scaling scaling = w->quantization.scaling;
    return scaling == SCALING_BLOCKS ? SCALE_BLOCK : scaling == SCALING_ROWS ? 16 : 8;
}

struct tensor weights_product_room(struct weights *w, const char *like, uint32_t rows,
                                   uint32_t cols) {
    if (!weights_is_f8(w, like))
        return weights_room(w, like, rows, cols);
    if (is_beside_adapted(w, like)) {
        if (!w->warned)
            log_warning(
                "FP8 cannot hold what --lora adds, so the modules that it adapts are widened");
        w->warned = true;
        return weights_room(w, like, rows, cols);
    }
    struct tensor t = room(w, DTYPE_F8, rows, cols);
    if (w->quantization.scaling == SCALING_BLOCKS)
        t.scale_stride = ROUND_UP(CEIL_DIV(cols, SCALE_BLOCK), 4);
    t.scales = t.data ? device_alloc(w->dev, tensor_bytes(scales_of(t))) : NULL;
    return t;
}

struct tensor weights_readout(struct weights *w, uint32_t cols) {
    struct part p = matrix_part(room(w, DTYPE_F32, READOUT_ROWS, cols));
    if (!w->files || !p.to.data) {
        fill(w, "readout", p);
        return p.to;
    }
    const struct stored_tensor *stored = safetensors_find(w->ckpt->readout, "weight");
    if (check_stored(stored, "weight", &p.cut, &w->error) != ST_OK)
        error_prefix(&w->error, READOUT_FILE);
    else
        transfers_add(w->transfers, &(struct transfer){p.to, on_host(stored, cols),
                                                       .coarse = w->ckpt->readout_is_bf16});
    return p.to;
}

struct tensor weights_bias_room(struct weights *w, uint32_t n) {
    return room(w, w->dev->act, 1, n);
}

void weights_fill_cut(struct weights *w, const char *name, struct tensor part, struct cut cut) {
    fill(w, name, scaled_part(part, cut));
}

void weights_fill_matrix(struct weights *w, const char *name, struct tensor part) {
    fill(w, name, matrix_part(part));
}

void weights_fill_bias(struct weights *w, const char *name, struct tensor part) {
    fill(w, name, vector_part(part, 0));
}

struct tensor weights_matrix(struct weights *w, const char *name, uint32_t rows, uint32_t cols) {
    struct tensor t = weights_room(w, name, rows, cols);
    weights_fill_matrix(w, name, t);
    return t;
}

struct tensor weights_cut(struct weights *w, const char *name, uint32_t rows, uint32_t cols,
                          struct cut cut) {
    struct tensor t =
        cut.tied_to ? room(w, plain_type(w, true), rows, cols) : weights_room(w, name, rows, cols);
    weights_fill_cut(w, name, t, cut);
    return t;
}

struct tensor weights_convolution(struct weights *w, const char *name, struct shape shape) {
    uint64_t cols = 1;
    for (uint32_t i = 1; i < shape.rank; i++)
        cols *= shape.dims[i];
    struct tensor t = weights_cut(w, name, (uint32_t)shape.dims[0], (uint32_t)cols,
                                  (struct cut){shape, .cols = cols});
    t.cols = ROUND_UP(t.cols, 8);
    return t;
}

static struct tensor norm_vector(struct weights *w, const char *name, const char *suffix,
                                 uint32_t n, float mean, float offset) {
    struct tensor_name full = tensor_name("%s.%s", name, suffix);
    struct part p = vector_part(room(w, DTYPE_F32, 1, n), mean);
    p.offset = offset;
    fill(w, full.text, p);
    return p.to;
}

struct norm weights_norm(struct weights *w, const char *name, uint32_t n, enum norm_kind kind,
                         float eps, bool bias) {
    struct norm norm = {.kind = kind, .eps = eps, .gain = norm_vector(w, name, "weight", n, 1, 0)};
    if (bias)
        norm.bias = norm_vector(w, name, "bias", n, 0, 0);
    return norm;
}

struct norm weights_centred_norm(struct weights *w, const char *name, uint32_t n, float eps) {
    return (struct norm){NORM_RMS, eps, .gain = norm_vector(w, name, "weight", n, 1, 1)};
}
