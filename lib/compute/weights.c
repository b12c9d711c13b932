#include "lib/compute/weights.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

enum { NAME_LEN = 256, BOUNCE_BYTES = 4 << 20 };

struct weights {
    struct device *dev;
    struct safetensors *files; /* NULL: dummy weights */
    char scope[NAME_LEN / 2];
    struct error error;
};

struct name {
    char text[NAME_LEN];
};

struct weights *weights_open(const struct checkpoint *ckpt, struct device *d, bool dummy,
                             struct error *err) {
    if (json_is_object(json_object_get(ckpt->config, "quantization_config"))) {
        error_set(err, ST_INVALID,
                  "config.json: quantization_config is not supported; use a "
                  "bfloat16, float16 or float32 checkpoint");
        return NULL;
    }
    struct safetensors *files = NULL;
    if (!dummy && d->op) {
        files = safetensors_open(ckpt->dir, err);
        if (!files)
            return NULL;
    }
    struct weights *w = xcalloc(1, sizeof *w);
    w->dev = d;
    w->files = files;
    return w;
}

enum status weights_close(struct weights *w, struct error *err) {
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
    safetensors_close(w->files);
    free(w);
    return status;
}

void weights_scope(struct weights *w, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    vsnprintf(w->scope, sizeof w->scope, fmt, args);
    va_end(args);
}

static struct name full_name(const struct weights *w, const char *name) {
    struct name full;
    snprintf(full.text, sizeof full.text, "%s%s", w->scope, name);
    return full;
}

static struct stored_tensor *find(const struct weights *w, const char *name) {
    struct name full = full_name(w, name);
    return w->files ? safetensors_find(w->files, full.text) : NULL;
}

bool weights_has(const struct weights *w, const char *name) {
    return find(w, name) != NULL;
}

void weights_skip(struct weights *w, const char *start) {
    struct name full = full_name(w, start);
    if (w->files)
        safetensors_skip(w->files, full.text);
}

static struct name shape_text(const struct shape *shape) {
    struct name out = {"["};
    size_t len = 1;
    for (uint32_t i = 0; i < shape->rank; i++)
        len += (size_t)snprintf(out.text + len, sizeof out.text - len, "%s%llu", i ? ", " : "",
                                (unsigned long long)shape->dims[i]);
    out.text[len] = ']';
    return out;
}

struct part {
    struct tensor to;
    struct cut cut;
    float mean, std; /* of dummy values */
    float offset;    /* added to stored values; only for an F32 vector */
};

/* Converts and pads through a small buffer, unless the stored bytes are already what is wanted. */
static void copy(struct device *d, const struct part *p, const struct stored_tensor *stored) {
    struct tensor to = p->to, from = {(void *)stored->data, stored->type, .stride = p->cut.cols};
    from = tensor_cols(tensor_rows(from, (uint32_t)p->cut.first_row, to.rows),
                       (uint32_t)p->cut.first_col, to.cols);
    size_t row_bytes = to.cols * dtype_size(to.type);
    bool dense = to.rows == 1 || (to.cols == to.stride && to.cols == from.stride);
    if (to.type == from.type && dense && p->offset == 0) {
        d->op->upload(d, to.data, from.data, to.rows * row_bytes);
        return;
    }
    struct tensor bounce = to;
    bounce.rows = (uint32_t)MIN(to.rows, MAX(1, BOUNCE_BYTES / row_bytes));
    bounce.data = xcalloc(tensor_bytes(bounce), 1);
    for (uint32_t first = 0; first < to.rows; first += bounce.rows) {
        uint32_t n = MIN(bounce.rows, to.rows - first);
        for (size_t r = 0; r < n; r++)
            dtype_convert(tensor_row(bounce, r), to.type, tensor_row(from, first + r), from.type,
                          to.cols);
        for (size_t c = 0; p->offset != 0 && c < to.cols; c++)
            ((float *)bounce.data)[c] += p->offset;
        size_t bytes = to.rows == 1 ? row_bytes : tensor_bytes(tensor_rows(to, first, n));
        d->op->upload(d, tensor_row(to, first), bounce.data, bytes);
    }
    free(bounce.data);
}

static uint64_t name_seed(const char *name) {
    uint64_t seed = 0;
    for (const char *c = name; *c; c++)
        seed = rng_at(seed, (unsigned char)*c);
    return seed;
}

static bool has_shape(const struct stored_tensor *stored, const struct part *p) {
    struct shape shape = stored->shape;
    if (p->cut.may_be_longer)
        shape.dims[0] = MIN(shape.dims[0], p->cut.shape.dims[0]);
    return shape.rank == p->cut.shape.rank &&
           memcmp(shape.dims, p->cut.shape.dims, sizeof shape.dims) == 0;
}

static void fill(struct weights *w, const char *name, struct part p) {
    struct tensor to = p.to;
    if (!to.data || !to.rows || w->error.code != ST_OK)
        return;
    struct name full = full_name(w, name);
    if (!w->files) {
        w->dev->op->fill_random(w->dev,
                                &(struct random_op){to, name_seed(full.text),
                                                    p.cut.first_row * p.cut.cols + p.cut.first_col,
                                                    p.cut.cols, p.mean, p.std});
        return;
    }
    struct stored_tensor *stored = find(w, name);
    if (!stored) {
        error_set(&w->error, ST_INVALID, "tensor %s is missing from the checkpoint", full.text);
    } else if (!has_shape(stored, &p)) {
        struct name has = shape_text(&stored->shape), wanted = shape_text(&p.cut.shape);
        error_set(&w->error, ST_INVALID, "tensor %s has shape %s, but config.json implies %s",
                  full.text, has.text, wanted.text);
    } else if (!stored->data) {
        error_set(&w->error, ST_INVALID, "tensor %s is %s; BF16, F16 and F32 are supported",
                  full.text, stored->type_name);
    } else {
        stored->used = true;
        copy(w->dev, &p, stored);
    }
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
    return device_tensor(w->dev, type, rows, cols);
}

struct tensor weights_room(struct weights *w, const char *like, uint32_t rows, uint32_t cols) {
    /* A CPU keeps every stored bit, and is fastest on the fewest bytes. */
    const struct stored_tensor *stored = find(w, like);
    bool wide = !w->dev->is_gpu && stored && stored->type != DTYPE_BF16;
    return room(w, wide ? DTYPE_F32 : DTYPE_BF16, rows, cols);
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
    struct tensor t = weights_room(w, name, rows, cols);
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
    char full[NAME_LEN / 2];
    snprintf(full, sizeof full, "%s.%s", name, suffix);
    struct part p = vector_part(room(w, DTYPE_F32, 1, n), mean);
    p.offset = offset;
    fill(w, full, p);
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
